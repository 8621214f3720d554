"""The first half of --shuffle: give each row a random key, and write spills."""

import numpy as np
import pyarrow as pa

from zephon_prep.catalog.records import Receipt, Spill, compute_digest
from zephon_prep.pipeline.operators.base import Batch, TaskContext
from zephon_prep.pipeline.plan import get_unit_bytes
from zephon_prep.pipeline.stages.exchange import ROW_OVERHEAD_BYTES
from zephon_prep.pipeline.stages.spill_format import ALL_KEYS, KeyedRows
from zephon_prep.pipeline.stages.spills import (
    MAX_PADDING_BYTES,
    store_spill,
)
from zephon_prep.schema.arrays import conform_batch, count_padding_bytes
from zephon_prep.splitmix import mix

MAX_SPILL_BYTES = 256 << 20


class SpillWriter:
    """A sink that gives each row its key, and writes spills of about a unit's size."""

    def __init__(self, context: TaskContext, salt: object, key: str, reader_count: int) -> None:
        self._directory, self._key, self._reader_count = context.directory, key, reader_count
        self._chunk_format = context.recipe.create_chunk_format()
        self._max_bytes = min(get_unit_bytes(context.recipe), MAX_SPILL_BYTES)
        self._salt = np.uint64(int(compute_digest(context.recipe.shuffle, salt)[:16], 16))
        self._batches: list[pa.RecordBatch] = []
        self._spills: list[Spill] = []
        self._buffered_bytes = self._spilled_rows = 0

    def add(self, batch: Batch) -> None:
        rows = batch.rows
        self._chunk_format.check_schema(rows.schema, batch.origin.shard)  # now, and not after the whole first pass
        if self._batches and not rows.schema.equals(previous_schema := self._batches[-1].schema):
            if sum(map(len, self._batches)) * count_padding_bytes(previous_schema, rows.schema) > MAX_PADDING_BYTES:
                self._flush()
            self._batches = [conform_batch(earlier, rows.schema) for earlier in self._batches]
            self._buffered_bytes = sum(earlier.nbytes + ROW_OVERHEAD_BYTES * len(earlier) for earlier in self._batches)
        if len(rows):
            self._batches.append(rows)
            self._buffered_bytes += rows.nbytes + ROW_OVERHEAD_BYTES * len(rows)
        if self._buffered_bytes >= self._max_bytes:
            self._flush()

    def finish(self, receipt: Receipt) -> None:
        self._flush()
        receipt.spills = self._spills

    def close(self) -> None:
        self._batches.clear()

    def _flush(self) -> None:
        if not self._batches:
            return
        rows = pa.concat_batches(self._batches)
        self._batches, self._buffered_bytes = [], 0
        positions = np.arange(self._spilled_rows, self._spilled_rows + len(rows), dtype=np.uint64)
        records, name_parts = KeyedRows(rows, mix(mix(positions) ^ self._salt)), (self._key, len(self._spills))
        self._spills.append(store_spill(self._directory, name_parts, records, ALL_KEYS, self._reader_count))
        self._spilled_rows += len(rows)
