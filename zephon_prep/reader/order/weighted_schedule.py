"""The schedule of a mixture with weights. Each phase repeats a pattern of datasets with a fixed number of steps."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from zephon_prep.reader.order.hashing import IntArray, derive_key, make_hashes
from zephon_prep.reader.order.schedule import Schedule, assign_lanes

PATTERN_SLOTS = 100_000  # at least; weights are rounded to one part in this many


class SlotPattern:
    """The dataset of each slot under one set of weights, from step 0 without end."""

    def __init__(self, weights: Sequence[float], batch: int, lanes: int) -> None:
        self._table = _make_table(weights, batch)  # [step in the period, slot] -> dataset
        self._period, self._lanes = len(self._table), lanes
        self._lane_edges, self._lane_of_slot = assign_lanes(batch, lanes)
        self._cells: dict[tuple[int, int], npt.NDArray[np.int32]] = {}
        self.shares = np.bincount(self._table.ravel(), minlength=len(weights)) / self._table.size
        self._period_rows = self._count_rows(self._table)

    def count_rows_before(self, step: int) -> IntArray:
        periods, rest = divmod(step, self._period)
        return periods * self._period_rows + self._count_rows(self._table[:rest])

    def get_feeds(self, steps: IntArray, slots: range) -> IntArray:
        columns = slice(slots.start, slots.stop)
        return self._table[steps % self._period, columns].astype(np.int64) * self._lanes + self._lane_of_slot[columns]

    def locate_rows(self, dataset: int, lane: int, start: int, stop: int) -> tuple[IntArray, IntArray]:
        first, end = self._lane_edges[lane : lane + 2]
        if (dataset, lane) not in self._cells:
            self._cells[dataset, lane] = np.flatnonzero(self._table[:, first:end] == dataset).astype(np.int32)
        cells = self._cells[dataset, lane]
        periods, cell = np.divmod(np.arange(start, stop), len(cells))
        steps, slots = np.divmod(cells[cell], end - first)
        return periods * self._period + steps, first + slots

    def find_step(self, dataset: int, row: int) -> int:
        """Return the step that takes the dataset's row number `row`, counted over all lanes."""
        taken = np.cumsum((self._table == dataset).sum(axis=1)).tolist()
        periods, rest = divmod(row, taken[-1])
        return int(periods * self._period + bisect_left(taken, rest + 1))

    def _count_rows(self, table: IntArray) -> IntArray:
        feeds = table.astype(np.int64) * self._lanes + self._lane_of_slot
        return np.bincount(feeds.ravel(), minlength=len(self.shares) * self._lanes).reshape(-1, self._lanes)


class PatternPhase(NamedTuple):
    first_step: int
    pattern: SlotPattern


class _ScheduledPhase(NamedTuple):
    steps: range
    pattern: SlotPattern
    rows_before: IntArray  # [dataset, lane]
    rows_after: IntArray


class WeightedSchedule(Schedule):
    def __init__(
        self, row_counts: Sequence[int], phases: Sequence[PatternPhase], batch: int, lanes: int, repeat: bool
    ) -> None:
        """`phases` begin at step 0 and ascend. Those that begin after the epoch's end are not used."""
        super().__init__(batch, lanes)
        self._phases: list[_ScheduledPhase] = []
        taken = np.zeros((len(row_counts), lanes), np.int64)
        for index, (first_step, pattern) in enumerate(phases):
            unread = np.maximum(0, np.array(row_counts) - taken.sum(axis=1))
            next_step = phases[index + 1].first_step if index + 1 < len(phases) else None
            self.steps = first_step + _count_steps(pattern, unread.tolist(), repeat)
            if next_step is not None:
                is_used_later = np.any([phase.pattern.shares for phase in phases[index + 1 :]], axis=0)
                is_waiting = repeat and (is_used_later & (unread > 0) & (pattern.shares == 0)).any()
                self.steps = next_step if is_waiting else min(self.steps, next_step)
            rows_before, taken = taken, taken + pattern.count_rows_before(self.steps - first_step)
            self._phases.append(_ScheduledPhase(range(first_step, self.steps), pattern, rows_before, taken))
            if self.steps != next_step:
                break
        self.shares = np.max([phase.pattern.shares for phase in self._phases], axis=0)

    def count_rows_before(self, step: int) -> IntArray:
        phase = next(phase for phase in reversed(self._phases) if phase.steps.start <= step)
        return phase.rows_before + phase.pattern.count_rows_before(step - phase.steps.start)

    def get_feeds(self, steps: range, slots: range) -> IntArray:
        step_numbers, tables = np.arange(steps.start, steps.stop, steps.step), []
        for phase in self._phases:
            if phase.steps.start < steps.stop and steps.start < phase.steps.stop:
                selected = step_numbers[(step_numbers >= phase.steps.start) & (step_numbers < phase.steps.stop)]
                tables.append(phase.pattern.get_feeds(selected - phase.steps.start, slots))
        return np.concatenate(tables)

    def locate_rows(self, dataset: int, lane: int, start: int, stop: int) -> tuple[IntArray, IntArray]:
        steps, slots = [], []
        for phase in self._phases:
            first_row, end_row = int(phase.rows_before[dataset, lane]), int(phase.rows_after[dataset, lane])
            low, high = max(start, first_row) - first_row, min(stop, end_row) - first_row
            if low < high:
                phase_steps, phase_slots = phase.pattern.locate_rows(dataset, lane, low, high)
                steps.append(phase_steps + phase.steps.start)
                slots.append(phase_slots)
        return np.concatenate(steps), np.concatenate(slots)


def _count_steps(pattern: SlotPattern, row_counts: list[int], repeat: bool) -> int:
    """Count the steps before the first dataset is exhausted or, with `repeat`, until the last has been read once."""
    used = [(dataset, row_count) for dataset, row_count in enumerate(row_counts) if pattern.shares[dataset]]
    if repeat:
        return max((pattern.find_step(dataset, count - 1) + 1 for dataset, count in used if count), default=0)
    return min(pattern.find_step(dataset, count) for dataset, count in used)


def _make_table(weights: Sequence[float], batch: int) -> IntArray:
    """Space each dataset's slots evenly, so that any run of slots matches the weights to about one row."""
    period = 1
    while period * batch < PATTERN_SLOTS:
        period *= 10  # so that weights such as 0.7 are exact
    shares = np.array([0, *weights], np.float64).cumsum()
    counts: IntArray = np.diff(np.rint(shares / float(shares[-1]) * period * batch).astype(np.int64))
    times = np.concatenate([(np.arange(count) + 0.5) / max(1, int(count)) for count in counts])
    datasets = np.arange(len(weights), dtype=np.min_scalar_type(len(weights)))  # a schedule may have many tables
    table = np.repeat(datasets, counts)[np.argsort(times, kind="stable")].reshape(period, batch)
    # Each step is rotated, or with equal weights a slot, and perhaps a whole rank, would see only one dataset.
    rotations = (make_hashes(derive_key(batch), period) % np.uint64(batch)).astype(np.int64)
    return np.take_along_axis(table, (np.arange(batch) + rotations[:, None]) % batch, axis=1)
