"""The schedule without weights: every row of every dataset once, each dataset spread evenly over the epoch.

The datasets are the leaves of a binary tree. Each node interleaves the rows of its two children as Bresenham's
algorithm does: of its first `p` rows, `(p * child_rows + phase) // node_rows` come from the left child. That is exact
for any sizes, and can be inverted.
"""

from collections.abc import Sequence

import numpy as np

from zephon_prep.reader.order.hashing import IntArray
from zephon_prep.reader.order.schedule import EMPTY, Schedule

type _Operand = IntArray | np.int64 | int


class ExactSchedule(Schedule):
    """A lane's rows are numbered by position, in step and then slot order. Padding comes from dataset 0."""

    def __init__(self, row_counts: Sequence[int], batch: int, lanes: int, drop_last: bool, pad_last: bool) -> None:
        super().__init__(batch, lanes)
        self._whole_steps, remainder = divmod(sum(row_counts), batch)
        remainder = 0 if drop_last else remainder
        self.steps = self._whole_steps + bool(remainder)
        self.shares = np.array(row_counts) / max(1, sum(row_counts))
        self._widths = np.diff(self.lane_edges)
        # A short batch is spread over the slots, and so over the ranks. A padded one has its real rows first.
        spread_slots = np.flatnonzero(np.diff(np.arange(batch + 1) * remainder // batch))
        self._real_slots = np.arange(remainder) if pad_last else spread_slots
        self._last_slots = np.arange(batch) if pad_last and remainder else self._real_slots
        real_rows = self._whole_steps * self._widths + self._count_by_lane(self._real_slots)
        self._padding = self._count_by_lane(self._last_slots) - self._count_by_lane(self._real_slots)

        self._depth = (len(row_counts) - 1).bit_length()
        self._first_leaf = 1 << self._depth  # the root is node 1; the children of node n are 2n and 2n + 1
        sizes = [0] * self._first_leaf + [*row_counts] + [0] * (self._first_leaf - len(row_counts))
        for node in reversed(range(1, self._first_leaf)):
            sizes[node] = sizes[2 * node] + sizes[2 * node + 1]
        self._rows = np.zeros((len(sizes), lanes), np.int64)  # [node, lane]
        self._phases = np.zeros_like(self._rows)
        self._rows[1] = real_rows
        for node in range(1, self._first_leaf):
            self._divide_node(node, sizes[2 * node], sizes[node])

    def count_rows_before(self, step: int) -> IntArray:
        counts = np.minimum(step * self._widths, self._rows[1])[None]  # [node of this level, lane]
        for level in range(self._depth):
            nodes = np.arange(1 << level, 2 << level)[:, None]
            left = self._count_left(counts, nodes, np.arange(self.lanes))
            counts = np.stack([left, counts - left], axis=1).reshape(-1, self.lanes)
        counts[0] += self._padding * (step > self._whole_steps)
        return counts[: len(self.shares)]

    def get_feeds(self, steps: range, slots: range) -> IntArray:
        lanes = self._lane_of_slot[slots.start : slots.stop]
        step_numbers = np.arange(steps.start, steps.stop, steps.step)[:, None]
        positions = step_numbers * self._widths[lanes] + (np.arange(slots.start, slots.stop) - self.lane_edges[lanes])
        is_last = steps[-1] == self._whole_steps
        if is_last:
            earlier_slots = np.searchsorted(self._last_slots, [np.asarray(slots), self.lane_edges[lanes]])
            positions[-1] = self._whole_steps * self._widths[lanes] + earlier_slots[0] - earlier_slots[1]
        is_real = positions < self._rows[1, lanes]
        nodes = np.ones_like(positions)
        for _ in range(self._depth):
            left = self._count_left(positions, nodes, lanes)
            is_right = self._count_left(positions + 1, nodes, lanes) == left
            positions, nodes = np.where(is_right, positions - left, left), 2 * nodes + is_right
        feeds: IntArray = (nodes - self._first_leaf) * is_real * self.lanes + lanes
        if is_last:
            feeds[-1, ~np.isin(slots, self._last_slots)] = EMPTY
        return feeds

    def locate_rows(self, dataset: int, lane: int, start: int, stop: int) -> tuple[IntArray, IntArray]:
        node = self._first_leaf + dataset
        real_count = int(self._rows[node, lane])
        positions = np.arange(start, min(stop, real_count))
        while node > 1:
            rows, phase, parent_rows = self._rows[node, lane], self._phases[node, lane], self._rows[node // 2, lane]
            positions, node = _multiply_divide(positions + 1, parent_rows, -phase - 1, rows), node // 2
        padding = np.arange(max(start, real_count), stop) - real_count + self._rows[1, lane]
        steps, offsets = np.divmod(np.concatenate([positions, padding]), self._widths[lane])
        first_slot, is_last = self.lane_edges[lane], steps == self._whole_steps
        slots = first_slot + offsets
        if is_last[-1]:
            slots[is_last] = self._last_slots[self._last_slots >= first_slot][offsets[is_last]]
        return steps, slots

    def count_padding(self, dataset: int) -> IntArray:
        return self._padding * (dataset == 0)

    def count_real_rows(self, step: int, slots: range) -> int:
        return len(slots) if step < self._whole_steps else int(np.isin(self._real_slots, slots).sum())

    def _count_by_lane(self, slots: IntArray) -> IntArray:
        return np.bincount(self._lane_of_slot[slots], minlength=self.lanes)

    def _count_left(self, positions: IntArray, nodes: IntArray, lanes: IntArray) -> IntArray:
        """Count the rows before `positions` that `nodes` take from their left children."""
        left_rows, phases = self._rows[2 * nodes, lanes], self._phases[2 * nodes, lanes]
        return _multiply_divide(positions, left_rows, phases, self._rows[nodes, lanes])

    def _divide_node(self, node: int, left_size: int, size: int) -> None:
        """Divide each lane's rows between the children of `node`, in proportion to their sizes."""
        rows = self._rows[node]
        edges = np.append(0, np.cumsum(rows))
        left_total = (int(edges[-1]) * left_size + size // 2) // max(1, size)
        self._rows[2 * node] = np.diff(_multiply_divide(edges, left_total, 0, edges[-1]))
        self._rows[2 * node + 1] = rows - self._rows[2 * node]
        # The lanes are out of phase, so that they do not all take from the same dataset in one step.
        self._phases[2 * node] = _multiply_divide(rows, np.arange(self.lanes), 0, self.lanes)
        self._phases[2 * node + 1] = rows - 1 - self._phases[2 * node]


def _multiply_divide(values: IntArray, factor: _Operand, offset: _Operand, divisor: _Operand) -> IntArray:
    """Return `(values * factor + offset) // divisor`, also where the product exceeds 64 bits."""
    divisors = np.maximum(1, divisor)
    estimate = ((values * np.asarray(factor, np.float64) + offset) / divisors).astype(np.int64)
    # Both products may wrap around, but their difference is small and therefore exact.
    quotient: IntArray = estimate + (values * factor + offset - estimate * divisors) // divisors
    return quotient
