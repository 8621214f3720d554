"""Encode Arrow batches as litData's classic items, a column at a time.

The index names one serializer for each leaf of every item. So the layout has no nulls and no optional fields, and
only serializers that every litdata release has, and that need no pickle, are used.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.errors import PrepError, quote_name
from zephon_prep.formats.litdata.item_chunk import FLAT, create_binary_array, get_type_code, get_value_offsets
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.observations import format_cast_flag, format_path

Keys = tuple[str, ...]
Leaves = dict[Keys, str]  # in the order of an item: sorted, since no task sees the key order of another

SHAPED = "numpy"
ONLY_EMPTY = f"{FLAT}:"  # lists that have all been empty so far, and so fit any flat type
_NULL_REMEDY = "Fill it in or drop such rows with --transform"


class UnsupportedFieldError(Exception):
    """A field that the layout cannot hold exactly."""

    def __init__(self, keys: Keys, reason: str, text_cast: str | None = None, remedy: str = _NULL_REMEDY) -> None:
        super().__init__(
            keys, reason, f"Keep it as text with {format_cast_flag(keys, text_cast)}" if text_cast else remedy
        )


@contextmanager
def report_unsupported_fields(source: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedFieldError as error:
        keys, reason, remedy = error.args
        raise PrepError(
            f"--layout pytree cannot hold field {quote_name(format_path(keys))} of {source}: {reason}. "
            f"{remedy}, exclude it with --columns, or use the Arrow layout."
        ) from None


def get_leaves(fields: Iterable[pa.Field], parent: Keys = ()) -> Leaves:
    """Return the serializer of each leaf of `fields`. Raises UnsupportedFieldError."""
    leaves: Leaves = {}
    for field in sorted(fields, key=lambda field: field.name):
        keys = (*parent, field.name)
        if pa.types.is_struct(field.type) and field.type.num_fields:
            leaves |= get_leaves(field.type, keys)
        else:
            leaves[keys] = _get_serializer(keys, field.type)
    return leaves


def check_compatible(written: Leaves, wider: Leaves) -> None:
    """Raise UnsupportedFieldError unless items encoded with `written` decode correctly with `wider`."""
    for keys, serializer in wider.items():
        if keys not in written:
            raise UnsupportedFieldError(keys, "some rows lack it")
        if written[keys] != serializer and not (written[keys] == ONLY_EMPTY and serializer.startswith(FLAT)):
            remedy = f"Choose one, as in {format_cast_flag(keys, 'float64')}"
            raise UnsupportedFieldError(keys, "its numbers are not all of one type", remedy=remedy)


def get_data_format(leaves: Leaves) -> Leaves:
    """Return the serializers as the index names them: a shaped array stores its own type."""
    aliases = {ONLY_EMPTY: f"{FLAT}:{get_type_code('float64')}"}
    return {keys: SHAPED if name.startswith(SHAPED) else aliases.get(name, name) for keys, name in leaves.items()}


def encode_items(batch: pa.RecordBatch, leaves: Leaves) -> pa.Array:
    """Return a binary array with one item for each row. Raises UnsupportedFieldError."""
    columns = dict(_iter_leaf_columns(batch, ()))
    encoded = [_encode_leaf(keys, columns[keys], serializer) for keys, serializer in leaves.items()]
    sizes = np.stack([np.diff(get_value_offsets(leaf)) for leaf in encoded], axis=1).astype("<u4")
    return _concatenate_rows(create_binary_array(sizes), *encoded)


def _get_serializer(keys: Keys, data_type: pa.DataType) -> str:
    types = pa.types
    if types.is_null(data_type):
        raise UnsupportedFieldError(keys, "it is null in some rows")
    if types.is_string(data_type) or isinstance(data_type, pa.JsonType):
        return "str"
    if types.is_binary(data_type) or types.is_fixed_size_binary(data_type):
        return "bytes"
    if _is_number(data_type):
        return "bool" if types.is_boolean(data_type) else "int" if types.is_integer(data_type) else "float"
    item, rank = data_type, 0
    if isinstance(item, pa.FixedShapeTensorType) and not _is_permuted(item):
        item, rank = item.value_type, len(item.shape)
    while kinds.is_list(item):
        item, rank = item.value_type, rank + 1
    if rank == 1 and types.is_null(item):
        return ONLY_EMPTY
    if rank and _is_number(item):
        return f"{FLAT if rank == 1 else SHAPED}:{get_type_code(item.to_pandas_dtype())}"
    target = "json" if types.is_nested(data_type) or rank else "string"
    raise UnsupportedFieldError(keys, f"its type is {data_type}", text_cast=target)


def _is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type))


def _is_permuted(tensor: pa.FixedShapeTensorType) -> bool:
    return bool(tensor.permutation and tensor.permutation != sorted(tensor.permutation))


def _iter_leaf_columns(container: pa.RecordBatch | pa.StructArray, parent: Keys) -> Iterator[tuple[Keys, pa.Array]]:
    for name, array in arrays.iter_members(container):
        keys = (*parent, name)
        _reject_nulls(keys, array)
        if isinstance(array, pa.StructArray):
            yield from _iter_leaf_columns(array, keys)
        else:
            yield keys, array


def _reject_nulls(keys: Keys, array: pa.Array) -> None:
    if array.null_count:
        raise UnsupportedFieldError(keys, "it is missing or holds a null in some rows")


def _encode_leaf(keys: Keys, array: pa.Array, serializer: str) -> pa.Array:
    if serializer in ("str", "bytes"):
        return getattr(array, "storage", array).cast(pa.binary())
    if serializer == "int" and arrays.compute_bounds(array)[1] > arrays.INT64_MAX:
        raise UnsupportedFieldError(keys, "it is too large for int64", text_cast="string")
    if serializer in ("int", "float", "bool"):
        return create_binary_array(_to_numpy(array).astype({"int": "<i8", "float": "<f8", "bool": "u1"}[serializer]))
    shapes, items = _flatten_with_shapes(keys, array)
    _reject_nulls(keys, items)
    values = create_binary_array(_to_numpy(items), shapes.prod(axis=1))
    if serializer.startswith(FLAT):
        return values
    type_and_rank = np.tile([int(serializer.partition(":")[2]), shapes.shape[1]], (len(shapes), 1))
    return _concatenate_rows(create_binary_array(np.hstack([type_and_rank, shapes]).astype("<u4")), values)


def _flatten_with_shapes(keys: Keys, array: pa.Array) -> tuple[npt.NDArray[np.int64], pa.Array]:
    """Return the shape of each row, as (rows, rank), and the numbers of all rows."""
    if isinstance(array.type, pa.FixedShapeTensorType):
        return np.tile(array.type.shape, (len(array), 1)), array.storage.flatten()
    dimensions, list_counts = [], np.ones(len(array), np.int64)  # how many lists each row has at this depth
    while kinds.is_list(array.type):
        _reject_nulls(keys, array)
        lengths = _to_numpy(pc.list_value_length(array))
        dimension = np.zeros_like(list_counts)
        dimension[list_counts > 0] = lengths[(list_counts.cumsum() - list_counts)[list_counts > 0]]
        if not np.array_equal(dimension.repeat(list_counts), lengths):
            raise UnsupportedFieldError(keys, "its inner lists differ in length", text_cast="json")
        dimensions.append(dimension)
        array, list_counts = array.flatten(), list_counts * dimension
    return np.stack(dimensions, axis=1), array


def _to_numpy(array: pa.Array) -> npt.NDArray[Any]:
    if not len(array):
        return np.zeros(0, np.uint8)
    return np.from_dlpack(array.cast(pa.uint8()) if pa.types.is_boolean(array.type) else array)


def _concatenate_rows(*pieces: pa.Array) -> pa.Array:
    separator = create_binary_array(np.zeros((1, 0), np.uint8))[0]  # `pa.scalar` would import pandas
    return pc.binary_join_element_wise(*pieces, separator)
