"""Derive observations from Arrow batches, and conform batches to a wider schema.

Nothing here calls `pa.array` or `to_numpy`, which import pandas where it is installed (0.65 s a process).
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.errors import DataError, RowLocation, quote_name
from zephon_prep.schema import kinds
from zephon_prep.schema.observations import Observation, Path, Schema, Step, format_path
from zephon_prep.schema.values import from_numpy, view_map_as_list

EXACT_IN_FLOAT = 2**53
INT64_MAX = 2**63 - 1
MAX_PADDING_BYTES = 32 << 20
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3}

type _Converter = Callable[[pa.Array], pa.Array]


def observe_values(schema: Schema, batch: pa.RecordBatch, origin: RowLocation) -> None:
    """Add the traits of `batch`'s values to `schema`, which already has its types. `origin` locates the first row."""
    for path, trait in find_new_traits(schema, batch):
        has_trait = partial(_has_trait, batch.select([path[0]]), path, trait)
        row_index = bisect_left(range(1, batch.num_rows), True, key=has_trait)  # the first row with the trait
        schema.add(path, trait, origin._replace(number=origin.number + row_index))


def _has_trait(batch: pa.RecordBatch, path: Path, trait: str, row_count: int) -> bool:
    leaves = iter_leaves(batch.slice(0, row_count))
    return any(trait in find_traits(array) for leaf_path, array in leaves if leaf_path == path)


def observe_types(fields: list[pa.Field], origin: RowLocation, parent: Path = ()) -> Iterator[Observation]:
    names = set()
    for field in fields:
        path = (*parent, field.name)
        if field.name in names:
            name = quote_name(format_path(path))
            raise DataError(f"{origin.shard} has two columns named {name}. Rename one of them.")
        names.add(field.name)
        yield from observe_type(field.type, origin, path)
        if field.metadata and (label := field.metadata.get(b"ARROW:extension:name")):
            parameters = field.metadata.get(b"ARROW:extension:metadata", b"")
            yield path, kinds.encode_label(label.decode(errors="replace"), parameters)


def observe_type(data_type: pa.DataType, origin: RowLocation, path: Path) -> Iterator[Observation]:
    if pa.types.is_dictionary(data_type):
        yield from observe_type(data_type.value_type, origin, path)
    elif isinstance(data_type, pa.ExtensionType):  # defined in Python, so known only to processes that imported it
        yield from observe_type(data_type.storage_type, origin, path)
        yield path, kinds.encode_label(data_type.extension_name, data_type.__arrow_ext_serialize__())
    elif pa.types.is_struct(data_type):
        yield path, kinds.STRUCT
        yield from observe_types(list(data_type), origin, path)
    elif pa.types.is_map(data_type):
        yield path, kinds.MAP
        yield from observe_type(data_type.key_type, origin, (*path, Step.MAP_KEY))
        yield from observe_type(data_type.item_type, origin, (*path, Step.MAP_VALUE))
    elif kinds.is_list(data_type):
        is_fixed = pa.types.is_fixed_size_list(data_type)
        yield path, f"{kinds.FIXED_LIST}{data_type.list_size}" if is_fixed else kinds.LIST
        yield from observe_type(data_type.value_type, origin, (*path, Step.ITEM))
    else:
        yield path, kinds.get_leaf_kind(data_type)


def iter_leaves(batch: pa.RecordBatch) -> Iterator[tuple[Path, pa.Array]]:
    """Yield the fields that hold no others, apart from the dictionaries that `iter_nodes` leaves encoded."""
    nodes = (node for name, column in iter_members(batch) for node in iter_nodes(column, (name,)))
    for path, array in nodes:
        if not (isinstance(array, pa.StructArray | pa.MapArray | pa.DictionaryArray) or kinds.is_list(array.type)):
            yield path, array


def iter_nodes(array: pa.Array, path: Path) -> Iterator[tuple[Path, pa.Array]]:
    """Yield the field at `path`, and then every field below it, each with its values.

    Dictionaries are decoded, except those of text or bytes without nulls, which have no traits and may be large.
    """
    if isinstance(array, pa.DictionaryArray) and (
        array.dictionary.null_count or not _is_text_or_bytes(array.type.value_type)
    ):
        yield from iter_nodes(array.dictionary_decode(), path)
        return
    if isinstance(array.type, pa.ExtensionType):
        yield from iter_nodes(array.storage, path)
        return
    yield path, array
    if isinstance(array, pa.StructArray):
        for name, member in iter_members(array):
            yield from iter_nodes(member, (*path, name))
    elif isinstance(array, pa.MapArray):
        keys, values = view_map_as_list(array).flatten().flatten()
        yield from iter_nodes(keys, (*path, Step.MAP_KEY))
        yield from iter_nodes(values, (*path, Step.MAP_VALUE))
    elif kinds.is_list(array.type):
        yield from iter_nodes(array.flatten(), (*path, Step.ITEM))


def _is_text_or_bytes(data_type: pa.DataType) -> bool:
    return kinds.get_leaf_kind(data_type) in ("string", "binary")


def iter_members(parent: pa.RecordBatch | pa.StructArray) -> Iterator[tuple[str, pa.Array]]:
    """Yield the name and array of each column of a batch, or of each member of a struct array."""
    if isinstance(parent, pa.StructArray):
        return zip(parent.type.names, parent.flatten(), strict=True)
    return zip(parent.schema.names, parent.columns, strict=True)


def find_new_traits(schema: Schema, batch: pa.RecordBatch) -> list[Observation]:
    traits = ((path, trait) for path, array in iter_leaves(batch) for trait in find_traits(array))
    return [(path, trait) for path, trait in traits if not schema.has_kind(path, trait)]


def find_traits(array: pa.Array) -> Iterator[str]:
    if isinstance(array, pa.IntegerArray):
        low, high = compute_bounds(array)
        if low < 0:
            yield kinds.NEGATIVE
        if high > INT64_MAX:
            yield kinds.ABOVE_INT64
        if max(-low, high) > EXACT_IN_FLOAT and not _is_exact_as_float(array):
            yield kinds.NOT_A_FLOAT
    elif isinstance(array, pa.TimestampArray | pa.DurationArray) and array.type.unit != "ns":
        low, high = compute_bounds(array.view(pa.int64()))
        if (nanoseconds := max(-low, high) * _NANOSECONDS[array.type.unit]) > INT64_MAX:
            yield kinds.BEYOND_NANOSECONDS if nanoseconds > 1000 * INT64_MAX else kinds.MICROSECONDS_AT_MOST


def compute_bounds(array: pa.Array) -> tuple[float, float]:
    bounds = pc.min_max(array)
    return bounds[0].as_py() or 0, bounds[1].as_py() or 0


def _is_exact_as_float(array: pa.Array) -> bool:
    try:
        return bool(array.cast(pa.float64(), safe=False).cast(array.type).equals(array))
    except pa.ArrowInvalid:
        return False


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Convert `batch` to `schema`, which must come from a `Schema` that observed it. Absent columns become null."""
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    by_name = dict(iter_members(batch))
    arrays = [_conform_array(by_name.get(field.name), field.type, batch.num_rows) for field in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema) if arrays else batch.select([])


def conform_in_slices(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """As `conform`, but in slices that each gain a bounded size from the nulls of absent fields."""
    if batch.schema.equals(schema, check_metadata=True):
        yield batch
        return
    step = max(1, MAX_PADDING_BYTES // max(1, count_padding_bytes(batch.schema, schema)))
    yield from (conform_batch(batch.slice(start, step), schema) for start in range(0, max(1, len(batch)), step))


def count_padding_bytes(schema: pa.Schema, wider_schema: pa.Schema) -> int:
    """Return by how much a row grows from `schema` to `wider_schema`: a null takes as much space as a value."""
    return max(0, count_width_change(schema, wider_schema))


def count_width_change(schema: pa.Schema, wider_schema: pa.Schema) -> int:
    """As `count_padding_bytes`, but negative if the row shrinks, as when a field without values changes its type."""
    narrow, wide = (int(pa.nulls(8, pa.struct(fields)).nbytes) // 8 for fields in (schema, wider_schema))
    return wide - narrow


def _conform_array(array: pa.Array | None, target: pa.DataType, length: int) -> pa.Array:
    if array is None or pa.types.is_null(array.type):
        return pa.nulls(length, target)
    if array.type == target:
        return array
    if array.null_count == length:  # a type without values need not be castable to `target`
        return pa.nulls(length, target)
    if isinstance(array, pa.ExtensionArray):
        return _conform_array(array.storage, target, length)
    if isinstance(target, pa.FixedShapeTensorType):
        return target.wrap_array(_conform_array(array, target.storage_type, length))
    if isinstance(array, pa.DictionaryArray) and array.type.value_type != target:
        return _conform_array(array.dictionary, target, len(array.dictionary)).take(array.indices)
    if pa.types.is_struct(target) and target.num_fields:
        by_name = dict(iter_members(array))
        members = [_conform_array(by_name.get(field.name), field.type, length) for field in target]
        return pa.StructArray.from_arrays(members, fields=list(target), mask=get_null_mask(array))
    # Arrow's own cast corrupts list views, and lists of structs that have a field of the null type.
    if kinds.is_list(array.type):
        return map_items(array, lambda items: _conform_array(items, target.value_type, len(items)), target)
    if isinstance(array, pa.MapArray):
        return map_entries(
            array,
            lambda keys: _conform_array(keys, target.key_type, len(keys)),
            lambda values: _conform_array(values, target.item_type, len(values)),
        )
    # Unchecked: the check rejects integers past 2**53, even those that the schema has shown to equal a float.
    return array.cast(target, safe=False)


def get_null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def map_items(array: pa.Array, convert: _Converter, target: pa.DataType | None = None) -> pa.Array:
    """Apply `convert` to the items of a list array. The result has a fixed size if `target` has one."""
    items = convert(array.flatten())
    zero = from_numpy(np.zeros(1, np.int32))[0]
    lengths = np.from_dlpack(pc.list_value_length(array).fill_null(zero).cast(pa.int32()))
    if pa.types.is_fixed_size_list(target or array.type):
        size = (target or array.type).list_size
        if array.null_count:  # a null row has items too
            indices = np.where(np.repeat(lengths > 0, size), np.repeat(lengths > 0, size).cumsum(), 0)
            items = pa.concat_arrays([pa.nulls(1, items.type), items]).take(from_numpy(indices))
        validity = array.is_valid().buffers()[1] if array.null_count else None
        return pa.Array.from_buffers(pa.list_(items.type, size), len(array), [validity], children=[items])
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    return pa.ListArray.from_arrays(from_numpy(offsets), items, mask=get_null_mask(array))


def map_entries(array: pa.MapArray, map_keys: _Converter, map_values: _Converter) -> pa.Array:
    entries = map_items(view_map_as_list(array), lambda items: items)
    keys, values = entries.values.flatten()
    return pa.MapArray.from_arrays(entries.offsets, map_keys(keys), map_values(values), mask=get_null_mask(array))
