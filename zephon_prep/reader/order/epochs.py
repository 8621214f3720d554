"""Plan epochs: the step at which each begins, its schedule, and the rows that it may read.

An epoch has one segment, and one more for each change of settings within it. A global step counts the steps from the
start of epoch 0.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from zephon_prep.reader.order.exact_schedule import ExactSchedule
from zephon_prep.reader.order.pools import RowPool
from zephon_prep.reader.order.schedule import Schedule
from zephon_prep.reader.order.weighted_schedule import PatternPhase, SlotPattern, WeightedSchedule

type PhaseWeights = Mapping[int, Sequence[float]]  # [first global step, ascending from 0] -> each dataset's weight
_PositiveInt = Annotated[int, msgspec.Meta(gt=0)]


class OrderSettings(msgspec.Struct):
    """All that the order depends on, beside the datasets, their weights and the epoch."""

    seed: int
    global_batch_size: _PositiveInt
    shuffle: bool
    drop_last: bool
    lanes: _PositiveInt
    on_exhausted: str
    pad_last: bool = False


@dataclass(frozen=True)
class EpochPlan:
    """The last segment of an epoch. Step 0 of `schedule` is step `first_step` of the epoch."""

    planner: EpochPlanner
    epoch: int
    epoch_start: int  # the global step of the epoch's step 0
    schedule: Schedule
    first_step: int = 0
    earlier_pools: Mapping[str, RowPool] = field(default_factory=dict)  # of the datasets of earlier segments

    @property
    def step_count(self) -> int:
        return self.first_step + self.schedule.steps

    @property
    def pools(self) -> list[RowPool]:
        """The pool of each of the planner's datasets, at `first_step`."""
        pools = self.planner.add_pools(self.earlier_pools)
        return [pools[name] for name in self.planner.row_counts]

    def continue_with(self, planner: EpochPlanner, step: int) -> EpochPlan:
        """Return the plan of a further segment, which begins at the epoch's `step` with the rows that are unread."""
        schedule, pools = self.schedule, self.planner.add_pools(self.earlier_pools)
        totals, taken = schedule.count_rows_before(schedule.steps), schedule.count_rows_before(step - self.first_step)
        for index, name in enumerate(self.planner.row_counts):
            lane_rows = (totals[index] - schedule.count_padding(index)).tolist()
            pools[name] = pools[name].remove_rows(lane_rows, float(schedule.shares[index]), taken[index].tolist())
        next_pools = planner.add_pools(pools)
        row_counts = [next_pools[name].count_unread_rows(planner.allows_repeats) for name in planner.row_counts]
        next_schedule = planner.make_schedule(row_counts, self.epoch_start + step)
        return EpochPlan(planner, self.epoch, self.epoch_start, next_schedule, step, pools)


class EpochPlanner:
    """Plans the epochs of one set of settings. Without `weights`, an epoch has every row once."""

    def __init__(self, settings: OrderSettings, row_counts: Mapping[str, int], weights: PhaseWeights | None) -> None:
        self.settings, self.row_counts = settings, row_counts
        self.allows_repeats = weights is not None and settings.on_exhausted == "repeat"
        self.phases = [
            PatternPhase(first_step, SlotPattern(phase_weights, settings.global_batch_size, settings.lanes))
            for first_step, phase_weights in (weights or {}).items()
        ]
        # The schedule of all epochs that begin in the last phase. TorchLoader keeps its workers while it is the same.
        self._last_phase_start = max(weights or [0])
        self._last_schedule = self.make_schedule(list(row_counts.values()), self._last_phase_start)

    def plan_epoch(self, epoch: int, epoch_start: int) -> EpochPlan:
        return EpochPlan(self, epoch, epoch_start, self.get_epoch_schedule(epoch_start))

    def get_epoch_schedule(self, epoch_start: int) -> Schedule:
        if epoch_start >= self._last_phase_start:
            return self._last_schedule
        return self.make_schedule(list(self.row_counts.values()), epoch_start)

    def find_epoch_start(self, epoch_count: int, global_step: int = 0) -> int:
        """Return the global step after `epoch_count` whole epochs that begin at `global_step`."""
        while epoch_count and global_step < self._last_phase_start:
            step_count = self.get_epoch_schedule(global_step).steps
            phase_end = self.phases[self._find_phase(global_step) + 1].first_step
            # Epochs that end before the next phase have equal lengths.
            equal_count = min(epoch_count, max(1, (phase_end - 1 - global_step) // max(1, step_count)))
            global_step, epoch_count = global_step + equal_count * step_count, epoch_count - equal_count
        return global_step + epoch_count * self._last_schedule.steps

    def make_schedule(self, row_counts: Sequence[int], global_step: int) -> Schedule:
        """Return the schedule that reads `row_counts` rows of the datasets, from `global_step`."""
        settings, batch = self.settings, self.settings.global_batch_size
        if not self.phases:
            return ExactSchedule(row_counts, batch, settings.lanes, settings.drop_last, settings.pad_last)
        phases = [
            PatternPhase(max(0, first_step - global_step), pattern)
            for first_step, pattern in self.phases[self._find_phase(global_step) :]
        ]
        return WeightedSchedule(row_counts, phases, batch, settings.lanes, self.allows_repeats)

    def add_pools(self, pools: Mapping[str, RowPool]) -> dict[str, RowPool]:
        """Return `pools` with a full one for each dataset that it lacks."""
        extended = dict(pools)
        for name, row_count in self.row_counts.items():
            extended.setdefault(name, RowPool(len(extended), row_count))
        return extended

    def _find_phase(self, global_step: int) -> int:
        return bisect_right(self.phases, global_step, key=lambda phase: phase.first_step) - 1
