"""Fields of the JSON type in Python rows. The pytree layout stores them as strings, and has them only in objects."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from zephon_prep.formats.decoding import EncodedRow
from zephon_prep.schema.values import decode_json_text

type JsonLeaves = dict[str, JsonLeaves]  # the keys that lead to JSON fields, which have no further keys


def find_json_leaves(fields: Iterable[pa.Field]) -> JsonLeaves:
    leaves: JsonLeaves = {}
    for field in fields:
        below = find_json_leaves(field.type) if pa.types.is_struct(field.type) else {}
        if below or isinstance(field.type, pa.JsonType):
            leaves[field.name] = below
    return leaves


def decode_leaves(row: Any, leaves: JsonLeaves) -> Any:
    return _convert_leaves(row() if type(row) is EncodedRow else row, leaves, decode_json_text)


def encode_leaves(row: Any, leaves: JsonLeaves) -> Any:
    return _convert_leaves(row, leaves, json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode)


def restore_json_type(array: pa.Array, leaves: JsonLeaves) -> pa.Array:
    """Give the JSON type to the strings at `leaves` of `array`."""
    if not leaves:
        return array.cast(pa.string()).cast(pa.json_())
    if not isinstance(array, pa.StructArray):
        return array
    pairs = zip(array.type.names, array.flatten(), strict=True)
    members = [restore_json_type(member, leaves[name]) if name in leaves else member for name, member in pairs]
    return pa.StructArray.from_arrays(members, array.type.names, mask=array.is_null())


def _convert_leaves(value: Any, leaves: JsonLeaves, convert: Callable[[Any], Any]) -> Any:
    if not leaves:
        return None if value is None else convert(value)
    if not isinstance(value, dict):
        return value
    return value | {key: _convert_leaves(value[key], below, convert) for key, below in leaves.items() if key in value}
