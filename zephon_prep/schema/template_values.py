"""Convert Arrow values to the plain JSON values that a chat template takes."""

import json
from collections.abc import Collection
from itertools import accumulate, pairwise, repeat
from typing import Any

import pyarrow as pa

from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.observations import Path, Step
from zephon_prep.schema.values import to_python_values


def to_json_values(array: pa.Array) -> list[Any]:
    """Return plain JSON values, which are safe in a template, without the null members that pad structs."""
    data_type = array.type
    if pa.types.is_dictionary(data_type):
        return to_json_values(array.dictionary_decode())
    if pa.types.is_struct(data_type):
        members = array.flatten()
        rows = zip(*map(to_json_values, members), strict=True) if members else repeat((), len(array))
        values: list[Any] = list(map(dict, map(zip, repeat(data_type.names), rows)))
        if any(member.null_count for member in members):
            values = [{name: value for name, value in row.items() if value is not None} for row in values]
    elif pa.types.is_map(data_type):
        keys, items = to_json_values(array.keys), to_json_values(array.items)
        spans = pairwise(array.offsets.to_pylist())
        values = [dict(zip(keys[start:stop], items[start:stop], strict=True)) for start, stop in spans]
    elif data_type.num_fields and not isinstance(data_type, pa.BaseExtensionType):
        items, lengths = to_json_values(array.flatten()), array.value_lengths().to_pylist()
        values = [items[start:stop] for start, stop in pairwise(accumulate((n or 0 for n in lengths), initial=0))]
    elif isinstance(data_type, pa.JsonType) or pa.types.is_string(data_type):
        return to_python_values(array)
    else:
        return [value if isinstance(value, int | float | None) else str(value) for value in to_python_values(array)]
    if array.null_count:
        return [value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)]
    return values


def encode_json_fields(batch: pa.RecordBatch, paths: Collection[Path]) -> pa.RecordBatch:
    """Give the fields at `paths` the JSON type that they have in a JSONL shard. `to_json_values` is unaffected."""
    for index, name in enumerate(batch.schema.names):
        if any(path[0] == name for path in paths):
            batch = batch.set_column(index, name, _encode_array(batch.column(index), (name,), paths))
    return batch


def _encode_array(array: pa.Array, path: Path, paths: Collection[Path]) -> pa.Array:
    if isinstance(array.type, pa.JsonType) or not any(other[: len(path)] == path for other in paths):
        return array
    if path in paths:
        texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in to_json_values(array)]
        return pa.json_().wrap_array(pa.array(texts, pa.string()))
    if kinds.is_list(array.type):
        return arrays.map_items(array, lambda items: _encode_array(items, (*path, Step.ITEM), paths))
    if isinstance(array, pa.StructArray) and array.type.num_fields:
        members = [_encode_array(member, (*path, name), paths) for name, member in arrays.iter_members(array)]
        return pa.StructArray.from_arrays(members, array.type.names, mask=arrays.get_null_mask(array))
    return array
