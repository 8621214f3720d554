"""Convert rows to the `batch_format` of a Loader."""

from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from zephon_prep.errors import PrepError, import_extra, quote_name
from zephon_prep.formats.decoding import EncodedRow, Rows
from zephon_prep.formats.litdata.token_blocks import TokenBlocks
from zephon_prep.reader.gather import RowSelection, materialize_rows, widen_batches
from zephon_prep.reader.json_leaves import encode_leaves, find_json_leaves, restore_json_type
from zephon_prep.schema.kinds import is_list
from zephon_prep.schema.values import (
    create_object_array,
    get_numpy_type,
    shape_tensors,
    to_python_rows,
    to_python_values,
    view_values,
)

BATCH_FORMATS = ("rows", "arrow", "numpy", "pandas")
_SCHEMA_REMEDY = (
    'Use batch_format="rows", exclude the field with `columns`, or give the shards one schema with `zephon-prep build`.'
)

type FieldTypes = dict[Any, pa.DataType]  # by the keys of `split_into_columns`


def decode_rows(rows: Rows) -> Any:
    """Return Python rows, or token blocks as a 2-D array."""
    if isinstance(rows, RowSelection):
        rows = materialize_rows(rows)
    if isinstance(rows, list):
        return [row() if type(row) is EncodedRow else row for row in rows]
    if isinstance(rows, TokenBlocks):
        rows.check_mappings()
        return rows.copy()
    return to_python_rows(rows) if isinstance(rows, pa.RecordBatch) else rows


def to_arrow(rows: Rows) -> pa.RecordBatch:
    if isinstance(rows, pa.RecordBatch):
        return rows
    columns = _group_by_column(decode_rows(rows), "arrow")
    try:
        return pa.RecordBatch.from_pydict({name: _make_arrow_column(values) for name, values in columns.items()})
    except (pa.ArrowException, OverflowError, TypeError) as error:
        raise PrepError(f'these rows fit no Arrow schema ({error}). Use batch_format="rows".') from None


def to_conforming_arrow(empty_batch: pa.RecordBatch | None, rows: Rows) -> pa.RecordBatch:
    """Return `rows` with the schema of `empty_batch`. Raises PrepError if they need a wider one."""
    if empty_batch is not None and isinstance(rows, list) and rows and (leaves := find_json_leaves(empty_batch.schema)):
        texts = to_arrow([encode_leaves(row, leaves) for row in decode_rows(rows)])
        batch = pa.RecordBatch.from_struct_array(restore_json_type(texts.to_struct_array(), leaves))
    else:
        batch = to_arrow(rows)
    if empty_batch is None or batch.schema.equals(empty_batch.schema):
        return batch
    if not len(rows):
        return empty_batch
    _check_known_fields(batch.schema.names, empty_batch.schema.names)
    [batch] = widen_batches([batch], empty_batch)
    for expected, actual in zip(empty_batch.schema, batch.schema, strict=True):
        if expected.type != actual.type:
            raise PrepError(
                f"field {quote_name(expected.name)} is {expected.type} in the sampled rows, but {actual.type} in this "
                f"batch. {_SCHEMA_REMEDY}"
            )
    return batch


def to_numpy(field_types: FieldTypes, rows: Rows) -> Any:
    """Return an array for each field, of the kind that `field_types` implies, in the structure of a row."""
    if isinstance(rows, pa.RecordBatch):
        columns: dict[Any, Any] = dict(zip(rows.schema.names, rows.columns, strict=True))
    else:
        columns = split_into_columns(decode_rows(rows))
    _check_known_fields(columns, field_types)
    arrays = {
        key: _to_numpy_column(key, columns.get(key, [None] * len(rows)), data_type)
        for key, data_type in field_types.items()
    }
    if list(arrays) == [()]:
        return arrays[()]
    return tuple(arrays.values()) if arrays and all(isinstance(key, tuple) for key in arrays) else arrays


def to_pandas(empty_batch: pa.RecordBatch | None, names: list[Any], rows: Rows) -> Any:
    """Return a DataFrame with the columns `names`. `empty_batch` has their types, if the datasets store them."""
    pandas = import_extra("pandas", "pandas")
    if empty_batch is not None and (isinstance(rows, pa.RecordBatch) or not len(rows)):
        rows = to_conforming_arrow(empty_batch, rows)
    if not isinstance(rows, pa.RecordBatch) or rows.schema.names != names:
        columns = _group_by_column(decode_rows(rows), "pandas")
        _check_known_fields(columns, names)
        return pandas.DataFrame({name: _make_flat_column(columns.get(name, [None] * len(rows))) for name in names})
    flat, nested = rows, {}
    for index, (name, column) in enumerate(zip(rows.schema.names, rows.columns, strict=True)):
        is_converted = isinstance(column.type, pa.FixedShapeTensorType | pa.JsonType) or pa.types.is_date(column.type)
        if column.type.num_fields or is_converted or column.type == pa.time64("ns"):
            # Arrow's own conversion flattens tensors, turns nested integers into floats beside a null, or fails.
            nested[name] = create_object_array(to_python_values(column))
            flat = flat.set_column(index, name, pa.nulls(len(rows)))
    frame = flat.to_pandas(integer_object_nulls=True, use_threads=False)
    for name, values in nested.items():
        frame[name] = values
    return frame


def split_into_columns(rows: list[Any]) -> dict[Any, list[Any]]:
    """Return the values of each field. The key is a dict's own, `(index,)` in a tuple, and `()` for a bare value."""
    if all(isinstance(row, dict) for row in rows):
        return _group_by_column(rows, "numpy")
    if all(isinstance(row, tuple) for row in rows):
        return _group_by_column([{(index,): value for index, value in enumerate(row)} for row in rows], "numpy")
    return {(): rows}


def _check_known_fields(keys: Iterable[Any], known: Collection[Any]) -> None:
    for key in keys:
        if key not in known:
            raise PrepError(f"field {quote_name(str(key))} is in this batch, but in no sampled row. {_SCHEMA_REMEDY}")


def _group_by_column(rows: list[Any], batch_format: str) -> dict[Any, list[Any]]:
    if not all(isinstance(row, dict) for row in rows):
        raise PrepError(f'batch_format="{batch_format}" needs rows that are dicts. Use "rows" or "numpy".')
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}


def _make_arrow_column(values: list[Any]) -> pa.Array:
    if is_stackable(values) and values[0].ndim > 1:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values))
    return pa.array(values)


def is_stackable(values: list[Any]) -> bool:
    arrays = all(isinstance(value, np.ndarray) for value in values)
    return arrays and len({(value.shape, value.dtype) for value in values}) == 1


def _make_flat_column(values: list[Any]) -> npt.NDArray[Any]:
    """Return a numeric array if it holds all `values` exactly, and otherwise an object array."""
    kinds = set(map(type, values))
    if kinds in ({float}, {bool}) or (kinds == {int} and min(values) >= -(2**63) and max(values) < 2**63):
        return np.array(values)
    if kinds == {int, float} and all(isinstance(value, float) or abs(value) <= 2**53 for value in values):
        return np.array(values)
    return create_object_array(values)


class _NullValueError(Exception):
    """A null in an array of integers or booleans, whose Arrow type is the argument."""


def _to_numpy_column(key: Any, values: pa.Array | list[Any], data_type: pa.DataType) -> npt.NDArray[Any]:
    """Return a writable array whose dtype and shape depend on `data_type` alone. Raises PrepError for a mismatch."""
    if not _is_numeric(data_type):
        return create_object_array(values if isinstance(values, list) else to_python_values(values))
    try:
        if isinstance(values, list):
            values = _make_array(values, data_type)
        return _convert_array(values if values.type == data_type else _cast_exactly(values, data_type))
    except _NullValueError as error:
        raise PrepError(
            f'field {quote_name(str(key))} holds a null, which an array of {error} cannot. Use batch_format="rows", '
            f"omit the field from `columns`, or build with --cast {key}=float64 to get NaN."
        ) from None
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise PrepError(
            f"field {quote_name(str(key))} is {data_type} in the sampled rows, but not in this batch ({error}). "
            'Use batch_format="rows", or give the shards one schema with `zephon-prep build`.'
        ) from None


def _get_item_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the innermost items of a list or tensor, or `data_type` itself."""
    is_nested = isinstance(data_type, pa.FixedShapeTensorType) or is_list(data_type)
    return _get_item_type(data_type.value_type) if is_nested else data_type


def _is_numeric(data_type: pa.DataType) -> bool:
    item_type = _get_item_type(data_type)
    return bool(pa.types.is_boolean(item_type) or get_numpy_type(item_type))


def _make_array(values: list[Any], data_type: pa.DataType) -> pa.Array:
    if isinstance(data_type, pa.FixedShapeTensorType) and all(isinstance(value, np.ndarray) for value in values):
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values)) if values else pa.nulls(0)
    return pa.array([value.tolist() if getattr(value, "ndim", 1) > 1 else value for value in values])


def _cast_exactly(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    # Arrow would parse text as numbers, and convert between numbers and booleans.
    actual, expected = _get_item_type(array.type), _get_item_type(data_type)
    is_compatible = _is_numeric(actual) and pa.types.is_boolean(actual) == pa.types.is_boolean(expected)
    if not (is_compatible or pa.types.is_null(actual)):
        raise TypeError(f"it is {array.type}")
    return array.cast(data_type)


def _convert_array(array: pa.Array) -> npt.NDArray[Any]:
    data_type = array.type
    if isinstance(data_type, pa.FixedShapeTensorType):
        return shape_tensors(_convert_array(array.storage), data_type)
    if pa.types.is_fixed_size_list(data_type):
        items = _convert_array(array.flatten())  # omits null rows
        rows = items.reshape(len(array) - array.null_count, data_type.list_size, *items.shape[1:])
        return _insert_nulls(rows, array)
    if is_list(data_type):
        items, lengths = _convert_array(array.flatten()), view_values(array.value_lengths().drop_null())
        edges = [0, *lengths.cumsum().tolist()]
        return _insert_nulls(create_object_array([items[start:stop] for start, stop in pairwise(edges)]), array)
    present = array.drop_null() if array.null_count else array
    is_boolean = pa.types.is_boolean(data_type)
    return _insert_nulls(np.array(present.to_pylist(), bool) if is_boolean else view_values(present).copy(), array)


def _insert_nulls(present: npt.NDArray[Any], array: pa.Array) -> npt.NDArray[Any]:
    """Expand the values of the non-null rows of `array` to all its rows, with NaN, NaT or None."""
    if not array.null_count:
        return present
    if present.dtype.kind not in "fmMO":
        raise _NullValueError(present.dtype)
    null = {"f": np.nan, "O": None}.get(present.dtype.kind, "NaT")
    expanded = np.full((len(array), *present.shape[1:]), null, present.dtype)
    expanded[np.array(array.is_valid().to_pylist())] = present
    return expanded
