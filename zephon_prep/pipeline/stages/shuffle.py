"""--shuffle: sort all rows by a random key, through the exchange.

A key follows from the seed and the row's position in its unit, so the order depends on neither the number of
buckets nor the number of passes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.catalog.records import Receipt, Spill, compute_digest
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.scheduler import SourceTask
from zephon_prep.errors import PrepError, RowLocation
from zephon_prep.formats.litdata.arrow_chunk import BATCH_ROWS
from zephon_prep.pipeline.chunk_writer import ChunkWriter, Sink
from zephon_prep.pipeline.operators.base import Batch, TaskContext
from zephon_prep.pipeline.plan import get_unit_bytes
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.resources import WorkerResources
from zephon_prep.pipeline.stages.base import PendingOutput, Stage, create_task
from zephon_prep.pipeline.stages.convert import ConvertStage
from zephon_prep.pipeline.stages.dedup.write import DeduplicateStage
from zephon_prep.pipeline.stages.exchange import create_bucket_readers, estimate_bytes
from zephon_prep.pipeline.stages.runner import create_scratch_check, run_stage
from zephon_prep.pipeline.stages.spill_format import KeyedRows, get_key_range
from zephon_prep.pipeline.stages.spill_writer import SpillWriter
from zephon_prep.pipeline.stages.spills import (
    MAX_PADDING_BYTES,
    SpillReader,
    concatenate_rows,
    count_padding,
)
from zephon_prep.pipeline.state import SplitBuild
from zephon_prep.pipeline.task import TaskOutput, TaskResult
from zephon_prep.schema.values import from_numpy

BATCH_BYTES = 4 << 20
BUCKET_FILL = 0.95  # bucket sizes vary, and one just over a chunk would leave a tiny second chunk
MAX_SMALL_BUCKETS = 256
LARGE_BUCKET_BYTES = 128_000_000


class ScatterStage(ConvertStage):
    """The conversion, writing spills in place of chunks."""

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.shuffle is not None and not recipe.dedup

    def get_sink_factory(self, split: SplitBuild) -> Callable[[TaskContext, object, str], Sink]:
        return partial(SpillWriter, reader_count=len(split.units))  # a unit makes about one bucket


class GatherStage(Stage[int]):
    """Sorts the rows of each bucket, and writes chunks."""

    name, description = "shuffle", "shuffling"

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return recipe.shuffle is not None

    def plan(self, split: SplitBuild) -> dict[str, int]:
        spills, bucket_bytes = _list_spills(split), get_unit_bytes(split.recipe)
        total_bytes = sum(map(estimate_bytes, spills))
        if total_bytes > MAX_SMALL_BUCKETS * bucket_bytes:
            bucket_bytes *= max(1, LARGE_BUCKET_BYTES // bucket_bytes)
        inputs = compute_digest(split.recipe.compute_digest(), [spill.filename for spill in spills])
        return {
            compute_digest(inputs, bucket): bucket
            for bucket in range(math.ceil(total_bytes / (BUCKET_FILL * bucket_bytes)))
        }

    def restore_inputs(self, pending: Sequence[PendingOutput[int]]) -> bool:
        splits = dict.fromkeys(item.split for item in pending)
        stale = [split for split in splits if not all(map(create_scratch_check(split), _list_scatter_receipts(split)))]
        if stale:
            stage: Stage[Any] = (DeduplicateStage if stale[0].recipe.dedup else ScatterStage)(self.context)
            run_stage(stage, stale, needs_scratch=True)
        return bool(stale)

    def create_tasks(self, pending: Sequence[PendingOutput[int]]) -> list[SourceTask[object]]:
        tasks = []
        for split in dict.fromkeys(item.split for item in pending):
            spills, bucket_count = _list_spills(split), len(split.stage_keys[self.name])
            schema = split.aggregator.compute_schema(split.get_receipts(ScatterStage.name)).to_arrow()
            readers = create_bucket_readers(split, spills, bucket_count, schema)
            size = sum(spill.decoded_bytes for spill in spills) // bucket_count
            for _, output, bucket in (item for item in pending if item.split is split):
                work = _GatherTask(output, self.context.resources, readers.get(bucket), bucket, bucket_count, schema)
                tasks.append(create_task(work, f"bucket {bucket + 1:,} of the shuffle", size, split.recipe))
        return tasks

    def validate(self, splits: Sequence[SplitBuild]) -> None:
        for split in splits:
            expected = sum(spill.rows for spill in _list_spills(split))
            receipts = split.get_receipts(self.name)
            actual = sum(receipt.tokens.documents if receipt.tokens else receipt.rows for receipt in receipts)
            actual += sum(sum(receipt.removed.values()) for receipt in receipts)
            if actual != expected:
                raise PrepError(f"{expected:,} rows went into the shuffle, but {actual:,} came out.")


def _list_scatter_receipts(split: SplitBuild) -> list[Receipt]:
    return [receipt for receipt in split.get_receipts() if receipt.spills]


def _list_spills(split: SplitBuild) -> list[Spill]:
    return [spill for receipt in _list_scatter_receipts(split) for spill in receipt.spills]


@dataclass(frozen=True)
class _GatherTask:
    output: TaskOutput
    resources: WorkerResources
    reader: SpillReader | None  # None if no row has a key in the bucket's partition
    bucket: int
    bucket_count: int
    schema: pa.Schema

    def __call__(self, report_progress: ProgressCallback) -> TaskResult:
        output, origin = self.output, RowLocation("the shuffled rows", 0)
        writer = ChunkWriter(TaskContext(output.recipe, self.resources, output.directory), ("bucket", self.bucket))
        return output.write_batches(writer, (Batch(rows, origin) for rows in self._read_sorted_rows()))

    def _read_sorted_rows(self) -> Iterator[pa.RecordBatch]:
        key_range = get_key_range(range(self.bucket, self.bucket + 1), self.bucket_count)
        if not (pieces := self.reader.read_range(key_range) if self.reader else []):
            return
        range_count = 1 + count_padding(pieces, self.schema) // MAX_PADDING_BYTES
        if range_count == 1:
            yield from self._sort_rows(pieces)
            return
        # Rows that lack wide fields are padded for one range of keys at a time.
        all_keys = np.sort(np.concatenate([piece.keys for piece in pieces]))
        for keys in filter(len, np.array_split(all_keys, range_count)):
            spans = (
                slice(piece.keys.searchsorted(keys[0]), piece.keys.searchsorted(keys[-1], "right")) for piece in pieces
            )
            pairs = zip(pieces, spans, strict=True)
            yield from self._sort_rows(
                [KeyedRows(rows[span], own[span]) for (rows, own), span in pairs if len(own[span])]
            )

    def _sort_rows(self, pieces: list[KeyedRows]) -> Iterator[pa.RecordBatch]:
        rows, keys = concatenate_rows(pieces, self.schema)
        order = np.argsort(keys, kind="stable")
        step = max(1, BATCH_BYTES * len(rows) // max(1, rows.nbytes))
        step -= step % BATCH_ROWS if step > BATCH_ROWS else 0  # spares the writer a copy
        for start in range(0, len(rows), step):
            yield rows.take(from_numpy(order[start : start + step])) if self.schema else rows.slice(start, step)
