"""Fetch and decode windows on threads, in the order of their steps, with bounded read-ahead.

Threads suffice, since reading, hashing, decompression and copying all release the GIL. Every result arrives through a
future, so a failure is raised by the call that needed it.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from zephon_prep.formats.decoding import Rows
from zephon_prep.reader.column_views import MIN_VIEW_BYTES, copy_views, create_views, has_views
from zephon_prep.reader.gather import RowSelection, copy_rows, gather_rows, have_same_schema
from zephon_prep.reader.io.random_access import ShardReader
from zephon_prep.reader.io.registry import open_shard
from zephon_prep.reader.io.shard_content import LARGE_ROW_BYTES, ReadOptions
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.reader.order.windows import WINDOW_BYTES, FeedRequests, Window, WindowRequest

MAX_AHEAD_BYTES = 128 << 20
# Large values make large windows, since a block is 256 rows whatever their size. Fewer are then loaded ahead.
TOTAL_WINDOW_BYTES = 384 << 20
MIN_AHEAD_BYTES = 32 << 20
OPENER_THREADS = 8

_ShardId = tuple[int, int]  # dataset, shard


class _PendingWindow(NamedTuple):
    rows: Future[tuple[Rows, int]]  # with their decoded size
    size: int  # estimated
    shards: list[_ShardId]
    upcoming_shards: list[_ShardId]


class Prefetcher:
    def __init__(
        self, datasets: Sequence[DatasetSnapshot], feeds: Sequence[FeedRequests], options: ReadOptions
    ) -> None:
        self._datasets, self._options = datasets, options
        self._size_ratio = 1.0  # of the latest window's decoded size to its estimate
        self._row_sizes: dict[int, int] = {}  # [feed] -> decoded bytes per row in its current window
        self.max_row_size = 1  # in the windows that `take_rows` has used since the caller reset it
        merged = heapq.merge(*feeds, key=lambda request: request.step)
        self._requests = (request for request in merged if isinstance(request, WindowRequest))
        # More windows than feeds would, with small shards, run further ahead than the cache was sized for.
        self._max_ahead_count = max(len(feeds), options.threads)
        self._openers = ThreadPoolExecutor(OPENER_THREADS, "zephon-prep-open")
        self._decoders = ThreadPoolExecutor(options.threads, "zephon-prep-decode")
        self._readers: dict[_ShardId, Future[ShardReader]] = {}
        self._reference_counts: Counter[_ShardId] = Counter()
        self._pending: dict[int, deque[_PendingWindow]] = defaultdict(deque)
        self._ahead_count = self._ahead_bytes = 0
        self._current: dict[int, tuple[Rows, int]] = {}  # a feed's window, and its rows taken
        self._sizes: dict[int, int] = {}  # of the current windows
        self._upcoming_shards: dict[int, list[_ShardId]] = {}

    def take_rows(self, feed: int, count: int) -> Iterator[Rows]:
        """Yield a feed's next `count` rows, in one part or several."""
        while count:
            rows, start = self._current.pop(feed) if feed in self._current else (self._wait_for_window(feed), 0)
            stop = min(len(rows), start + count)
            if stop < len(rows):
                self._current[feed] = rows, stop
            count, self.max_row_size = count - (stop - start), max(self.max_row_size, self._row_sizes[feed])
            part = rows[start:stop]
            del rows
            # The tail of a window is copied, or all lanes could hold two windows at once. With views, the caller's
            # previous slab refers to the window anyway.
            yield copy_rows(part) if count and start and not has_views(part) else part

    def close(self) -> None:
        for pool in (self._openers, self._decoders):
            pool.shutdown(wait=False, cancel_futures=True)
        self._release_shards(list(self._reference_counts.elements()))
        self._pending.clear()
        self._current.clear()

    def _wait_for_window(self, feed: int) -> Rows:
        while not self._pending[feed]:
            self._submit_window(next(self._requests))
        self._prefetch_windows()
        pending = self._pending[feed].popleft()
        rows, size = pending.rows.result()
        self._size_ratio, self._row_sizes[feed] = max(1.0, size / pending.size), size // len(rows)
        self._ahead_count, self._ahead_bytes = self._ahead_count - 1, self._ahead_bytes - pending.size
        # Finished shards are released first, so that the cache has space for the next ones.
        self._reference_counts.update(pending.upcoming_shards)
        self._release_shards(pending.shards + self._upcoming_shards.get(feed, []))
        self._open_shards(pending.upcoming_shards)
        self._upcoming_shards[feed], self._sizes[feed] = pending.upcoming_shards, size
        self._prefetch_windows()
        return rows

    def _prefetch_windows(self) -> None:
        max_bytes = min(MAX_AHEAD_BYTES, max(MIN_AHEAD_BYTES, TOTAL_WINDOW_BYTES - sum(self._sizes.values())))
        while self._ahead_count < self._max_ahead_count and self._ahead_bytes * self._size_ratio < max_bytes:
            if (request := next(self._requests, None)) is None:
                break
            self._submit_window(request)

    def _submit_window(self, request: WindowRequest) -> None:
        window, shard_infos = request.window, self._datasets[request.dataset].listing.shards
        shards = [(request.dataset, span.shard) for span in window.spans]
        self._reference_counts.update(shards)
        self._open_shards(shards)
        size = len(window.row_indices) * max(shard_infos[span.shard].row_size for span in window.spans)
        rows = self._decoders.submit(_load_window, window, [self._readers[shard] for shard in shards], size)
        upcoming_shards = [(request.dataset, index) for index in window.upcoming_shards]
        self._pending[request.feed].append(_PendingWindow(rows, size, shards, upcoming_shards))
        self._ahead_count, self._ahead_bytes = self._ahead_count + 1, self._ahead_bytes + size

    def _open_shards(self, shards: Iterable[_ShardId]) -> None:
        for key in shards:
            if key not in self._readers:
                self._readers[key] = self._openers.submit(open_shard, self._datasets[key[0]], key[1], self._options)

    def _release_shards(self, shards: Iterable[_ShardId]) -> None:
        for shard in shards:
            self._reference_counts[shard] -= 1
            if not self._reference_counts[shard]:
                del self._reference_counts[shard]
                future = self._readers.pop(shard)
                if not future.cancel():
                    future.add_done_callback(_release_opened)


def _load_window(window: Window, shards: list[Future[ShardReader]], estimated_size: int) -> tuple[Rows, int]:
    """Decode a window and gather its rows. Return them and their size in bytes."""
    readers = [shard.result() for shard in shards]
    spans = zip(window.spans, readers, strict=True)
    parts = [part for span, reader in spans for part in reader.read(span.start, span.stop)]
    batches: list[Any] = [part.sources[0].rows if isinstance(part, RowSelection) else part for part in parts]
    if not all(isinstance(batch, pa.RecordBatch) for batch in batches):
        return gather_rows(parts, window.row_indices), estimated_size
    row_count, selected_share = len(window.row_indices), len(window.row_indices) / sum(map(len, parts))
    # `nbytes` is exact for slices, but slower.
    buffer_size = sum(batch.get_total_buffer_size() for batch in batches)
    if (size := int(selected_share * buffer_size)) > 2 * estimated_size:
        size = int(selected_share * sum(batch.nbytes for batch in batches))

    def check_mappings() -> None:
        for reader in set(readers):
            reader.check_mapping()

    is_large = max(size, estimated_size) >= LARGE_ROW_BYTES * row_count or size > 3 * max(estimated_size, WINDOW_BYTES)
    if buffer_size >= MIN_VIEW_BYTES * row_count and have_same_schema(parts):
        parts = create_views(parts)
    rows = gather_rows(parts, window.row_indices, check_mappings if is_large else None)
    if not is_large and buffer_size >= 2 * size:
        rows = copy_views(rows)  # views would retain the rows of other windows, ranks or workers
    if is_large and selected_share <= 0.5 and not all(reader.is_mapped for reader in readers):
        rows = copy_rows(rows)  # most of these blocks are for other ranks or workers
    del parts, batches
    if size > 2 * WINDOW_BYTES:  # the pool would retain hundreds of megabytes of such buffers
        pa.default_memory_pool().release_unused()
    return rows, size


def _release_opened(future: Future[ShardReader]) -> None:
    if not future.exception():
        future.result().release()
