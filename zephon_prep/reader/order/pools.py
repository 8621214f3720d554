"""The rows of one dataset that an epoch has yet to read, and their assignment to lanes.

A lane gets a range of each pass over the dataset, and shuffles it. When the settings change in mid-epoch, the unread
end of each shuffled range returns to the pool, and is assigned again before any other row of its pass. Only counts are
involved, so a pool holds a few slices for each lane and change, whatever the size of the dataset.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, count, pairwise
from typing import NamedTuple


class ShuffledRange(NamedTuple):
    """Rows [start, stop) of one pass. The other fields determine their shuffle, so they outlast a reassignment."""

    pass_index: int
    start: int
    stop: int
    lane: int
    position: int  # of its first row, in that lane
    share: float  # the dataset's part of the memory for windows


class RangeSlice(NamedTuple):
    """Rows [start, stop) of `shuffled_range`, counted in its shuffled order."""

    shuffled_range: ShuffledRange
    start: int
    stop: int

    @property
    def row_count(self) -> int:
        return self.stop - self.start


class _UnreadPass(NamedTuple):
    pass_index: int
    returned: list[RangeSlice]
    unassigned: range  # rows that no lane has had

    @property
    def row_count(self) -> int:
        return _count_rows(self.returned) + len(self.unassigned)

    def assign(self, start: int, stop: int, lane: int, position: int, share: float) -> list[RangeSlice]:
        """Return unread rows [start, stop), which `lane` reads from its row `position`."""
        slices, returned_count = _select_rows(self.returned, start, stop), _count_rows(self.returned)
        if rows := self.unassigned[max(0, start - returned_count) : max(0, stop - returned_count)]:
            shuffled = ShuffledRange(self.pass_index, rows.start, rows.stop, lane, position, share)
            slices.append(RangeSlice(shuffled, 0, len(rows)))
        return slices

    def skip(self, row_count: int) -> _UnreadPass:
        unassigned = self.unassigned[max(0, row_count - _count_rows(self.returned)) :]
        return _UnreadPass(self.pass_index, _select_rows(self.returned, row_count, self.row_count), unassigned)


@dataclass(frozen=True)
class RowPool:
    dataset_number: int  # in the order in which the epoch first used the datasets; part of the shuffle's key
    row_count: int
    started_passes: Sequence[_UnreadPass] = ()
    next_pass_index: int = 0

    def count_unread_rows(self, allows_repeats: bool) -> int:
        """Count the rest of the first pass. Once a lane has begun the second, any of those rows may be a repeat."""
        if self.next_pass_index > 1 and not allows_repeats:
            return 0
        first_pass = next(self._iter_passes())
        return 0 if first_pass.pass_index else first_pass.row_count

    def iter_slices(self, lane_rows: Sequence[int], share: float, lane: int) -> Iterator[RangeSlice]:
        """Yield the rows of `lane`, where each lane needs its number in `lane_rows`."""
        position = 0
        for unread, edges in self._divide_passes(lane_rows):
            yield from unread.assign(edges[lane], edges[lane + 1], lane, position, share)
            position += edges[lane + 1] - edges[lane]

    def remove_rows(self, lane_rows: Sequence[int], share: float, read_rows: Sequence[int]) -> RowPool:
        """Return the pool that is left when each lane has read the first `read_rows` of its `lane_rows`."""
        positions, passes, last_index = [0] * len(lane_rows), [], -1
        for unread, edges in self._divide_passes(lane_rows):
            if all(position >= read_count for position, read_count in zip(positions, read_rows, strict=True)):
                break
            returned = []
            for lane, (start, stop) in enumerate(pairwise(edges)):
                slices = unread.assign(start, stop, lane, positions[lane], share)
                returned += _select_rows(slices, read_rows[lane] - positions[lane], stop - start)
                positions[lane] += stop - start
            rest, last_index = unread.skip(edges[-1]), unread.pass_index
            if returned or rest.row_count:
                passes.append(rest._replace(returned=returned + rest.returned))
        passes += [unread for unread in self.started_passes if unread.pass_index > last_index]
        return replace(self, started_passes=passes, next_pass_index=max(self.next_pass_index, last_index + 1))

    def _iter_passes(self) -> Iterator[_UnreadPass]:
        new_passes = (_UnreadPass(index, [], range(self.row_count)) for index in count(self.next_pass_index))
        return chain(self.started_passes, new_passes)

    def _divide_passes(self, lane_rows: Sequence[int]) -> Iterator[tuple[_UnreadPass, list[int]]]:
        """Yield each pass with the edges of the lanes' parts, which are proportional to `lane_rows`."""
        needed = [0, *accumulate(lane_rows)]  # [lane] -> rows that the lanes before it still need
        for unread in self._iter_passes():
            if not needed[-1]:
                return
            assigned_count = min(unread.row_count, needed[-1])
            edges = [row_count * assigned_count // needed[-1] for row_count in needed]
            yield unread, edges
            needed = [row_count - edge for row_count, edge in zip(needed, edges, strict=True)]


def _count_rows(slices: Iterable[RangeSlice]) -> int:
    return sum(part.row_count for part in slices)


def _select_rows(slices: Iterable[RangeSlice], start: int, stop: int) -> list[RangeSlice]:
    """Return rows [start, stop) of the concatenated `slices`."""
    selected, offset = [], 0
    for part in slices:
        low, high = max(0, start - offset), min(part.row_count, stop - offset)
        if low < high:
            selected.append(part._replace(start=part.start + low, stop=part.start + high))
        offset += part.row_count
    return selected
