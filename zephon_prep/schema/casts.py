"""--columns and --cast, applied to Arrow batches and to single values.

A cast to text or to an integer type is exact or fails; a cast to a float type rounds.
"""

import base64
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from zephon_prep.errors import DataError, quote_name
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.observations import Path, Step, format_path
from zephon_prep.schema.values import to_python_values

TEXT_TARGETS = ("string", "json")
STRUCT_TARGET = "struct"  # converts no value: it keeps objects with differing keys from becoming JSON
_NUMBER = re.compile(r"\s*[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,9})?|nan|inf|infinity)\s*", re.IGNORECASE)


class BadValueError(ValueError):
    """The reason why one row cannot be kept. It never quotes the row, which may hold excluded columns."""


@dataclass(frozen=True)
class FloatLiteral:
    """A JSON number whose text does not round-trip through a float, such as 1.10."""

    text: str


class _FloatLiteralError(Exception):
    """The JSON encoder met a FloatLiteral, which it cannot write verbatim."""


class Selection:
    """Which top-level fields are kept, and which fields are cast to what."""

    def __init__(
        self,
        columns: Sequence[str] | None = None,
        casts: Mapping[str, str] | None = None,
        exact_values: bool = False,
        json_fields: Sequence[Path] = (),
        required_field: str | None = None,
        template_fields: Sequence[Path] = (),
    ) -> None:
        self.exact_values, self.json_fields = exact_values, frozenset(json_fields)
        self.required_field = required_field  # a row in which it is null or absent is a bad row
        self.template_fields = template_fields  # those of `json_fields` that are JSON in typed shards too
        self.columns = list(columns) if columns else None
        self.casts = {name.replace("[].", "."): target for name, target in (casts or {}).items()}
        self.value_casts = [name for name, target in self.casts.items() if target != STRUCT_TARGET]
        self.get_target = cache(self._find_target)

    def check_letter_case(self, names: Collection[str], shard: str) -> None:
        """Raise DataError if `shard`, whose columns are `names`, has a selected column only in another letter case."""
        if not self.exact_values or not self.columns:
            return
        unselected = {name.casefold(): name for name in names if name not in self.columns}
        for name in self.columns:
            if name not in names and (variant := unselected.get(name.casefold())):
                raise DataError(
                    f"{shard} has no column {quote_name(name)}, but has {quote_name(variant)}, which differs only in "
                    "letter case. Give the column one name in all shards, and select it by that name."
                )

    def is_padded(self, path: Path) -> bool:
        """Return whether `--cast FIELD=struct` names `path` or a field above it."""
        names = (format_path(path[:length]) for length in range(1, len(path) + 1))
        return STRUCT_TARGET in self.casts.values() and any(self.casts.get(name) == STRUCT_TARGET for name in names)

    def _find_target(self, path: Path) -> str | None:
        """Return the type that `path` is cast to. A numeric cast of a list applies to its items."""
        target = self.casts.get(format_path(path)) if self.casts else None
        if target == STRUCT_TARGET:
            return None
        if target is None and path[-1] == Step.ITEM and (outer := self.get_target(path[:-1])) not in TEXT_TARGETS:
            return outer
        return target


def get_target_kind(target: str) -> str:
    return "string" if target in TEXT_TARGETS else str(pa.type_for_alias(target))


def cast_batch(batch: pa.RecordBatch, selection: Selection) -> pa.RecordBatch:
    """Apply the casts of `selection` to `batch`. Raises BadValueError."""
    if not selection.value_casts or not batch.num_columns:
        return batch
    columns = [_cast_array(column, (name,), selection) for name, column in arrays.iter_members(batch)]
    if selection.exact_values:  # a column that keeps its type keeps its extension label
        pairs = zip(batch.schema, columns, strict=True)
        fields = [field if field.type == column.type else pa.field(field.name, column.type) for field, column in pairs]
        return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _cast_array(array: pa.Array, path: Path, selection: Selection) -> pa.Array:
    target = selection.get_target(path)
    if target is None and not any(name.startswith(format_path(path).removesuffix("[]")) for name in selection.casts):
        return array
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if isinstance(array.type, pa.ExtensionType) and selection.exact_values:
        array = array.storage
    if isinstance(array.type, pa.FixedShapeTensorType):
        if target not in TEXT_TARGETS:
            storage = _cast_array(array.storage, path, selection)
            return kinds.replace_tensor_items(array.type, storage.type.value_type).wrap_array(storage)
        if selection.exact_values:
            tensors = (None if tensor is None else tensor.tolist() for tensor in to_python_values(array))
            return pa.array([cast_value(tensor, target, path) for tensor in tensors], pa.string())
    if kinds.is_list(array.type) and target not in TEXT_TARGETS:
        return arrays.map_items(array, lambda items: _cast_array(items, (*path, Step.ITEM), selection))
    if target is not None and selection.exact_values and _has_json_type(array.type):
        return _cast_json_values(array, target, path)
    if target is not None:
        return _cast_values(array, target, path)
    if isinstance(array, pa.MapArray):
        return arrays.map_entries(
            array,
            lambda keys: _cast_array(keys, (*path, Step.MAP_KEY), selection),
            lambda values: _cast_array(values, (*path, Step.MAP_VALUE), selection),
        )
    if isinstance(array, pa.StructArray) and array.type.num_fields:
        members = [_cast_array(member, (*path, name), selection) for name, member in arrays.iter_members(array)]
        return pa.StructArray.from_arrays(members, array.type.names, mask=arrays.get_null_mask(array))
    return array


def _has_json_type(data_type: pa.DataType) -> bool:
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return isinstance(data_type, pa.JsonType) or any(map(_has_json_type, children))


def _cast_json_values(array: pa.Array, target: str, path: Path) -> pa.Array:
    """Cast the values that the JSON type encodes, and not their text, as for a JSONL source."""
    data_type = kinds.get_leaf_type(get_target_kind(target))
    if isinstance(array.type, pa.JsonType) and target == "json":
        return array.storage.cast(data_type)
    values = to_python_values(array)
    if isinstance(array.type, pa.JsonType) and target == "string":  # numbers stay as they were written
        pairs = zip(values, array.storage.to_pylist(), strict=True)
        values = [value if value is None or type(value) is str else text for value, text in pairs]
    try:
        return pa.array([cast_value(value, target, path) for value in values], data_type)
    except UnicodeEncodeError:  # a lone surrogate
        raise _create_cast_error(path, target) from None


def _cast_values(array: pa.Array, target: str, path: Path) -> pa.Array:
    data_type = kinds.get_leaf_type(get_target_kind(target))
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    if isinstance(array.type, pa.JsonType) and target in TEXT_TARGETS:
        return array.storage.cast(data_type)
    is_numeric = isinstance(array, pa.IntegerArray | pa.FloatArray | pa.DoubleArray) and target not in TEXT_TARGETS
    if is_numeric:
        (low, high), (minimum, maximum) = arrays.compute_bounds(array), _get_type_limits(target)
        is_numeric = minimum <= low and high <= maximum
    is_text_cast = target == "string" and isinstance(array, pa.StringArray | pa.LargeStringArray | pa.IntegerArray)
    if is_numeric or is_text_cast:  # where Arrow's cast is known to equal `cast_value`
        with suppress(pa.ArrowInvalid):
            return array.cast(data_type)
    if pa.types.is_temporal(array.type) and getattr(array.type, "unit", None) == "ns" and target == "string":
        return array.cast(data_type)  # Python's times stop at microseconds
    try:
        if "time64[ns]" in str(array.type):
            raise ValueError
        values = array.to_pylist()
    except ValueError, OverflowError:
        raise _create_cast_error(path, target) from None
    return pa.array([cast_value(value, target, path) for value in values], data_type)


def _create_cast_error(path: Path, target: str) -> BadValueError:
    return BadValueError(f"field {quote_name(format_path(path))} holds a value that cannot be cast to {target}")


def cast_value(value: Any, target: str, path: Path) -> Any:
    if value is None:
        return None
    try:
        if target == "string" and isinstance(value, bytes):
            return value.decode()
        if target == "string" and not isinstance(value, dict | list | tuple | bool | float | FloatLiteral):
            return _to_text(value)
        if target in TEXT_TARGETS:
            return _to_json(value)
        return _to_number(value.text if isinstance(value, FloatLiteral) else value, target)
    except ValueError, TypeError, ArithmeticError:
        raise _create_cast_error(path, target) from None


@cache
def _get_type_limits(target: str) -> tuple[float, float]:
    if target.startswith("float"):
        return float(np.finfo(target).min), float(np.finfo(target).max)
    return np.iinfo(target).min, np.iinfo(target).max


def _to_text(value: Any) -> str:
    if isinstance(value, FloatLiteral):
        raise _FloatLiteralError
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_to_text).encode


def _to_json(value: Any) -> str:
    if isinstance(value, FloatLiteral):
        return value.text
    try:
        return _encode_json(value)
    except _FloatLiteralError:
        if isinstance(value, dict):
            return "{" + ",".join(f"{_encode_json(key)}:{_to_json(member)}" for key, member in value.items()) + "}"
        return "[" + ",".join(map(_to_json, value)) + "]"


def _to_number(value: Any, target: str) -> int | float:
    if isinstance(value, bytes) or (isinstance(value, str) and not _NUMBER.fullmatch(value)):
        raise ValueError
    exact = Decimal(value)
    if target.startswith("float"):
        with np.errstate(over="ignore"):
            rounded = float(np.dtype(target).type(float(exact)))
        if exact.is_finite() and math.isinf(rounded):
            raise ValueError
        return rounded
    low, high = _get_type_limits(target)
    if not low <= exact <= high or exact != int(exact):
        raise ValueError
    return int(exact)
