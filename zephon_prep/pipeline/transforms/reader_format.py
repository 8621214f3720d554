"""--reader: the user's function as a source format."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from msgspec import Raw

from zephon_prep.errors import PrepError, RejectRow, RowLocation
from zephon_prep.formats.base import FormatInfo, RowCounts, SourceFormat
from zephon_prep.formats.python_rows import BATCH_BYTES, Row, RowBuffer, snapshot_row
from zephon_prep.pipeline.transforms.transform import Function, Transform, is_dataframe
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import Schema
from zephon_prep.schema.values import to_python_rows
from zephon_prep.storage import ShardFile, urls
from zephon_prep.storage.local import LocalFile, translate_write_errors

READER_INFO = FormatInfo("reader", "--reader", (), False, "")
MAX_ITEMS_PER_CALL = 1024  # entering the guard costs more than a row does

type _Item = tuple[Row | pa.RecordBatch, RowLocation, int]  # with its size in bytes


class ReaderFormat(SourceFormat):
    """Its parameters are the reader, as a `Transform`."""

    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _ReaderDecoder:
        return _ReaderDecoder(RowBuffer(schema, selection, reject_row), selection.columns)

    def read_rows(self, start: int, end: int | None) -> Iterator[Any]:
        for item, _, _ in self.read_items(self.parameters.load(), None):
            if isinstance(item, pa.RecordBatch):
                yield from to_python_rows(item)
            else:
                yield {name: json.loads(bytes(value)) if type(value) is Raw else value for name, value in item.items()}

    def read_items(self, function: Function, columns: Sequence[str] | None) -> Iterator[_Item]:
        """Yield the rows and batches that `function`, the loaded reader, makes of this file."""
        with _provide_local_path(self.file, self.location) as path:
            results, number = _call_reader(function, path), 1
            while items := self._run_reader(results, path, number, columns):
                last, origin, _ = items[-1]
                number = origin.number + (len(last) if isinstance(last, pa.RecordBatch) else 1)
                yield from items

    def _run_reader(self, results: Iterator[Any], path: str, number: int, columns: Sequence[str] | None) -> list[_Item]:
        """Return about a batch of `results`, whose next row has `number`. An empty list means that none are left."""
        reader: Transform = self.parameters
        items: list[_Item] = []
        total_size = 0
        with reader.run_guarded(f"failed on {self.location}", path):
            for result in results:
                if isinstance(result, Mapping):
                    selected = {name: result[name] for name in columns if name in result} if columns else result
                    row, size = snapshot_row(selected, origin := RowLocation(self.location, number, "row"))
                    items.append((row, origin, size))
                    number, total_size = number + 1, total_size + size
                elif (batches := reader.convert_result(result, self.location)) is not None:
                    for batch in batches:
                        items.append((batch, RowLocation(self.location, number, "row"), batch.nbytes))
                        number, total_size = number + len(batch), total_size + batch.nbytes
                else:
                    raise PrepError(
                        f"the reader {reader.label} gave {type(result).__name__} for {self.location}. "
                        "It must yield dicts, RecordBatches, Tables or DataFrames."
                    )
                if len(items) >= MAX_ITEMS_PER_CALL or total_size >= BATCH_BYTES:
                    break
        return items


class _ReaderDecoder:
    def __init__(self, rows: RowBuffer, columns: Sequence[str] | None) -> None:
        self._rows, self._columns = rows, columns
        self._function: Function | None = None
        self.progress = 0.0

    def decode(self, shard: ReaderFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        self._function = self._function or shard.parameters.load()
        counts.counted_in = "row"
        for item, origin, size in shard.read_items(self._function, self._columns):
            if isinstance(item, pa.RecordBatch):
                counts.rows += len(item)
                yield from self._rows.add_batch(item, origin)
            else:
                counts.rows += 1
                if self._rows.add_row(item, origin, size):
                    yield from self._rows.flush()

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._rows.flush()


def _call_reader(function: Function, path: str) -> Iterator[Any]:
    """Yield the results of `function`, which may also return a single one."""
    result = function(path)
    is_single = isinstance(result, Mapping | pa.RecordBatch | pa.Table | str | bytes | None) or is_dataframe(result)
    yield from [result] if is_single else result


@contextmanager
def _provide_local_path(file: ShardFile, location: str) -> Iterator[str]:
    """Yield the path of `file`, or of a temporary copy that has the same name."""
    if isinstance(file, LocalFile):
        yield file.entry.url
        return
    with tempfile.TemporaryDirectory(prefix="zephon-prep-reader-") as directory:
        name = os.path.basename(urls.get_path(location))
        path = os.path.join(directory, "file" if name in ("", ".", "..") else name)
        file.prefetch([(0, file.size)])
        with translate_write_errors(path), open(path, "wb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)
        yield path
