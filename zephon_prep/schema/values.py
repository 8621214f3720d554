"""Convert Arrow values to Python and NumPy values, exactly and without pandas.

Python's datetime stops at microseconds and at the year 9999, so other values become NumPy's datetime64 (in UTC) and
timedelta64. Tensors become arrays of their shape, and the JSON type is decoded.
"""

import json
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, pairwise, repeat
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

_decode_json = msgspec.json.Decoder().decode


def to_python_rows(batch: pa.RecordBatch, decode_json: bool = True) -> list[Any]:
    if not batch.num_columns:
        return [{} for _ in range(len(batch))]
    return to_python_values(batch.to_struct_array(), decode_json)


def to_python_values(array: pa.Array, decode_json: bool = True) -> list[Any]:
    data_type = array.type
    if not _needs_conversion(data_type):
        with suppress(OverflowError):  # for a time outside Python's range
            return array.to_pylist()  # type: ignore[no-any-return]
    if isinstance(data_type, pa.FixedShapeTensorType):
        values = [tensor.copy() for tensor in _to_tensors(array)]
    elif isinstance(data_type, pa.JsonType) and decode_json:
        return _decode_texts(array.storage)
    elif isinstance(data_type, pa.BaseExtensionType):
        return to_python_values(array.storage, decode_json)
    elif pa.types.is_dictionary(data_type):
        return to_python_values(array.dictionary_decode(), decode_json)
    elif pa.types.is_struct(data_type):
        members = [to_python_values(member, decode_json) for member in array.flatten()]
        values = list(map(dict, map(zip, repeat(data_type.names), zip(*members, strict=True))))
    elif pa.types.is_map(data_type):
        entries = to_python_values(view_map_as_list(array), decode_json)
        return [row and [tuple(entry.values()) for entry in row] for row in entries]
    elif data_type.num_fields:
        items, lengths = to_python_values(array.flatten(), decode_json), array.value_lengths().to_pylist()
        edges = accumulate([length or 0 for length in lengths], initial=0)
        values = [items[start:stop] for start, stop in pairwise(edges)]
    elif getattr(data_type, "unit", "") == "ns":
        values = list(view_values(array))
    else:
        return list(map(_to_time, array))
    if array.null_count:
        validity = array.is_valid().to_pylist()
        return [value if is_valid else None for value, is_valid in zip(values, validity, strict=True)]
    return values


def decode_json_text(text: str) -> Any:
    """Decode a value of the JSON type, which may hold NaN. Text that is not JSON is returned as it is."""
    try:
        return _decode_json(text)
    except ValueError, RecursionError:
        try:
            return json.loads(text)
        except ValueError, RecursionError:
            return text


def _decode_texts(texts: pa.Array) -> list[Any]:
    """Decode each of `texts` alone: joined, those of another writer could be valid although none is."""
    values = (texts.view(pa.binary()) if pa.types.is_string(texts.type) else texts).to_pylist()  # bytes decode faster
    try:
        return [None if value is None else _decode_json(value) for value in values]
    except ValueError, RecursionError:
        return [None if text is None else decode_json_text(text) for text in texts.to_pylist()]


def _to_time(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py()
    except OverflowError:
        dtype = get_numpy_type(scalar.type) or ("M8[D]" if pa.types.is_date32(scalar.type) else "M8[ms]")
        return np.int64(scalar.value).view(dtype)


def view_map_as_list(array: pa.MapArray) -> pa.ListArray:
    """View a map array as lists of key-value structs."""
    data_type, buffers = pa.list_(array.values.type), array.buffers()[:2]
    return pa.Array.from_buffers(data_type, len(array), buffers, offset=array.offset, children=[array.values])


def from_numpy(values: npt.NDArray[np.generic]) -> pa.Array:
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def create_object_array(values: list[Any]) -> npt.NDArray[np.object_]:
    return np.fromiter(values, object, len(values))


@lru_cache(1024)
def _needs_conversion(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return isinstance(data_type, pa.FixedShapeTensorType | pa.JsonType) or _needs_conversion(data_type.storage_type)
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return getattr(data_type, "unit", "") == "ns" or any(map(_needs_conversion, children))


def get_numpy_type(data_type: pa.DataType) -> str | None:
    if pa.types.is_timestamp(data_type):
        return f"M8[{data_type.unit}]"
    if pa.types.is_duration(data_type) or pa.types.is_time64(data_type):
        return f"m8[{data_type.unit}]"
    if pa.types.is_floating(data_type):
        return f"f{data_type.byte_width}"
    return str(data_type) if pa.types.is_integer(data_type) else None


def view_values(array: pa.Array) -> npt.NDArray[Any]:
    """View a numeric array's buffer. The values at null positions are undefined."""
    dtype = np.dtype(get_numpy_type(array.type))
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize * bool(len(array)))


def _to_tensors(array: pa.Array) -> npt.NDArray[Any]:
    data_type, lists = array.type, array.storage
    size = lists.type.list_size
    items = lists.values.slice(lists.offset * size, len(lists) * size)
    # Null tensors hold null items, which must not turn their neighbours into objects.
    if get_numpy_type(items.type) and not lists.flatten().null_count:
        return shape_tensors(view_values(items).reshape(len(lists), size), data_type)
    is_boolean = pa.types.is_boolean(items.type) and not lists.flatten().null_count
    values = create_object_array(to_python_values(items)).astype(bool if is_boolean else object)
    return shape_tensors(values.reshape(len(lists), size), data_type)


def shape_tensors(rows: npt.NDArray[Any], data_type: pa.FixedShapeTensorType) -> npt.NDArray[Any]:
    """Give flat `rows` the logical shape of `data_type`."""
    tensors = rows.reshape(len(rows), *data_type.shape)
    return tensors.transpose(0, *(axis + 1 for axis in data_type.permutation)) if data_type.permutation else tensors


def get_validity(array: pa.Array) -> npt.NDArray[np.bool_]:
    """Return whether each value is not null."""
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    return np.from_dlpack(array.is_valid().cast(pa.uint8())).astype(np.bool_)
