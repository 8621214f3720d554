"""Take the values of JSON fields out of rows, so that Arrow's parser reads the rest, and put them back as text.

In between, each value's position holds its index, which the parser reads as int64.
"""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.schema import arrays
from zephon_prep.schema.observations import Path, Step
from zephon_prep.schema.values import from_numpy

_decode_lines = msgspec.json.Decoder(dict[str, Any]).decode_lines
_encoder = msgspec.json.Encoder()
_encode_with_nan = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def split_lines(
    data: memoryview, paths: Collection[Path], columns: Sequence[str] | None
) -> tuple[memoryview, pa.Array] | None:
    """Return `columns` of the lines with indices at `paths`, and the texts. None if Python must parse the lines."""
    try:
        rows = _decode_lines(data)
        texts = _encode_values(_extract_values(rows, paths), _encoder.encode)
        lines = _encoder.encode_lines(rows)
    except ValueError, RecursionError:
        return None
    # msgspec keeps the last value of a repeated key, which loses a colon. An escaped colon could conceal that.
    colon_count = _count_colons(lines) + _count_colons(texts.buffers()[2])
    if colon_count != _count_colons(data) + _count_escaped_colons(data):
        return None
    if columns:
        lines = _encoder.encode_lines([{name: row[name] for name in columns if name in row} for row in rows])
    return memoryview(lines), texts


def extract_texts(rows: list[dict[str, Any]], paths: Collection[Path]) -> pa.Array:
    """Replace the values at `paths` with indices, and return their texts. The values may hold NaN and Infinity."""
    return _encode_values(_extract_values(rows, paths), _encode_any)


def get_index_type(data_type: pa.DataType) -> pa.DataType:
    """Return `data_type` with int64 in place of the JSON type."""
    if pa.types.is_struct(data_type):
        return pa.struct([(field.name, get_index_type(field.type)) for field in data_type])
    if pa.types.is_list(data_type):
        return pa.list_(get_index_type(data_type.value_type))
    return pa.int64() if isinstance(data_type, pa.JsonType) else data_type


def insert_texts(batch: pa.RecordBatch, schema: pa.Schema, texts: pa.Array) -> pa.RecordBatch:
    """Replace the indices in `batch` with `texts`, wherever `schema` has the JSON type."""

    def convert(array: pa.Array, target: pa.DataType) -> pa.Array:
        if array.type == target:
            return array
        if pa.types.is_struct(target):
            members = list(map(convert, array.flatten(), (field.type for field in target), strict=True))
            return pa.StructArray.from_arrays(members, fields=list(target), mask=arrays.get_null_mask(array))
        if pa.types.is_list(target):
            return arrays.map_items(array, lambda items: convert(items, target.value_type))
        return pa.ExtensionArray.from_storage(target, texts.take(array))

    if batch.schema.equals(schema):
        return batch
    return pa.RecordBatch.from_arrays(list(map(convert, batch.columns, schema.types, strict=True)), schema=schema)


def _extract_values(rows: list[dict[str, Any]], paths: Collection[Path]) -> list[Any]:
    values: list[Any] = []
    for path in paths:
        parents: list[Any] = rows
        for step in path[:-1]:
            if step == Step.ITEM:
                parents = [item for parent in parents if type(parent) is list for item in parent]
            else:
                parents = [parent.get(step) for parent in parents if type(parent) is dict]
        if (key := path[-1]) == Step.ITEM:
            for parent in (parent for parent in parents if type(parent) is list):
                first_index = len(values)
                values += parent
                parent[:] = [None if item is None else index for index, item in enumerate(parent, first_index)]
        else:
            for parent in parents:
                if type(parent) is dict and (value := parent.get(key)) is not None:
                    parent[key] = len(values)
                    values.append(value)
    return values


def _encode_values(values: list[Any], encode: Callable[[Any], bytes]) -> pa.Array:
    texts = list(map(encode, values))
    offsets = np.zeros(len(texts) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, texts), np.int32, len(texts)), out=offsets[1:])
    buffers = [None, from_numpy(offsets).buffers()[1], pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _encode_any(value: Any) -> bytes:
    """Encode as `split_lines` does, unless `value` has a float that msgspec would write as null."""
    text = _encode_with_nan(value)
    try:
        return _encoder.encode(msgspec.json.decode(text))
    except msgspec.DecodeError:
        return text.encode()


def _count_colons(data: Any) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(":")))


def _count_escaped_colons(data: memoryview) -> int:
    """Return an upper bound, since the backslash may itself be escaped."""
    text = np.frombuffer(data, np.uint8)
    starts = np.flatnonzero(text[:-5] == ord("\\"))
    for offset, character in enumerate(b"u003", 1):
        starts = starts[text[starts + offset] == character]
    return int(np.count_nonzero(text[starts + 5] | 0x20 == ord("a")))
