"""Build Arrow arrays from Python values. `pa.array` alone would turn text into bytes, or add keys to a dict."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.schema.values import from_numpy, to_python_values

_CONVERSION_ERRORS = (pa.ArrowException, TypeError, OverflowError)


def infer_array(values: Sequence[Any]) -> pa.Array:
    """Return an array that holds exactly `values`. Raises ValueError, which never quotes a value."""
    present = [value for value in values if value is not None]
    types = set(map(type, present))
    if not present:
        return pa.nulls(len(values))
    if types == {bytes}:  # without `pa.array`, which imports pandas
        buffers = [_create_validity(values), _create_offsets(values), pa.py_buffer(b"".join(present))]
        return pa.Array.from_buffers(pa.binary(), len(values), buffers)
    if all(isinstance(value, dict) for value in present):
        if any(value.keys() != present[0].keys() for value in present):
            raise ValueError("its dicts differ in their keys, and hold values that are not JSON")
        if not all(isinstance(key, str) for key in present[0]):
            raise ValueError("a dict has a key that is not a string")
        members = {key: infer_array([value and value[key] for value in values]) for key in present[0]}
        data_type = pa.struct([(key, member.type) for key, member in members.items()])
        return pa.Array.from_buffers(data_type, len(values), [_create_validity(values)], children=[*members.values()])
    if types == {np.ndarray} and all(value.ndim and value.dtype.kind in "biuf" for value in present):
        return _infer_numeric_lists(values, present)
    if all(isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) for value in present):
        return _create_lists(values, infer_array([item for value in present for item in value]))
    return _infer_scalars(values, types)


def create_array(values: Sequence[Any], data_type: pa.DataType) -> pa.Array:
    """Return `values`, which were read from an array of `data_type`, as such an array. JSON values are text."""
    if isinstance(data_type, pa.BaseExtensionType):
        flat = [value.ravel() if isinstance(value, np.ndarray) else value for value in values]
        if order := getattr(data_type, "permutation", None):
            flat = [value.transpose(np.argsort(order)).ravel() for value in values]
        return pa.ExtensionArray.from_storage(data_type, create_array(flat, data_type.storage_type))
    if pa.types.is_struct(data_type):
        members = [create_array([(value or {}).get(field.name) for value in values], field.type) for field in data_type]
        return pa.Array.from_buffers(data_type, len(values), [_create_validity(values)], children=members)
    return pa.array(values, data_type)


def _infer_numeric_lists(values: Sequence[Any], present: list[Any]) -> pa.Array:
    """Vectors become lists, and arrays of more dimensions become tensors."""
    if len({value.dtype for value in present}) > 1:
        raise ValueError("its arrays differ in dtype")
    is_tensor, first = any(value.ndim > 1 for value in present), present[0]
    if is_tensor and any(value.shape != first.shape for value in present):
        raise ValueError("its arrays have several dimensions, and differ in shape")
    parts = [np.zeros_like(first) if value is None else value for value in values] if is_tensor else present
    flat = np.concatenate([part.ravel() for part in parts], dtype=first.dtype.newbyteorder("="))
    items = pa.array(flat) if flat.dtype == bool else from_numpy(flat)
    if not is_tensor:
        return _create_lists(values, items)
    data_type = pa.fixed_shape_tensor(items.type, first.shape)
    storage = pa.Array.from_buffers(data_type.storage_type, len(values), [_create_validity(values)], children=[items])
    return pa.ExtensionArray.from_storage(data_type, storage)


def _infer_scalars(values: Sequence[Any], types: set[type]) -> pa.Array:
    message = f"it holds values of type {' and '.join(sorted(value_type.__name__ for value_type in types))}"
    try:
        array = pa.array(values, from_pandas=False)
        pairs = zip(to_python_values(array), values, strict=True)
        is_exact = not array.type.num_fields and all(
            stored == value or (stored != stored and value != value) for stored, value in pairs
        )
    except (*_CONVERSION_ERRORS, ValueError):
        raise ValueError(message) from None
    if not is_exact or (len(types) > 1 and types & {bool, np.bool_}):
        raise ValueError(message)
    return array


def _create_lists(values: Sequence[Any], items: pa.Array) -> pa.Array:
    buffers = [_create_validity(values), _create_offsets(values)]
    return pa.Array.from_buffers(pa.list_(items.type), len(values), buffers, children=[items])


def _create_validity(values: Sequence[Any]) -> pa.Buffer | None:
    is_valid = [value is not None for value in values]
    return None if all(is_valid) else pa.py_buffer(np.packbits(is_valid, bitorder="little"))


def _create_offsets(values: Sequence[Any]) -> pa.Buffer:
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    if offsets[-1] >= 1 << 31:
        raise ValueError("a value is larger than Arrow's limit of 2 GiB")
    return pa.py_buffer(offsets.astype(np.int32))
