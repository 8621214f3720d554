"""One rank's batches for some steps of one epoch. Each batch is scheduled, fetched, decoded, gathered and formatted."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.allocator import raise_mmap_threshold
from zephon_prep.formats.decoding import Rows
from zephon_prep.formats.litdata.token_blocks import TokenBlocks, get_token_type
from zephon_prep.reader.causal_lm import CausalLMFormatter, ConcatLayout
from zephon_prep.reader.dataset import Dataset
from zephon_prep.reader.formatting import decode_rows
from zephon_prep.reader.gather import RowSelection, gather_rows, materialize_rows, widen_rows
from zephon_prep.reader.io.cache import Cache
from zephon_prep.reader.io.prefetch import Prefetcher
from zephon_prep.reader.io.registry import get_format
from zephon_prep.reader.io.shard_content import ReadOptions
from zephon_prep.reader.order.hashing import IntArray, derive_key
from zephon_prep.reader.order.pools import RowPool
from zephon_prep.reader.order.schedule import EMPTY, Schedule
from zephon_prep.reader.order.windows import DatasetOrder, FeedRequests, ShardSizes, iter_requests

# Each access to a lane has a fixed cost, so the rows of several steps are gathered as one slab, and formatted in runs.
# Larger ones would exceed the CPU's cache, and keep Python rows alive long enough to slow the garbage collector.
SLAB_BYTES = 2 << 20
MAX_SLAB_ROWS = 8192
MAX_RUN_ROWS = 512


@dataclass(frozen=True)
class BatchStream:
    """Holds no position and no thread, so it can be sent to another process."""

    datasets: Sequence[Dataset]
    schedule: Schedule
    pools: Sequence[RowPool]  # [dataset] -> the rows from which `schedule` takes
    seed: int | None  # None: no shuffle
    slots: range
    batch_format: str
    format_batch: Callable[[Rows], Any]
    columns: tuple[str, ...] | None
    cache: Cache
    verify: bool
    threads: int
    common_batch: pa.RecordBatch | None  # has no rows; Arrow rows are widened to its schema before formatting
    causal_lm: CausalLMFormatter | None  # replaces `format_batch`

    def iter_batches(self, epoch: int, steps: range) -> Generator[Any]:
        """`steps` runs to the end of the epoch. Its stride is the number of DataLoader workers."""
        if not steps:
            return
        raise_mmap_threshold()
        connections = ThreadPoolExecutor(self.datasets[0].storage.connections, "zephon-prep-download")
        options = ReadOptions(self.cache, connections, self.columns, self.verify, use_leases=True, threads=self.threads)
        prefetcher = Prefetcher(self.datasets, self._schedule_windows(epoch, steps), options)
        block_size = self.datasets[0].block_size
        has_only_blocks = all(dataset.block_size for dataset in self.datasets)  # a slab does not copy them
        slab_steps = 1  # until the first windows show the row size
        try:
            while steps:
                slab, steps = steps[:slab_steps], steps[slab_steps:]
                table = self.schedule.get_feeds(slab, self.slots)  # [step, slot]
                gathered = [_gather_slab(prefetcher, feeds) for feeds in self._split_by_layout(table)]
                row_size, prefetcher.max_row_size = prefetcher.max_row_size, 1
                slab_steps = self._count_steps(1 if has_only_blocks else row_size, MAX_SLAB_ROWS)
                run_steps = self._count_steps(max(row_size, self._null_row_size), MAX_RUN_ROWS)
                parts = [(rows, _split_edges(edges, run_steps)) for rows, edges in gathered]
                if self.causal_lm:
                    yield from self._format_causal_lm(self.causal_lm, parts, slab, table)
                elif block_size:
                    yield from self._format_tokens(*parts[0])
                else:
                    yield from self._format_rows(*parts[0])
        finally:
            prefetcher.close()
            connections.shutdown(wait=False, cancel_futures=True)

    def _schedule_windows(self, epoch: int, steps: range) -> list[FeedRequests]:
        """Return the requests of each feed that this rank reads."""
        schedule, requests = self.schedule, []
        totals, taken = schedule.count_rows_before(schedule.steps), schedule.count_rows_before(steps.start).tolist()
        for index, (dataset, pool) in enumerate(zip(self.datasets, self.pools, strict=True)):
            key = None if self.seed is None else derive_key(self.seed, epoch, pool.dataset_number)
            padding, share = schedule.count_padding(index), float(schedule.shares[index])
            order = DatasetOrder(_describe_shards(dataset), key, pool, totals[index], padding, share)
            for lane in schedule.get_lanes(self.slots):
                feed = index * schedule.lanes + lane
                requests.append(iter_requests(schedule, order, feed, taken[index][lane], steps, self.slots))
        return requests

    def _split_by_layout(self, table: IntArray) -> list[IntArray]:
        """Return a table of feeds for each group of datasets whose rows are gathered together."""
        if not self.causal_lm:
            return [table]
        layout_indices = self.causal_lm.layout_of_dataset[table // self.schedule.lanes]
        return [np.where(layout_indices == index, table, EMPTY) for index in range(len(self.causal_lm.layouts))]

    def _format_causal_lm(
        self,
        formatter: CausalLMFormatter,
        parts: list[tuple[Rows, list[list[int]]]],
        steps: range,
        table: IntArray,
    ) -> Iterator[dict[str, Any]]:
        batches_by_layout = [
            self._format_tokens(rows, runs) if isinstance(layout, ConcatLayout) else _split_rows(rows, runs)
            for layout, (rows, runs) in zip(formatter.layouts, parts, strict=True)
        ]
        for step, feeds, *batches in zip(steps, table, *batches_by_layout, strict=True):
            layout_of_row = formatter.layout_of_dataset[feeds[feeds != EMPTY] // self.schedule.lanes]
            yield formatter.format_batch(batches, layout_of_row, self.schedule.count_real_rows(step, self.slots))

    def _format_rows(self, rows: Rows, runs: list[list[int]]) -> Iterator[Any]:
        for edges in runs:
            run = rows[edges[0] : edges[-1]]
            if self.batch_format != "rows":
                yield from map(self.format_batch, _split_run(widen_rows(run, self.common_batch), edges))
            elif isinstance(run, pa.RecordBatch):
                yield from _split_run(decode_rows(run), edges)
            else:  # encoded rows, such as images, may be far larger once decoded, so they are decoded by batch
                run = materialize_rows(run) if isinstance(run, RowSelection) else run
                yield from map(decode_rows, _split_run(run, edges))

    def _format_tokens(self, rows: Rows, runs: list[list[int]]) -> Iterator[Any]:
        layouts = [dataset.listing.layout for dataset in self.datasets if dataset.block_size]
        dtype = np.result_type(*map(get_token_type, layouts))
        if not isinstance(rows, TokenBlocks):
            yield from (np.empty((0, layouts[0].block_size or 0), dtype) for edges in runs for _ in edges[1:])
            return
        for edges in runs:
            rows.check_mappings()
            yield from _split_run(rows[edges[0] : edges[-1]].copy(dtype), edges)

    def _count_steps(self, row_size: int, max_rows: int) -> int:
        return max(1, min(SLAB_BYTES // row_size, max_rows) // len(self.slots))

    @cached_property
    def _null_row_size(self) -> int:
        """The bytes that a row of nulls takes in the widest schema."""
        schemas = [dataset.recorded_schema for dataset in self.datasets if self.columns is None]
        schemas += [] if self.common_batch is None else [self.common_batch.schema]
        return max((int(pa.nulls(1, pa.struct(schema)).nbytes) for schema in schemas if schema), default=0)


def _describe_shards(dataset: Dataset) -> ShardSizes:
    shards, get_pieces = dataset.listing.shards, get_format(dataset).get_pieces
    return ShardSizes(dataset.counts(), lambda index: shards[index].row_size, lambda i: get_pieces(dataset, shards[i]))


def _gather_slab(prefetcher: Prefetcher, table: IntArray) -> tuple[Rows, list[int]]:
    """Return the rows of the feeds in `table`, which is [step, slot], and the edges of their batches."""
    feeds = table[table != EMPTY]
    counts = enumerate(np.bincount(feeds).tolist())
    parts = [part for feed, count in counts if count for part in prefetcher.take_rows(feed, count)]
    row_indices = np.empty(len(feeds), np.int64)
    row_indices[np.argsort(feeds, kind="stable")] = np.arange(len(feeds))
    edges = [0, *np.cumsum((table != EMPTY).sum(axis=1)).tolist()]
    return gather_rows(parts, row_indices) if parts else [], edges  # a rank may get none of a short batch


def _split_edges(edges: list[int], run_steps: int) -> list[list[int]]:
    return [edges[start : start + run_steps + 1] for start in range(0, len(edges) - 1, run_steps)]


def _split_rows(rows: Rows, runs: list[list[int]]) -> Iterator[Any]:
    """Yield each batch of Arrow rows in its stored schema."""
    for edges in runs:
        yield from _split_run(widen_rows(rows[edges[0] : edges[-1]], None), edges)


def _split_run(run: Any, edges: list[int]) -> Iterator[Any]:
    return (run[start - edges[0] : stop - edges[0]] for start, stop in pairwise(edges))
