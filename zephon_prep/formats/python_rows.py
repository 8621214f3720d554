"""Convert Python dicts to Arrow batches exactly.

Fields that hold JSON values go through the JSONL decoder, so that they get its types. Any other field, such as one
of bytes, becomes a typed column beside them.
"""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.errors import DataError, RejectRow, RowLocation, quote_name
from zephon_prep.formats.jsonl.decoder import JsonlDecoder
from zephon_prep.formats.jsonl.lines import Block
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.casts import Selection
from zephon_prep.schema.observations import MAX_DEPTH, Schema
from zephon_prep.schema.python_arrays import infer_array
from zephon_prep.schema.typed_batches import TypedBatches
from zephon_prep.schema.values import from_numpy

BATCH_BYTES = 4 << 20
MAX_VALUE_BYTES = 1 << 30  # Arrow's offsets have 32 bits
_FIELD_BYTES = 64  # about what Python needs for a small value
_JSON_TYPES = {str, int, float, bool, type(None), msgspec.Raw}

type Row = dict[str, Any]  # floats are finite, and a JSON array or object is one line of text in a `msgspec.Raw`


def snapshot_row(values: Mapping[Any, Any], origin: RowLocation) -> tuple[Row, int]:
    """Return a copy of `values`, which their producer may modify later, and its approximate size in bytes."""
    row, size = {}, 0
    for name, value in values.items():
        if not isinstance(name, str):
            raise DataError(origin, f" has a key of type {type(name).__name__}, but field names must be strings.")
        value_type = type(value)
        if value_type is str or value_type is bytes:
            size += len(value)
        elif value is None or value_type is int or value_type is bool or (value_type is float and math.isfinite(value)):
            pass
        elif _is_json(value, 0):
            value = msgspec.Raw(json.dumps(value).encode())
            size += len(value)
        else:
            value = _copy_value(value)
            size += _estimate_size(value)
        row[str(name)] = value
    return row, size


def _is_json(value: Any, depth: int) -> bool:
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            return False
        value = value.values()
    elif not isinstance(value, list | tuple):
        return value is None or isinstance(value, str | int | float)
    if _JSON_TYPES.issuperset(map(type, value)):
        return True
    return depth <= MAX_DEPTH and all(_is_json(item, depth + 1) for item in value)


def _copy_value(value: Any) -> Any:
    return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else copy.deepcopy(value)


def _estimate_size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_estimate_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 8)


class RowBuffer:
    """Collects rows and batches, also of several shards, and yields them in order as batches of `schema`."""

    def __init__(self, schema: Schema, selection: Selection, reject_row: RejectRow) -> None:
        self._schema, self._selection, self._reject_row = schema, selection, reject_row
        self._batches = TypedBatches(schema, selection, reject_row)
        self._rows: list[Row] = []
        self._origins: list[RowLocation] = []
        self._size = 0
        self._reasons: dict[RowLocation, str] = {}  # of the rejected rows in the buffer
        self._json_decoders: dict[bool, JsonlDecoder] = {}  # by whether the required field is among theirs

    def add_row(self, row: Row, origin: RowLocation, size: int) -> bool:
        """Buffer `row`, whose values have about `size` bytes. Return whether it is time to call `flush`."""
        if columns := self._selection.columns:
            row = {name: row[name] for name in columns if name in row}
        self._rows.append(row)
        self._origins.append(origin)
        self._size += size + _FIELD_BYTES * (1 + len(row))
        return self._size >= BATCH_BYTES

    def add_batch(self, batch: pa.RecordBatch, origin: RowLocation) -> Iterator[pa.RecordBatch]:
        """Buffer `batch`, whose first row is at `origin`, and yield any batches that are ready."""
        if self._rows:
            yield from self.flush()
        step = max(1, len(batch) * BATCH_BYTES // max(1, batch.nbytes))
        for start in range(0, len(batch), step):
            yield from self._batches.add(batch.slice(start, step), origin._replace(number=origin.number + start))

    def flush(self) -> Iterator[pa.RecordBatch]:
        yield from self._batches.flush()
        rows, origins, self._rows, self._origins, self._size = self._rows, self._origins, [], [], 0
        if not rows:
            return
        batches = self._convert_rows(rows, origins)
        reasons, self._reasons = self._reasons, {}
        for origin in filter(reasons.__contains__, origins if reasons else ()):
            self._reject_row(origin, reasons[origin])
        yield from batches

    def _convert_rows(self, rows: list[Row], origins: list[RowLocation]) -> list[pa.RecordBatch]:
        typed_columns = {}
        for name in dict.fromkeys(chain.from_iterable(rows)):
            if not self._schema.get_kind((name,)):  # so that the fields keep their order, whichever way they go
                first = next(index for index, row in enumerate(rows) if name in row)
                self._schema.add((name,), kinds.NULL, origins[first])
            values = [row.get(name) for row in rows]
            if not _JSON_TYPES.issuperset(map(type, values)):
                typed_columns[name] = _create_column(name, values, origins)
                for row in rows:
                    row.pop(name, None)
        typed = self._convert_columns(typed_columns, origins) if typed_columns else None
        if self._reasons:
            rows = [row for row, origin in zip(rows, origins, strict=True) if origin not in self._reasons]
            origins = [origin for origin in origins if origin not in self._reasons]
        if not rows:
            return []
        decoder = self._get_json_decoder(self._selection.required_field not in typed_columns)
        batches = list(decoder.decode([_RowBlock(_encode_lines(rows), origins)]))
        schema = self._schema.to_arrow()
        batches = [piece for batch in batches for piece in arrays.conform_in_slices(batch, schema)]
        if typed is None:
            return batches
        if self._reasons:
            kept = [index for index, origin in enumerate(origins) if origin not in self._reasons]
            typed = typed.take(from_numpy(np.array(kept, np.int64)))
        return list(_replace_columns(batches, typed))

    def _convert_columns(self, columns: dict[str, pa.Array], origins: list[RowLocation]) -> pa.RecordBatch | None:
        def reject_row(origin: RowLocation, reason: str) -> None:
            self._reasons[origins[origin.number - origins[0].number]] = reason

        converter = TypedBatches(self._schema, self._selection, reject_row)
        batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
        pieces = [piece.select(list(columns)) for piece in chain(converter.add(batch, origins[0]), converter.flush())]
        return pa.concat_batches(pieces) if len(pieces) > 1 else next(iter(pieces), None)

    def _get_json_decoder(self, has_required_field: bool) -> JsonlDecoder:
        def reject_row(origin: RowLocation, reason: str) -> None:
            self._reasons[origin] = reason

        if has_required_field not in self._json_decoders:
            selection = copy.copy(self._selection)
            if not has_required_field:
                selection.required_field = None
            self._json_decoders[has_required_field] = JsonlDecoder(self._schema, selection, reject_row)
        return self._json_decoders[has_required_field]


class _RowBlock(Block):
    """Lines that each have their own origin."""

    def __init__(self, data: bytes | memoryview, origins: Sequence[RowLocation]) -> None:
        super().__init__(data, origins[0])
        self._origins = origins

    def locate_line(self, line: int) -> RowLocation:
        return self._origins[min(line, len(self._origins) - 1)]

    def split(self, part_count: int) -> list[Block]:
        pieces: list[Block] = []
        first = 0
        for piece in super().split(part_count):
            pieces.append(_RowBlock(piece.data, self._origins[first : first + piece.line_count]))
            first += piece.line_count
        return pieces


def _create_column(name: str, values: list[Any], origins: list[RowLocation]) -> pa.Array:
    try:
        return infer_array([json.loads(bytes(value)) if type(value) is msgspec.Raw else value for value in values])
    except ValueError as error:
        raise DataError(
            f"field {quote_name(name)}, in the rows from ",
            origins[0],
            f" on, has no exact Arrow type: {error}. Give its values one type, or exclude it with --columns.",
        ) from None


def _encode_lines(rows: list[Row]) -> bytes:
    try:
        return msgspec.json.Encoder().encode_lines(rows)
    except UnicodeEncodeError:  # a lone surrogate, which the decoder reports as a bad row once it is escaped
        return "".join(json.dumps(row, default=lambda raw: json.loads(bytes(raw))) + "\n" for row in rows).encode()


def _replace_columns(batches: list[pa.RecordBatch], replacements: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield `batches` with the columns of `replacements`, which has as many rows as all of them."""
    start = 0
    for batch in batches:
        for name, column in zip(replacements.schema.names, replacements.columns, strict=True):
            index = batch.schema.get_field_index(name)
            batch = batch.set_column(index, batch.schema.field(index), column.slice(start, len(batch)))
        start += len(batch)
        yield batch
