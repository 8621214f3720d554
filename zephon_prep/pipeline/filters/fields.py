"""Read a field of a batch by its path. A key that the batch lacks reads as null."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.errors import PrepError, quote_name
from zephon_prep.schema import kinds
from zephon_prep.schema.python_arrays import infer_array
from zephon_prep.schema.values import to_python_values

type FieldPath = tuple[str, ...]


def read_field(rows: pa.RecordBatch, path: FieldPath) -> pa.Array:
    """Return the values at `path`. Those inside a JSON field get a type, as if that field were a struct."""
    index = rows.schema.get_field_index(path[0])
    array = rows.column(index) if index >= 0 else pa.nulls(len(rows))
    for depth, key in enumerate(path[1:], 1):
        if pa.types.is_struct(array.type):
            index = array.type.get_field_index(key)
            array = array.flatten()[index] if index >= 0 else pa.nulls(len(rows))
        elif isinstance(array.type, pa.JsonType):
            return _read_json_member(array, path[depth:])
        elif pa.types.is_map(array.type) and pa.types.is_string(array.type.key_type):
            array = pc.map_lookup(array, create_text_array([key])[0], "last")
        elif array.null_count == len(array):
            return pa.nulls(len(rows))
        else:
            name = quote_name(".".join(path[:depth]))
            raise PrepError(f"field {name} is {array.type}, so it has no key {quote_name(key)}")
    return array


def _read_json_member(array: pa.Array, keys: FieldPath) -> pa.Array:
    values: list[Any] = to_python_values(array)
    for key in keys:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    try:
        return infer_array(values)
    except ValueError:  # the values have no common type
        texts = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        return infer_array(texts)


def find_present_fields(paths: Iterable[FieldPath], schema: pa.Schema, partition_columns: Collection[str]) -> set[str]:
    """Return the dotted names of the `paths` that rows with `schema` have."""
    return {".".join(path) for path in paths if path[0] in partition_columns or has_field(schema, path)}


def has_field(schema: pa.Schema, path: FieldPath) -> bool:
    """Return whether rows with `schema` can have a value at `path`."""
    data_type = pa.struct(schema)
    for key in path:
        while kinds.is_list(data_type):
            data_type = data_type.value_type
        if not pa.types.is_struct(data_type):
            return not pa.types.is_null(data_type)  # the keys of JSON and of maps are no part of the type
        if (index := data_type.get_field_index(key)) < 0:
            return False
        data_type = data_type.field(index).type
    return True


def create_text_array(texts: Sequence[str]) -> pa.StringArray:
    """Return an array of `texts`. `pa.array` would import pandas."""
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(pa.py_buffer, (offsets, b"".join(encoded)))])
