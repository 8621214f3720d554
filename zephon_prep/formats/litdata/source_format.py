"""A chunk of a built dataset as a source format."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from zephon_prep.errors import DataError, PrepError, RejectRow, RowLocation, create_corruption_error
from zephon_prep.formats.base import RowCounts, SourceFormat, read_range
from zephon_prep.formats.checksums import find_mismatch
from zephon_prep.formats.compression import ZSTD_MAGIC
from zephon_prep.formats.decoding import ByteSource, report_corruption, require_row_count
from zephon_prep.formats.jsonl.text import TextLayout, open_text
from zephon_prep.formats.litdata.arrow_chunk import BATCH_ROWS
from zephon_prep.formats.litdata.chunk_format import ReadRequest
from zephon_prep.formats.litdata.chunks import open_chunk
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.token_blocks import TokenBlocks
from zephon_prep.formats.python_rows import BATCH_BYTES, RowBuffer, snapshot_row
from zephon_prep.schema import arrays
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.kinds import decode_schema
from zephon_prep.schema.observations import Schema
from zephon_prep.schema.python_arrays import create_array
from zephon_prep.schema.values import from_numpy

_MAX_CHUNK_BYTES = 1 << 32  # its offsets have 32 bits


class ChunkParameters(msgspec.Struct):
    """What the index says about one chunk."""

    row_count: int
    decoded_size: int
    hashes: dict[str, str]  # those to verify
    layout: Layout
    schema: str | None  # the dataset's, if the index records one


class LitdataFormat(SourceFormat):
    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _ChunkDecoder:
        return _ChunkDecoder(RowBuffer(schema, selection, reject_row), selection.columns)

    def read_content(self, chunk: ChunkParameters) -> bytes:
        """Return the verified chunk, without any whole-file compression."""
        self.file.prefetch([(0, self.file.size)])
        if chunk.layout.whole_file_zstd and read_range(self.file, 0, 4) == ZSTD_MAGIC:
            with open_text(self.file, TextLayout("zstd"), self.location) as stream:
                parts, size = [], 0
                while size < _MAX_CHUNK_BYTES and (part := stream.read(16 << 20)):
                    parts.append(part)
                    size += len(part)
            content = b"".join(parts)
        else:
            self.file.seek(0)
            content = self.file.read() or b""
        if mismatch := find_mismatch([content], chunk.hashes, chunk.hashes):
            raise create_corruption_error(self.location, mismatch, "Repair it with `zephon-prep verify --repair`.")
        return content

    def read_batches(
        self, chunk: ChunkParameters, columns: Sequence[str] | None
    ) -> Iterator[pa.RecordBatch | list[Any]]:
        """Yield batches, or decoded items where the dataset records no schema and the chunk has none."""
        source, row_count = ByteSource.from_buffer(self.read_content(chunk)), chunk.row_count
        step = BATCH_ROWS * max(1, BATCH_BYTES * row_count // max(1, chunk.decoded_size) // BATCH_ROWS)
        with report_corruption(self.location):
            schema = _select_fields(decode_schema(chunk.schema), columns) if chunk.schema else None
            request = ReadRequest(chunk.layout, row_count, self.location, columns, bool(chunk.hashes))
            try:
                decoder = open_chunk(source, request)
            except PrepError as error:
                if "allow_pickle" not in str(error):
                    raise
                raise DataError(
                    f"{self.location} holds pickled values, which can run code, so `build` never reads them. "
                    "Exclude them with --columns."
                ) from None
            for first in range(0, row_count, step):
                rows: Any
                for rows in decoder.read(source, first, min(first + step, row_count)):
                    if isinstance(rows, pa.RecordBatch):
                        yield rows if schema is None else arrays.conform_batch(rows, schema)
                    elif isinstance(rows, TokenBlocks):
                        blocks = pa.FixedSizeListArray.from_arrays(
                            from_numpy(rows.copy().ravel()), chunk.layout.block_size
                        )
                        yield pa.RecordBatch.from_arrays([blocks], schema=schema)
                    elif schema is None:
                        yield [decode() for decode in rows]
                    else:
                        items = create_array([decode() for decode in rows], pa.struct(schema))
                        yield arrays.conform_batch(pa.RecordBatch.from_struct_array(items), schema)


class _ChunkDecoder:
    def __init__(self, rows: RowBuffer, columns: Sequence[str] | None) -> None:
        self._rows, self._columns = rows, columns
        self.progress = 0.0

    def decode(self, shard: LitdataFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        chunk = msgspec.convert(shard.parameters, ChunkParameters)
        counts.counted_in, counts.rows = "row", chunk.row_count
        origin = RowLocation(shard.location, 1, "row")
        for rows in shard.read_batches(chunk, self._columns):
            if isinstance(rows, pa.RecordBatch):
                yield from self._rows.add_batch(rows, origin)
            else:
                yield from self._add_items(rows, origin)
            origin = origin._replace(number=origin.number + len(rows))
            self.progress = (origin.number - 1) / chunk.row_count
        with report_corruption(shard.location):
            require_row_count(origin.number - 1, chunk.row_count)

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._rows.flush()

    def _add_items(self, items: list[Any], first: RowLocation) -> Iterator[pa.RecordBatch]:
        for number, item in enumerate(items, first.number):
            origin = RowLocation(first.shard, number, "row")
            row, size = snapshot_row(item if isinstance(item, Mapping) else _name_members(item), origin)
            if self._rows.add_row(row, origin, size):
                yield from self._rows.flush()


def _select_fields(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    return pa.schema([field for field in schema if columns is None or field.name in columns], schema.metadata)


def _name_members(item: Any) -> dict[str, Any]:
    """Return the row of an item that is not a dict."""
    if isinstance(item, list | tuple):
        return {f"item_{index}": member for index, member in enumerate(item)}
    return {"item": item}
