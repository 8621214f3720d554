"""litData's Arrow layout: an unused table of offsets, an Arrow IPC file, its length, and a magic string."""

import io
import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from zephon_prep.formats.litdata import block_checksums

MAGIC = b"LDARW01\0"
# litdata finds a row by dividing by this, and returns wrong rows if any batch but the last has another length.
BATCH_ROWS = 256

SAMPLE_COUNT = 4
SAMPLE_BYTES = 300_000
MAX_COMPRESSED_RATIO = 0.98
MIN_PART_BYTES = 64 << 10

Parts = list[bytes | memoryview]


def encode_arrow_chunk(table: pa.Table, zstd_level: int | None) -> Parts:
    """Return the chunk's bytes, in parts. Incompressible data is stored uncompressed."""
    if zstd_level is not None and not _is_compressible(table, zstd_level):
        zstd_level = None
    body = _encode_ipc_file(table, zstd_level)
    block_checksums.write_checksums(body)
    return [encode_header(table.num_rows), *body, struct.pack("<I", sum(map(len, body))) + MAGIC]


def encode_header(row_count: int) -> bytes:
    """Return the row count and the unused table of offsets."""
    return struct.pack("<I", row_count) + struct.pack("<I", 4 * (row_count + 2)) * (row_count + 1)


class _PartList(io.RawIOBase):
    """Keeps what is written by reference. One growing buffer would be copied to fresh pages each time it doubled."""

    def __init__(self) -> None:
        self.parts: Parts = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(memoryview(data))
        return len(data)


def _encode_ipc_file(table: pa.Table, zstd_level: int | None) -> Parts:
    codec = None if zstd_level is None else pa.Codec("zstd", zstd_level)
    options, body = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False), _PartList()
    metadata = block_checksums.create_placeholder(-(-table.num_rows // BATCH_ROWS))
    with (
        pa.BufferedOutputStream(pa.PythonFile(body, "w"), MIN_PART_BYTES) as sink,
        pa.ipc.new_file(sink, table.schema, options=options, metadata=metadata) as writer,
    ):
        for batch in _iter_aligned_batches(table):
            writer.write_table(pa.Table.from_batches([batch]), max_chunksize=BATCH_ROWS)
    return body.parts


def _iter_aligned_batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    """Yield multiples of BATCH_ROWS rows, then the remainder. Only blocks that span input batches are copied."""
    pending: list[pa.RecordBatch] = []
    missing_rows = BATCH_ROWS
    for batch in table.to_batches():
        if pending:
            pending.append(batch.slice(0, missing_rows))
            batch, missing_rows = batch.slice(len(pending[-1])), missing_rows - len(pending[-1])
            if missing_rows:
                continue
            yield pa.concat_batches(pending)
        aligned_rows = len(batch) - len(batch) % BATCH_ROWS
        if aligned_rows:
            yield batch.slice(0, aligned_rows)
        pending = [batch.slice(aligned_rows)] if aligned_rows < len(batch) else []
        missing_rows = BATCH_ROWS - (len(batch) - aligned_rows)
    if pending:
        yield pa.concat_batches(pending)


def _is_compressible(table: pa.Table, zstd_level: int) -> bool:
    size = table.get_total_buffer_size()
    sample_rows = max(1, table.num_rows * SAMPLE_BYTES // max(1, size))
    if sample_rows * SAMPLE_COUNT * 2 > table.num_rows:
        return True  # sampling would cost about as much as compressing
    starts = (table.num_rows * index // SAMPLE_COUNT for index in range(SAMPLE_COUNT))
    return any(
        sum(map(len, _encode_ipc_file(sample, zstd_level))) < MAX_COMPRESSED_RATIO * sample.nbytes
        for sample in (table.slice(start, sample_rows) for start in starts)
    )
