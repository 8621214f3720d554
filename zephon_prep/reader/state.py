"""A Loader's checkpoint. It is a stored format: whatever changes the order of any run needs a new `STATE_FORMAT`."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from zephon_prep.errors import UsageError, format_count, format_list, quote_name
from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.order.epochs import EpochPlan, EpochPlanner, OrderSettings

STATE_FORMAT = 2
_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_BOUNDARY_REMEDY = "or load a state from the end of an epoch"


class DatasetState(msgspec.Struct):
    name: str
    version: int | None
    rows: Annotated[int, msgspec.Meta(gt=0)]
    fingerprint: str
    share: _Share  # at step 0
    digests: dict[str, str] = {}  # of raw shards, by kind; format 1 has none

    def has_content_of(self, other: DatasetState) -> bool:
        kinds = self.digests.keys() & other.digests.keys()
        return self.fingerprint == other.fingerprint and all(
            self.digests[kind] == other.digests[kind] for kind in kinds
        )


class PhaseState(msgspec.Struct):
    first_step: int
    shares: list[_Share]


class SegmentState(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The settings under which an epoch ran up to `step`."""

    step: _NonNegativeInt  # batches of this epoch that were returned
    settings: OrderSettings
    datasets: Annotated[list[DatasetState], msgspec.Meta(min_length=1)]
    is_weighted: bool = False  # whether the segment follows rounded weights
    later_phases: list[PhaseState] = []  # of a mixture schedule

    def __post_init__(self) -> None:
        if any(
            earlier >= later for earlier, later in pairwise([0, *(phase.first_step for phase in self.later_phases)])
        ):
            raise ValueError("the steps of `later_phases` do not ascend")
        if not all(len(shares) == len(self.datasets) and any(shares) for shares in self.get_shares().values()):
            raise ValueError("the shares do not match `datasets`")

    def get_shares(self) -> dict[int, list[float]]:
        later_shares = {phase.first_step: phase.shares for phase in self.later_phases}
        return {0: [dataset.share for dataset in self.datasets]} | later_shares

    def make_planner(self) -> EpochPlanner:
        """Shares are rounded weights, so as weights they give the same pattern again."""
        row_counts = {dataset.name: dataset.rows for dataset in self.datasets}
        return EpochPlanner(self.settings, row_counts, self.get_shares() if self.is_weighted else None)


class LoaderState(SegmentState, kw_only=True):
    format: int
    epoch: _NonNegativeInt
    epoch_start: _NonNegativeInt | None = None  # its global step, if earlier settings made that differ
    earlier_segments: list[SegmentState] = []  # of this epoch


class LoaderPosition(NamedTuple):
    plan: EpochPlan
    step: int  # of the epoch
    earlier_segments: Sequence[SegmentState] = ()


def describe_position(position: LoaderPosition, datasets: Sequence[Dataset]) -> LoaderState:
    plan = position.plan
    is_shifted = plan.epoch_start != plan.planner.find_epoch_start(plan.epoch)
    return LoaderState(
        **msgspec.structs.asdict(_describe_segment(plan.planner, datasets, position.step)),
        format=STATE_FORMAT,
        epoch=plan.epoch,
        epoch_start=plan.epoch_start if is_shifted else None,
        earlier_segments=list(position.earlier_segments),
    )


def parse_state(saved: Mapping[str, Any]) -> LoaderState:
    """Decode a `state_dict()` of this or any earlier format."""
    saved_format = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(saved_format, int) and not 1 <= saved_format <= STATE_FORMAT:
        raise UsageError(
            f"the state has format {saved_format}, but this zephon-prep reads formats 1 to {STATE_FORMAT}. "
            "Resume with the release that saved it."
        )
    try:
        state = msgspec.convert(saved, LoaderState)
    except msgspec.ValidationError as error:
        raise UsageError(f"this is not the state_dict() of a Loader: {error}.") from None
    if state.format == 1:  # it used rounded weights for any list of datasets
        state.is_weighted = len(state.datasets) > 1
    return state


def restore_position(
    state: LoaderState, planner: EpochPlanner, datasets: Sequence[Dataset], allow_changes: bool
) -> LoaderPosition:
    """Return the position after the saved batch. If that was an epoch's last, it is the start of the next epoch."""
    saved_planner = planner
    if state.is_weighted and not planner.phases and len(datasets) > 1:  # the epoch may have begun in format 1's order
        saved_planner = EpochPlanner(planner.settings, planner.row_counts, {0: list(planner.row_counts.values())})
    current = _describe_segment(saved_planner, datasets, state.step)
    if differences := _compare_segments(state, current):
        if not allow_changes:
            raise UsageError(
                f"the state is from a run with another order, so it cannot be resumed:{format_list(differences)}\n"
                "To continue in a new order, pass allow_changes=True."
            )
        saved_planner = state.make_planner()
    else:
        state = _rename_datasets(state, current)
    plan, segments = _replay_segments(state, saved_planner), state.earlier_segments
    if not state.step:
        return LoaderPosition(planner.plan_epoch(state.epoch, plan.epoch_start), 0)
    if differences and state.step < plan.step_count:
        segments = [*segments, SegmentState(**{name: getattr(state, name) for name in SegmentState.__struct_fields__})]
        _check_changes(segments, current)
        plan = plan.continue_with(planner, state.step)
    if state.step == plan.step_count:
        return LoaderPosition(planner.plan_epoch(state.epoch + 1, plan.epoch_start + state.step), 0)
    return LoaderPosition(plan, state.step, segments)


def _describe_segment(planner: EpochPlanner, datasets: Sequence[Dataset], step: int) -> SegmentState:
    phases = [PhaseState(first_step, pattern.shares.tolist()) for first_step, pattern in planner.phases]
    shares = phases[0].shares if phases else planner.get_epoch_schedule(0).shares.tolist()
    described = [
        DatasetState(dataset.name, dataset.version, len(dataset), dataset.fingerprint, share, dataset.content_digests)
        for dataset, share in zip(datasets, shares, strict=True)
    ]
    return SegmentState(
        step=step, settings=planner.settings, datasets=described, is_weighted=bool(phases), later_phases=phases[1:]
    )


def _replay_segments(state: LoaderState, last_planner: EpochPlanner) -> EpochPlan:
    """Return the plan of the state's last segment."""
    planners = [*(segment.make_planner() for segment in state.earlier_segments), last_planner]
    epoch_start = last_planner.find_epoch_start(state.epoch) if state.epoch_start is None else state.epoch_start
    plan = planners[0].plan_epoch(state.epoch, epoch_start)
    for segment, next_planner in zip([*state.earlier_segments, state], [*planners[1:], None], strict=True):
        if segment.step > plan.step_count:
            step_count = format_count(plan.step_count, "step")
            raise UsageError(f"the state is at step {segment.step:,}, but an epoch has {step_count}.")
        if segment.step < plan.first_step:
            raise UsageError(f"the state is at step {segment.step:,}, but was changed at step {plan.first_step:,}.")
        plan = plan.continue_with(next_planner, segment.step) if next_planner else plan
    return plan


def _rename_datasets(state: LoaderState, current: SegmentState) -> LoaderState:
    """Give the earlier segments the current names: an unchanged resume matches datasets by index."""
    names = {old.name: new.name for old, new in zip(state.datasets, current.datasets, strict=True)}
    for segment in state.earlier_segments:
        for dataset in segment.datasets:
            if dataset.name not in names and dataset.name in names.values():
                raise UsageError(f"this epoch has read another dataset named {quote_name(dataset.name)}. Rename it.")
    segments = [
        replace(segment, datasets=[replace(old, name=names.get(old.name, old.name)) for old in segment.datasets])
        for segment in state.earlier_segments
    ]
    return replace(state, earlier_segments=segments)


def _check_changes(segments: Sequence[SegmentState], current: SegmentState) -> None:
    """Raise UsageError unless the rows that `segments` have read can be identified under `current`."""
    reasons = [
        f"{name} was {old!r} and is now {getattr(current.settings, name)!r}. Pass {name}={old!r}, {_BOUNDARY_REMEDY}."
        for name in ("seed", "shuffle")
        if (old := getattr(segments[-1].settings, name)) != getattr(current.settings, name)
    ]
    saved = {dataset.name: dataset for segment in segments for dataset in segment.datasets}
    removed = [old for old in saved.values() if all(old.name != new.name for new in current.datasets)]
    for new in current.datasets:
        if new.name in saved:
            if change := _describe_content_change(saved[new.name], new):
                reasons.append(f"{change} Its content can change only in a state from the end of an epoch.")
        elif old := next(filter(new.has_content_of, removed), None):
            reasons.append(
                f"dataset {quote_name(new.name)} was {quote_name(old.name)}. Keep that name, {_BOUNDARY_REMEDY}."
            )
    if reasons:
        raise UsageError(
            f"the state is from step {current.step:,} of an unfinished epoch, whose rows could repeat after these "
            f"changes:{format_list(reasons)}"
        )


def _compare_segments(saved: SegmentState, current: SegmentState) -> list[str]:
    """Return the differences that change the order."""
    differences = [
        f"{name} was {old!r} and is now {getattr(current.settings, name)!r}. Pass {name}={old!r}."
        for name, old in msgspec.structs.asdict(saved.settings).items()
        if old != getattr(current.settings, name)
    ]
    if current.is_weighted and not saved.is_weighted:
        differences.append("there was no mixture. Omit `mixture`.")
    if saved.later_phases != current.later_phases:
        differences.append(
            f"the mixture's shares by step were {saved.get_shares()} and are now {current.get_shares()}."
        )
    return differences + _compare_datasets(saved.datasets, current.datasets)


def _compare_datasets(saved: list[DatasetState], current: list[DatasetState]) -> list[str]:
    names = [[dataset.name for dataset in datasets] for datasets in (saved, current)]
    is_moved = any(old != new and new in names[0] for old, new in zip(*names, strict=False))
    if len(saved) != len(current) or is_moved:
        return [f"the datasets were {names[0]} and are now {names[1]}. Pass the same ones, in the same order."]
    differences = []
    for old, new in zip(saved, current, strict=True):
        if change := _describe_content_change(old, new):
            differences.append(change)
        if old.share != new.share:
            differences.append(
                f"the mixture weight of {quote_name(new.name)} was {old.share:g} and is now {new.share:g}."
            )
    return differences


def _describe_content_change(old: DatasetState, new: DatasetState) -> str | None:
    if old.has_content_of(new):
        return None
    if old.fingerprint == new.fingerprint:
        return (
            f"the content of dataset {quote_name(new.name)} has changed, although its shards have the same names, "
            "sizes and row counts. Restore them, or start without the state."
        )
    remedy = "Open the shards from which the state was saved."
    if old.version and old.version != new.version:
        remedy = f"Open it with Dataset.from_path({quote_name(new.name)}, path, version={old.version})."
    return f"dataset {quote_name(new.name)} was {_describe_version(old)} and is now {_describe_version(new)}. {remedy}"


def _describe_version(dataset: DatasetState) -> str:
    version = f"version {dataset.version}, " if dataset.version else ""
    return f"{version}{dataset.rows:,} rows (fingerprint {dataset.fingerprint[:8]})"
