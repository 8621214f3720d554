"""The order of one dataset's rows in one epoch, as a function of position: it needs no replay and no per-row state.

Shards are shuffled, and each lane gets a contiguous range of them. A lane reads its range a few shards at a time,
assigns their shuffled pieces to windows, and shuffles the rows of each window. The sizes here are part of the order.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple

import numpy as np

from zephon_prep.reader.order.hashing import IntArray, derive_key, make_hashes, make_permutation
from zephon_prep.reader.order.pieces import Pieces
from zephon_prep.reader.order.pools import RangeSlice, RowPool
from zephon_prep.reader.order.schedule import Schedule

GROUP_SHARDS = 3
WINDOW_BYTES = 8 << 20
MAX_WINDOW_ROWS = 32_768
MIN_ROW_BYTES = WINDOW_BYTES // MAX_WINDOW_ROWS  # a window counts shorter rows as this size
_SHARDS, _PIECES, _INTERLEAVING, _SHARED_PIECE, _ROWS = range(5)  # each use of the hash has its own key


class Span(NamedTuple):
    """Rows [start, stop) of a shard. Where lanes share a piece, `subset` has this lane's rows, from `start`."""

    shard: int
    start: int
    stop: int
    subset: IntArray | None = None

    @property
    def row_count(self) -> int:
        return self.stop - self.start if self.subset is None else len(self.subset)


class Window(NamedTuple):
    position: int  # of its first row, in its lane
    spans: list[Span]
    row_indices: IntArray  # its rows in training order, as positions in the joined spans
    upcoming_shards: list[int]  # shards that the lane needs next


class _ShardGroup(NamedTuple):
    """Rows [start, stop) of one pass over the dataset: a few whole or partial shards."""

    pass_index: int
    start: int
    stop: int
    shards: list[tuple[int, int]]  # each with its first row in the pass
    range_slice: RangeSlice  # the lane's rows. Only after a change of settings do they begin or end within a group


class ShardSizes(NamedTuple):
    """All that the order needs to know of a dataset. The functions take a shard's index."""

    row_counts: IntArray
    get_row_size: Callable[[int], int]
    get_pieces: Callable[[int], Pieces]


class DatasetOrder:
    def __init__(
        self, sizes: ShardSizes, key: int | None, pool: RowPool, lane_rows: IntArray, padding: IntArray, share: float
    ) -> None:
        """Without a `key`, rows keep their order. `share` is the dataset's part of the memory for windows.

        `lane_rows` counts each lane's rows. They come from `pool`, but for the last `padding`, from a further pass.
        """
        self._sizes, self._key, self._share, self.lane_rows = sizes, key, share, lane_rows
        padding_pool = RowPool(pool.dataset_number, pool.row_count, next_pass_index=pool.next_pass_index + 1)
        self._pools = [(pool, (lane_rows - padding).tolist()), (padding_pool, padding.tolist())]
        self._get_shard_sequence = lru_cache(4)(self._make_shard_sequence)

    def iter_windows(self, lane: int, first: int) -> Iterator[Window]:
        """Yield the lane's windows, from the one that holds its row `first`."""
        for (slice_position, group), (_, following) in pairwise(chain(self._iter_groups(lane, first), [(0, None)])):
            assert group
            window_spans = self._assign_windows(group)
            last_use = {span.shard: index for index, spans in enumerate(window_spans) for span in spans}
            next_shards = [shard for shard, _ in following.shards] if following else []
            shuffled, slice_start, slice_stop = group.range_slice
            offset = group.start - shuffled.start  # of the window, in the shuffled range
            for index, spans in enumerate(window_spans):
                row_count = sum(span.row_count for span in spans)
                low, high = max(0, slice_start - offset), min(row_count, slice_stop - offset)
                position = slice_position + offset + low - slice_start
                if low < high and position + high - low > first:
                    row_indices = _get_row_indices(spans)
                    if self._key is not None:
                        key = derive_key(self._key, group.pass_index, _ROWS, shuffled.lane, shuffled.position + offset)
                        row_indices = row_indices[make_permutation(key, row_count)]
                    upcoming_shards = [shard for shard, last in last_use.items() if last > index]
                    mask = np.zeros(row_count, bool)
                    mask[low:high] = True
                    yield _filter_window(Window(position, spans, row_indices, upcoming_shards + next_shards), mask)
                offset += row_count

    def _iter_groups(self, lane: int, first: int) -> Iterator[tuple[int, _ShardGroup | None]]:
        """Yield the groups from the lane's row `first`, each with the position of its slice in the lane."""
        position = 0
        for part in chain.from_iterable(pool.iter_slices(rows, self._share, lane) for pool, rows in self._pools):
            pass_index, start, stop = part.shuffled_range[:3]
            resume, slice_stop = start + part.start + max(0, first - position), start + part.stop
            if resume < slice_stop:
                shards, starts = self._get_shard_sequence(pass_index)
                low, current, last = (np.searchsorted(starts, [start, resume, stop - 1], "right") - 1).tolist()
                count = last + 1 - low
                group_count = -(-count // GROUP_SHARDS)
                for group in range(((current - low + 1) * group_count - 1) // count, group_count):
                    members = slice(low + group * count // group_count, low + (group + 1) * count // group_count)
                    begin, end = max(start, int(starts[members.start])), min(stop, int(starts[members.stop]))
                    if begin >= slice_stop:
                        break
                    offsets = list(zip(shards[members].tolist(), starts[members].tolist(), strict=True))
                    yield position, _ShardGroup(pass_index, begin, end, offsets, part)
            position += part.row_count

    def _make_shard_sequence(self, pass_index: int) -> tuple[IntArray, IntArray]:
        shards = np.flatnonzero(self._sizes.row_counts)
        if self._key is not None:
            shards = shards[make_permutation(derive_key(self._key, pass_index, _SHARDS), len(shards))]
        return shards, np.append(0, np.cumsum(self._sizes.row_counts[shards]))

    def _assign_windows(self, group: _ShardGroup) -> list[list[Span]]:
        """Return the group's spans, in windows of about equal size."""
        pass_index, start, stop, shards, range_slice = group
        window_bytes = max(1, int(WINDOW_BYTES * range_slice.shuffled_range.share))
        by_shard = [self._make_spans(pass_index, shard, start - row, stop - row) for shard, row in shards]
        spans = list(chain.from_iterable(by_shard))
        if self._key is not None:  # each shard's spans are spread evenly through the group
            jitter = make_hashes(derive_key(self._key, pass_index, _INTERLEAVING, start), len(spans)) / 2.0**64
            counts = [len(shard_spans) for shard_spans in by_shard]
            sort_keys = (np.concatenate(list(map(np.arange, counts))) + jitter) / np.repeat(counts, counts)
            spans = [spans[index] for index in np.argsort(sort_keys, kind="stable")]
        get_row_size, min_row_size = self._sizes.get_row_size, -(-window_bytes // MAX_WINDOW_ROWS)
        edges = [0, *accumulate(span.row_count * max(min_row_size, get_row_size(span.shard)) for span in spans)]
        window_count = -(-edges[-1] // window_bytes)
        window_indices = [(start + end) * window_count // (2 * edges[-1]) for start, end in pairwise(edges)]
        return [[spans[index] for index in run] for _, run in groupby(range(len(spans)), window_indices.__getitem__)]

    def _make_spans(self, pass_index: int, shard: int, first: int, stop: int) -> list[Span]:
        """Return rows [first, stop) of a shard, counted in this pass's order of its pieces."""
        edges, runs = self._sizes.get_pieces(shard)
        pieces = list(pairwise(edges.tolist()))
        if self._key is not None:
            sort_keys = make_hashes(derive_key(self._key, pass_index, _PIECES, shard), len(runs))[runs]
            pieces = [pieces[index] for index in np.argsort(sort_keys, kind="stable")]
        spans, position = [], 0
        for start, end in pieces:
            low, high = max(0, first - position), min(end - start, stop - position)
            position += end - start
            if high - low == end - start or (low < high and self._key is None):
                spans.append(Span(shard, start + low, start + high))
            elif low < high and self._key is not None:
                shared = make_permutation(derive_key(self._key, pass_index, _SHARED_PIECE, shard, start), end - start)
                spans.append(Span(shard, start, end, shared[low:high]))
        return spans


class WindowRequest(NamedTuple):
    step: int  # the first that needs the window
    feed: int
    dataset: int
    window: Window


class DeferredRequest(NamedTuple):
    """Precedes each request of a feed, so that merging feeds by step computes no window before it is needed."""

    step: int  # at most that of the request


type FeedRequests = Iterator[WindowRequest | DeferredRequest]


def iter_requests(
    schedule: Schedule, order: DatasetOrder, feed: int, first_row: int, steps: range, slots: range
) -> FeedRequests:
    """Yield the windows of `feed` from its row `first_row`, reduced to the rows in `steps` and `slots`."""
    dataset, lane = divmod(feed, schedule.lanes)
    first_slot, end_slot = schedule.lane_edges[lane : lane + 2]
    is_whole_lane = steps.step == 1 and slots.start <= first_slot and end_slot <= slots.stop
    windows, position = order.iter_windows(lane, first_row), first_row
    while position < order.lane_rows[lane]:
        first_step = int(schedule.locate_rows(dataset, lane, position, position + 1)[0][0])
        yield DeferredRequest(first_step)
        window = next(windows)
        position = window.position + len(window.row_indices)
        if is_whole_lane and window.position >= first_row:
            yield WindowRequest(first_step, feed, dataset, window)
            continue
        step, slot = schedule.locate_rows(dataset, lane, window.position, position)
        mask = (step >= steps.start) & (slot >= slots.start) & (slot < slots.stop)
        if steps.step > 1:
            mask &= (step - steps.start) % steps.step == 0
        if mask.any():
            yield WindowRequest(int(step[mask.argmax()]), feed, dataset, _filter_window(window, mask))


def _filter_window(window: Window, mask: np.ndarray[tuple[int], np.dtype[np.bool_]]) -> Window:
    """Return the rows in `mask`, with only the spans that hold one."""
    if mask.all():
        return window
    row_indices, lengths = window.row_indices[mask], np.array([span.stop - span.start for span in window.spans])
    span_of_row = np.searchsorted(np.cumsum(lengths), row_indices, "right")
    used = np.bincount(span_of_row, minlength=len(lengths)) > 0
    spans = [span for span, is_used in zip(window.spans, used, strict=True) if is_used]
    return window._replace(spans=spans, row_indices=row_indices - np.cumsum(lengths * ~used)[span_of_row])


def _get_row_indices(spans: list[Span]) -> IntArray:
    starts = accumulate((span.stop - span.start for span in spans), initial=0)
    selected = (np.arange(span.row_count) if span.subset is None else span.subset for span in spans)
    return np.concatenate([start + rows for start, rows in zip(starts, selected, strict=False)])
