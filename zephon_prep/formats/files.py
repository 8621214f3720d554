"""A whole file as one row. Its parameters are `path`, and optionally `metadata`: a JSON object's text."""

from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow as pa

from zephon_prep.errors import DataError, RejectRow, RowLocation
from zephon_prep.formats.base import RowCounts, SourceFormat
from zephon_prep.formats.jsonl.rows import parse_line
from zephon_prep.formats.python_rows import MAX_VALUE_BYTES, Row, RowBuffer, snapshot_row
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import Schema

_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class FilesFormat(SourceFormat):
    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _FileDecoder:
        reads_content = selection.columns is None or "bytes" in selection.columns
        return _FileDecoder(RowBuffer(schema, selection, reject_row), reads_content)

    def read_rows(self, start: int, end: int | None) -> Iterator[Any]:
        """Yield the content alone, so that a held-out file is recognized under another path."""
        yield {"bytes": self.read_content()}

    def read_content(self) -> bytes:
        if (size := self.file.size) > MAX_VALUE_BYTES:
            raise DataError(f"{self.location} has {size:,} bytes, but a row's limit is {MAX_VALUE_BYTES:,}. Split it.")
        self.file.seek(0)
        return self.file.read() or b""


class _FileDecoder:
    def __init__(self, rows: RowBuffer, reads_content: bool) -> None:
        self._rows, self._reads_content = rows, reads_content
        self.progress = 1.0

    def decode(self, shard: FilesFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        origin, content = RowLocation(shard.location, 1, "row"), shard.read_content() if self._reads_content else b""
        row: Row = {"path": shard.parameters["path"], "bytes": content}
        if metadata := shard.parameters.get("metadata", ""):
            try:
                row |= _split_object(metadata)
            except msgspec.DecodeError:  # NaN
                row |= snapshot_row(parse_line(metadata.encode()), origin)[0]
        counts.counted_in, counts.rows = "row", 1
        if self._rows.add_row(row, origin, len(content) + len(metadata)):
            yield from self._rows.flush()

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._rows.flush()
