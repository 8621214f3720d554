"""Check a Loader's arguments, so that invalid ones are rejected before training starts."""

import heapq
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from zephon_prep.errors import UsageError, format_count, quote_name, suggest_name
from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.io.registry import get_format
from zephon_prep.reader.order.epochs import EpochPlanner, OrderSettings
from zephon_prep.reader.order.weighted_schedule import PATTERN_SLOTS, WeightedSchedule
from zephon_prep.reader.order.windows import GROUP_SHARDS

type Mixture = Mapping[str, float] | Mapping[int, Mapping[str, float]]


def require_integer(minimum: int, name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or value < minimum:
        raise UsageError(f"{name} is {value!r}, but must be a whole number, at least {minimum}.")
    return operator.index(value)


def require_choice(choices: Collection[str], name: str, value: str) -> None:
    if value not in choices:
        raise UsageError(f"{name} is {value!r}, but must be one of {', '.join(choices)}.")


def select_datasets(
    datasets: Sequence[Any], mixture: Mixture | None
) -> tuple[list[Dataset], dict[int, list[float]] | None]:
    """Return the datasets that are read, and their weights by first step; None if every row is read once."""
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise UsageError("a Loader takes a Dataset or a list of them. Open one with Dataset.from_path(name, path).")
    names = [dataset.name for dataset in datasets]
    if len(set(names)) < len(names):
        raise UsageError(f"the datasets are named {names}, but each needs a unique name.")
    phases = {} if mixture is None else _parse_mixture(mixture, names)
    selected = [dataset for dataset in datasets if not phases or any(phase[dataset.name] for phase in phases.values())]
    for dataset in selected:
        if not len(dataset):
            raise UsageError(f"dataset {quote_name(dataset.name)} has no rows.")
    _check_tokenizers(selected)
    weights = {step: [float(phase[dataset.name]) for dataset in selected] for step, phase in phases.items()}
    return selected, weights if weights and len(selected) > 1 else None


def _parse_mixture(mixture: Any, names: list[str]) -> dict[int, Mapping[str, float]]:
    """Return the weights by first step, in ascending order."""
    if not (isinstance(mixture, Mapping) and any(isinstance(value, Mapping) for value in mixture.values())):
        return {0: _check_weights(mixture, names, "the mixture")}
    phases = {
        require_integer(0, "a step of the mixture", step): _check_weights(weights, names, f"the mixture at step {step}")
        for step, weights in mixture.items()
    }
    if 0 not in phases:
        raise UsageError(f"the mixture's schedule begins at step {min(phases):,}. Give the weights for step 0 too.")
    return dict(sorted(phases.items()))


def _check_weights(weights: Any, names: list[str], subject: str) -> Mapping[str, float]:
    if not isinstance(weights, Mapping):
        raise UsageError(f"{subject} must give the weights by name, as in {dict.fromkeys(names, 1)}.")
    for name, weight in weights.items():
        if name not in names:
            hint = suggest_name(str(name), names)
            raise UsageError(f"{subject} names {quote_name(str(name))}, which is not among {names}.{hint}")
        if not (hasattr(weight, "__float__") and 0 <= weight < math.inf):
            raise UsageError(f"the weight of {quote_name(name)} is {weight!r}, but must be a number, at least 0.")
    for name in names:
        if name not in weights:
            raise UsageError(f"{subject} gives no weight for {quote_name(name)}. Give one; 0 excludes it.")
    if not any(weights.values()):
        raise UsageError(f"every weight in {subject} is 0.")
    return weights


def check_block_sizes(datasets: Collection[Dataset]) -> None:
    if len({dataset.block_size for dataset in datasets}) > 1:
        sizes = ", ".join(f"{dataset.name}: {dataset.block_size or 'rows'}" for dataset in datasets)
        raise UsageError(
            f"token datasets mix only with token datasets of the same block size ({sizes}), "
            'except with batch_format="causal_lm".'
        )


def _check_tokenizers(datasets: Collection[Dataset]) -> None:
    tokenizers = [(dataset.name, dataset.tokenizer) for dataset in datasets if dataset.tokenizer]
    for (name, tokenizer), (other_name, other) in pairwise(tokenizers):
        if tokenizer.identity != other.identity:
            raise UsageError(
                f"dataset {quote_name(name)} was tokenized with {tokenizer}, but {quote_name(other_name)} with "
                f"{other}, so their ids are not comparable. Build both with the same --tokenizer."
            )


def make_planner(
    datasets: Sequence[Dataset], weights: Mapping[int, Sequence[float]] | None, settings: OrderSettings
) -> EpochPlanner:
    """Raises UsageError if an epoch could have no steps, or a weight would be rounded to 0."""
    batch, row_counts = settings.global_batch_size, [len(dataset) for dataset in datasets]
    if settings.pad_last and settings.drop_last:
        raise UsageError("pad_last is True, but drop_last=True removes the batch that it pads. Pass drop_last=False.")
    if weights and not settings.drop_last:
        raise UsageError("a mixture has whole batches only, so it needs drop_last=True. To evaluate, omit `mixture`.")
    planner = EpochPlanner(settings, {dataset.name: len(dataset) for dataset in datasets}, weights)
    if not weights:
        if not planner.get_epoch_schedule(0).steps:
            subject = "the datasets have" if len(datasets) > 1 else f"dataset {quote_name(datasets[0].name)} has"
            raise _make_short_epoch_error(subject, sum(row_counts), batch, "drop_last=False")
        return planner
    for phase in planner.phases:
        used = {dataset: weight for dataset, weight in zip(datasets, weights[phase.first_step], strict=True) if weight}
        for dataset, share in zip(datasets, phase.pattern.shares, strict=True):
            if dataset in used and not share:
                raise UsageError(f"the weight of {quote_name(dataset.name)} is below 1 in {PATTERN_SLOTS:,}. Raise it.")
        phases = [phase._replace(first_step=0)]
        if not WeightedSchedule(row_counts, phases, batch, settings.lanes, planner.allows_repeats).steps:
            short = min(used, key=lambda dataset: len(dataset) / used[dataset])
            subject = f"dataset {quote_name(short.name)} has"
            raise _make_short_epoch_error(subject, len(short), batch, 'on_exhausted="repeat"')
    return planner


def _make_short_epoch_error(subject: str, row_count: int, batch: int, remedy: str) -> UsageError:
    return UsageError(
        f"{subject} {format_count(row_count, 'row')}, too few for one batch of {batch:,}. "
        f"Use a smaller global_batch_size, or {remedy}."
    )


def find_min_cache_size(cache_size: int | None, datasets: Sequence[Dataset], lanes: int, threads: int) -> int:
    """Return the minimum for a node that reads `lanes` lanes. Raises UsageError if `cache_size` is below it."""
    # Each lane reads one group and fetches the next. With few lanes, read-ahead reaches beyond that.
    count = GROUP_SHARDS * (2 * lanes + max(0, threads - lanes))
    footprints = (get_format(dataset).get_cache_footprints(dataset) for dataset in datasets)
    min_size = sum(sum(heapq.nlargest(count, sizes)) for sizes in footprints)
    if cache_size is not None and cache_size < min_size:
        raise UsageError(
            f"cache_size is {cache_size:,} bytes, but this node reads {format_count(lanes, 'lane')} and keeps up to "
            f"{count} shards of each dataset open. Pass cache_size={min_size} or more, or fewer `lanes`."
        )
    return min_size
