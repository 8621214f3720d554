"""Apply the output operators, collect their rows into chunks, and store each chunk while the next is being filled."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from compression import zstd
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import pyarrow as pa

from zephon_prep.catalog.integrity import ChecksumTask
from zephon_prep.catalog.records import Receipt, compute_digest
from zephon_prep.errors import NotFoundError
from zephon_prep.formats.checksums import compute_hashes
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.pipeline.operators.base import Batch, Operator, OperatorChain, TaskContext
from zephon_prep.pipeline.operators.registry import OUTPUT_OPERATORS
from zephon_prep.schema.arrays import conform_batch, count_padding_bytes, count_width_change

MAX_CHUNK_ROWS = 50_000_000  # rows without values have no size, but each takes 4 bytes of the header


class Sink(Protocol):
    """The destination of a task's rows."""

    def add(self, batch: Batch) -> None:
        """Add rows whose schema includes those of all earlier batches."""

    def finish(self, receipt: Receipt) -> None:
        """Store the remaining rows, and record the stored files in `receipt`."""

    def close(self) -> None: ...


class ChunkWriter:
    """`salt` is hashed into the chunks' names, so that equal rows from two tasks stay two files."""

    def __init__(
        self, context: TaskContext, salt: object, operators: Sequence[type[Operator]] = OUTPUT_OPERATORS
    ) -> None:
        self._directory, self._recipe, self._salt = context.directory, context.recipe, salt
        self._removals = context.removals
        self._operators, self._format = OperatorChain(operators, context), context.recipe.create_chunk_format()
        self._batches: list[pa.RecordBatch] = []
        self._byte_count = self._row_count = 0
        self._uploader = ThreadPoolExecutor(1)
        self._uploads: list[Future[Chunk]] = []

    def add(self, batch: Batch) -> None:
        self._encode_batches(self._operators.apply([batch]))

    def finish(self, receipt: Receipt) -> None:
        self._encode_batches(self._operators.flush())
        self._flush()
        self._operators.update_receipt(receipt)
        self._removals.update_receipt(receipt, self._directory, self._recipe.token_fields or None)
        receipt.chunks = [upload.result() for upload in self._uploads]

    def close(self) -> None:
        self._uploader.shutdown()

    def _encode_batches(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self._add_rows(self._format.encode_rows(batch.rows, batch.origin.shard))

    def _add_rows(self, rows: pa.RecordBatch) -> None:
        padding, chunk_size = 0, self._recipe.chunk_size
        if self._batches and not rows.schema.equals(previous_schema := self._batches[-1].schema):
            # Format 1's chunk boundaries depend on the negative values too.
            count_row_padding = count_padding_bytes if self._recipe.exact_values else count_width_change
            padding = self._row_count * count_row_padding(previous_schema, rows.schema)
        if self._byte_count + padding > chunk_size or self._row_count > MAX_CHUNK_ROWS:
            self._flush()
        else:
            self._byte_count += padding
        size = rows.nbytes
        while len(rows) and self._byte_count + size > chunk_size:
            row_count = _count_rows_within(rows, chunk_size - self._byte_count) or int(not self._row_count)
            if row_count == len(rows):
                break
            self._append(prefix := rows.slice(0, row_count), prefix.nbytes)
            self._flush()
            rows = rows.slice(row_count)
            size = rows.nbytes
        self._append(rows, size)

    def _append(self, rows: pa.RecordBatch, size: int) -> None:
        if len(rows):
            self._batches.append(rows)
            self._row_count += len(rows)
            self._byte_count += size

    def _flush(self) -> None:
        if not self._row_count:
            return
        schema = self._batches[-1].schema
        table = pa.Table.from_batches([conform_batch(batch, schema) for batch in self._batches], schema)
        parts = self._format.encode_chunk(table, self._recipe.zstd_level)
        if self._uploads:
            self._uploads[-1].result()  # at most one chunk waits in memory
        arguments = (parts, len(self._uploads), self._row_count, self._byte_count)
        self._uploads.append(self._uploader.submit(self._store_chunk, *arguments))
        self._batches, self._byte_count, self._row_count = [], 0, 0

    def _store_chunk(self, parts: list[bytes | memoryview], index: int, row_count: int, decoded_bytes: int) -> Chunk:
        hashes, size, level = compute_hashes(parts), sum(map(len, parts)), self._recipe.zstd_level
        name = f"chunk-{compute_digest(hashes['sha256'], self._salt, index)}.bin"
        chunk = Chunk(name, row_count, size, decoded_bytes if self._format.compresses_blocks else size, hashes)
        if self._format.tokens_per_row:
            chunk.dim = row_count * self._format.tokens_per_row
        if level and not self._format.compresses_blocks:
            parts = [zstd.compress(b"".join(parts), level)]
            # The level is part of the name, since the checksum does not cover it and a chunk never changes.
            chunk.filename, chunk.chunk_zip_bytes = f"chunk-{compute_digest(name, level)}.zstd.bin", len(parts[0])
        if not self._is_stored(chunk):  # replacing an intact file would disturb its readers
            self._directory.storage.put(self._directory.get_path(chunk.filename), *parts)
        return chunk

    def _is_stored(self, chunk: Chunk) -> bool:
        try:
            entry = self._directory.storage.stat(self._directory.get_path(chunk.filename))
        except NotFoundError:
            return False
        return entry is not None and not ChecksumTask(self._directory, [(chunk, [entry])])(lambda rows, size: None)


def _count_rows_within(rows: pa.RecordBatch, max_bytes: int) -> int:
    return bisect_right(range(1, len(rows) + 1), max_bytes, key=lambda count: rows.slice(0, count).nbytes)
