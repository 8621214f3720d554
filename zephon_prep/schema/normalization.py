"""Rewrite the Arrow types that are stored in another form, and reject those that no reader can return."""

import json
import math
import pickletools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.errors import DataError, quote_name
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.casts import BadValueError
from zephon_prep.schema.observations import format_cast_flag
from zephon_prep.schema.time_zones import load_zone, normalize_zone_name
from zephon_prep.schema.values import from_numpy, view_values

# How `export` writes an interval, for which Parquet has no exact type.
OPAQUE_INTERVAL = pa.opaque(pa.binary(16), "month_day_nano_interval", "zephon-prep")
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_DATASETS_TENSORS = tuple(f"datasets.features.features.Array{rank}DExtensionType" for rank in range(2, 6))


def check_types(fields: Iterable[pa.Field], source: str, allow_unions: bool = False) -> None:
    """Raise DataError if a field holds a type that has no Python value."""
    for field in fields:
        for data_type in (nested.type for nested in _iter_nested_fields(field)):
            remedy = "Exclude it with --columns."
            if pa.types.is_union(data_type) and not allow_unions:
                reason = "a union type"
                remedy = (
                    f"Keep it as text with {format_cast_flag((field.name,), 'json')}, or exclude it with --columns."
                )
            elif pa.types.is_interval(data_type) and data_type != pa.month_day_nano_interval():
                reason = f"the type {data_type}"
            elif pa.types.is_timestamp(data_type) and data_type.tz and not load_zone(data_type.tz):
                reason = f"the unknown time zone {quote_name(data_type.tz)}"
            else:
                continue
            raise DataError(
                f"field {quote_name(field.name)} of {source} has {reason}, which is unsupported.", f" {remedy}"
            )


def needs_normalization(field: pa.Field) -> bool:
    return any(
        pa.types.is_run_end_encoded(nested.type)
        or nested.type == OPAQUE_INTERVAL
        or _has_irregular_zone(nested.type)
        or _find_tensor_shape(nested)
        for nested in _iter_nested_fields(field)
    )


def normalize_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decode run-end encoding and exported intervals, respell time zones, and give all tensors Arrow's tensor type.

    Raises BadValueError for a tensor that does not have its declared shape.
    """
    if not batch.num_columns:
        return batch
    columns, fields = _normalize_members(batch.columns, batch.schema, None)
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def _normalize_members(
    members: list[pa.Array], fields: Iterable[pa.Field], column_name: str | None
) -> tuple[list[pa.Array], list[pa.Field]]:
    new_members, new_fields = [], []
    for member, field in zip(members, fields, strict=True):
        new_members.append(normalized := _normalize_array(member, field, column_name or field.name))
        new_fields.append(field if normalized is member else pa.field(field.name, normalized.type))
    return new_members, new_fields


def _normalize_array(array: pa.Array, field: pa.Field, column_name: str) -> pa.Array:
    if not needs_normalization(field):
        return array

    def normalize_child(child: pa.Array, child_field: pa.Field | None = None) -> pa.Array:
        return _normalize_array(child, child_field or pa.field("", child.type), column_name)

    data_type = array.type
    if shape := _find_tensor_shape(field):
        return _convert_tensors(getattr(array, "storage", array), shape, column_name)
    if data_type == OPAQUE_INTERVAL:
        return array.storage.view(pa.month_day_nano_interval())
    if isinstance(array, pa.ExtensionArray):
        return normalize_child(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return normalize_child(array.dictionary).take(array.indices)
    if isinstance(array, pa.RunEndEncodedArray):  # Arrow's own decoder lacks several value types
        positions = np.arange(array.offset, array.offset + len(array))
        indices = np.searchsorted(view_values(array.run_ends), positions, "right")
        return normalize_child(array.values).take(from_numpy(indices))
    if isinstance(array, pa.StructArray):
        members, fields = _normalize_members(array.flatten(), data_type, column_name)
        return pa.StructArray.from_arrays(members, fields=fields, mask=arrays.get_null_mask(array))
    if isinstance(array, pa.MapArray):
        return arrays.map_entries(array, normalize_child, lambda values: normalize_child(values, data_type.item_field))
    if kinds.is_list(data_type):
        return arrays.map_items(array, lambda items: normalize_child(items, data_type.value_field))
    if _has_irregular_zone(data_type):
        return array.view(pa.timestamp(data_type.unit, normalize_zone_name(data_type.tz)))
    return array


def _iter_nested_fields(field: pa.Field) -> Iterator[pa.Field]:
    yield field
    data_type = field.type
    if isinstance(data_type, pa.BaseExtensionType):
        yield from _iter_nested_fields(pa.field("", data_type.storage_type))
    elif pa.types.is_dictionary(data_type):
        yield from _iter_nested_fields(pa.field("", data_type.value_type))
    for index in range(data_type.num_fields):
        yield from _iter_nested_fields(data_type.field(index))


def _has_irregular_zone(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) and data_type.tz and normalize_zone_name(data_type.tz) != data_type.tz)


def _find_tensor_shape(field: pa.Field) -> list[int] | None:
    """Return the fixed shape that Ray Data or datasets declares, whether or not this process has imported them."""
    if isinstance(data_type := field.type, pa.ExtensionType):
        name, parameters = data_type.extension_name, data_type.__arrow_ext_serialize__()
        data_type = data_type.storage_type
    else:
        metadata = field.metadata or {}
        name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace")
        parameters = metadata.get(b"ARROW:extension:metadata", b"")
    if name not in _RAY_TENSORS + _DATASETS_TENSORS or not kinds.is_list(data_type):
        return None
    try:
        if parameters.startswith(b"\x80"):  # Ray 2.49 to 2.54 pickled the tuple; it is only disassembled here
            return [value for code, value, _ in pickletools.genops(parameters) if code.name.startswith("BININT")]  # type: ignore[misc]
        shape = json.loads(parameters) if name in _RAY_TENSORS else json.loads(parameters)[0]
        return list(shape) if all(type(length) is int and length >= 0 for length in shape) else None
    except ValueError, TypeError, LookupError:
        return None


def _convert_tensors(lists: pa.Array, shape: list[int], column_name: str) -> pa.Array:
    """Convert lists that are either flat or nested once for each dimension."""
    is_nested = kinds.is_list(lists.type.value_type)
    items = lists
    for depth, length in enumerate(shape if is_nested else [math.prod(shape)]):
        if not kinds.is_list(items.type):
            raise DataError(f"field {quote_name(column_name)} has fewer dimensions than its declared shape {shape}.")
        has_values = items.null_count < len(items)
        if (depth and items.null_count) or (
            has_values and arrays.compute_bounds(pc.list_value_length(items)) != (length, length)
        ):
            raise BadValueError(f"field {quote_name(column_name)} holds a tensor whose shape is not {shape}")
        items = items.flatten()
    tensor_type = pa.fixed_shape_tensor(items.type, shape)
    return tensor_type.wrap_array(arrays.map_items(lists, lambda _: items, tensor_type.storage_type))
