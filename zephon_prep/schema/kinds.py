"""The kinds of value that a field can hold, as strings, and the narrowest type that holds several without loss."""

import base64
from collections.abc import Collection
from contextlib import suppress
from functools import cache

import pyarrow as pa

from zephon_prep.schema.time_zones import are_same_zone

NULL, STRUCT, LIST, MAP = "null", "struct", "list", "map"
FIXED_LIST = "list:"  # followed by the length

# Traits of a field's values that rule out some of the types it might be widened to.
NEGATIVE, ABOVE_INT64, NOT_A_FLOAT = "!negative", "!above-int64", "!not-a-float"
BEYOND_NANOSECONDS = "!beyond-ns"  # may overflow in any finer unit
MICROSECONDS_AT_MOST = "!at-most-us"  # overflows in nanoseconds only

# Followed by a kind: the type of a field in a batch where it has no values. It applies if no batch has any.
DECLARED = "!declared:"
NEVER_NULL = "!never-null"  # the keys of maps, which need a type even if the declared ones differ

LABEL = "!label:"  # an application's own type, stored as a plain one; two different labels conflict
CLASS_NAMES = f"{LABEL}ClassLabel "  # followed by a field of the column, a NUL character, and its class names
METADATA = "!metadata:"  # followed by an entry of a shard's schema metadata, which affects no type

_TIME_UNITS = ["s", "ms", "us", "ns"]


class TypeConflictError(Exception):
    """No type holds both of the arguments, which are kinds or traits."""


def encode_schema(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def decode_schema(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(
        data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    ) and not pa.types.is_map(data_type)


def get_leaf_kind(data_type: pa.DataType) -> str:
    """Return the kind of `data_type`. Views and 64-bit offsets are normalized, since not every reader supports them."""
    if pa.types.is_large_string(data_type) or pa.types.is_string_view(data_type):
        return "string"
    if pa.types.is_large_binary(data_type) or pa.types.is_binary_view(data_type):
        return "binary"
    if isinstance(data_type, pa.JsonType):
        data_type = pa.json_()
    with suppress(ValueError):
        if pa.type_for_alias(str(data_type)) == data_type:
            return str(data_type)
    return "arrow:" + encode_schema(pa.schema([("", data_type)]))


@cache
def get_leaf_type(kind: str) -> pa.DataType:
    return decode_schema(kind[6:])[0].type if kind.startswith("arrow:") else pa.type_for_alias(kind)


def is_list_kind(kind: str) -> bool:
    return kind == LIST or kind.startswith(FIXED_LIST)


def is_container(kind: str) -> bool:
    return kind in (STRUCT, MAP) or is_list_kind(kind)


def encode_label(name: str, parameters: bytes) -> str:
    return f"{LABEL}{name} {parameters.decode(errors='replace')}".rstrip()


def describe_kind(kind: str) -> str:
    if kind.startswith(CLASS_NAMES):
        return "labelled with the class names " + kind.rpartition("\0")[2]
    if kind.startswith(LABEL):
        return kind.removeprefix(LABEL)
    descriptions = {
        STRUCT: "an object",
        MAP: "a map",
        get_leaf_kind(pa.json_()): "JSON (values with differing keys or types)",
        NEGATIVE: "negative",
        ABOVE_INT64: "too large for int64",
        NOT_A_FLOAT: "an integer that no float equals",
        BEYOND_NANOSECONDS: "too far from 1970 to count in nanoseconds",
        MICROSECONDS_AT_MOST: "too far from 1970 to count in nanoseconds",
    }
    return descriptions.get(kind) or ("a list" if is_list_kind(kind) else str(get_leaf_type(kind)))


def join_kinds(observed: Collection[str]) -> str:
    """Return the narrowest kind that holds all `observed` kinds and traits. Raises TypeConflictError."""
    kinds = [kind for kind in observed if kind != NULL and not kind.startswith("!")]
    labels: dict[str, str] = {}
    for label in (kind for kind in observed if kind.startswith(LABEL)):
        subject = label.rpartition("\0")[0] if label.startswith(CLASS_NAMES) else ""
        if labels.setdefault(subject, label) != label:
            raise TypeConflictError(labels[subject], label)
    if not kinds:
        declared = {kind.removeprefix(DECLARED) for kind in observed if kind.startswith(DECLARED)}
        return min(declared) if len(declared) == 1 or (declared and NEVER_NULL in observed) else NULL
    joined = kinds[0]
    for kind in kinds[1:]:
        if (wider := _join_pair(joined, kind)) is None:
            raise TypeConflictError(kinds[0], kind)
        joined = wider
    if is_container(joined):
        return joined
    data_type = get_leaf_type(joined)
    if pa.types.is_floating(data_type) and NOT_A_FLOAT in observed:
        float_kind = next(kind for kind in kinds if pa.types.is_floating(get_leaf_type(kind)))
        raise TypeConflictError(float_kind, NOT_A_FLOAT)
    if pa.types.is_integer(data_type) and ABOVE_INT64 in observed:
        if NEGATIVE in observed:
            raise TypeConflictError(NEGATIVE, ABOVE_INT64)
        return "uint64"
    for trait in (BEYOND_NANOSECONDS, MICROSECONDS_AT_MOST):
        if trait in observed:
            by_unit = {get_leaf_type(kind).unit: kind for kind in kinds}
            if len(by_unit) > 1 and (trait == BEYOND_NANOSECONDS or data_type.unit == "ns"):
                raise TypeConflictError(trait, by_unit[data_type.unit])
    return joined


def _join_pair(first: str, second: str) -> str | None:
    if first == second:
        return first
    if is_container(first) or is_container(second):
        return LIST if is_list_kind(first) and is_list_kind(second) else None
    pair = get_leaf_type(first), get_leaf_type(second)
    types = pa.types
    are_integers = all(map(types.is_integer, pair))
    if are_integers and types.is_signed_integer(pair[0]) != types.is_signed_integer(pair[1]):
        return "int64"
    if are_integers or all(map(types.is_floating, pair)):
        return get_leaf_kind(max(pair, key=lambda data_type: data_type.bit_width))
    if all(types.is_integer(data_type) or types.is_floating(data_type) for data_type in pair):
        return "double"
    if all(map(types.is_temporal, pair)):
        return _join_temporal(*pair)
    if all(isinstance(data_type, pa.FixedShapeTensorType) for data_type in pair):
        return _join_tensors(*pair)
    if all(types.is_boolean(data_type) or isinstance(data_type, pa.Bool8Type) for data_type in pair):
        return "bool"
    if all(types.is_binary(data_type) or types.is_fixed_size_binary(data_type) for data_type in pair):
        return "binary"
    if all(map(types.is_decimal, pair)):
        scale = max(data_type.scale for data_type in pair)
        digits = scale + max(data_type.precision - data_type.scale for data_type in pair)
        if digits <= 76:
            return get_leaf_kind((pa.decimal128 if digits <= 38 else pa.decimal256)(digits, scale))
    return None


def _join_temporal(*pair: pa.DataType) -> str | None:
    if all(map(pa.types.is_date, pair)):
        return get_leaf_kind(pa.date64())
    if not any(all(map(test, pair)) for test in (pa.types.is_duration, pa.types.is_time, pa.types.is_timestamp)):
        return None
    finest = max(pair, key=lambda data_type: _TIME_UNITS.index(data_type.unit))
    if not pa.types.is_timestamp(finest):
        return get_leaf_kind(finest)
    zones = [data_type.tz for data_type in pair]
    if not are_same_zone(*zones):
        return None
    return get_leaf_kind(pa.timestamp(finest.unit, min(zones, key=lambda zone: (zone != "UTC", zone or ""))))


def _join_tensors(*pair: pa.FixedShapeTensorType) -> str | None:
    """Items have no traits, so they widen only within one family of number types."""
    first, second = (replace_tensor_items(data_type, pa.int8()) for data_type in pair)
    if first != second:
        return None
    items = [data_type.value_type for data_type in pair]
    if items[0] == items[1]:
        return min(map(get_leaf_kind, pair))
    families = (pa.types.is_floating, pa.types.is_signed_integer, pa.types.is_unsigned_integer)
    if any(all(map(test, items)) for test in families):
        return get_leaf_kind(max(pair, key=lambda data_type: data_type.value_type.bit_width))
    return None


def replace_tensor_items(tensor: pa.FixedShapeTensorType, item_type: pa.DataType) -> pa.FixedShapeTensorType:
    return pa.fixed_shape_tensor(item_type, tensor.shape, tensor.dim_names, tensor.permutation)
