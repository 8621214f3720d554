"""The field names and types that litdata's index declares."""

from typing import Any

import pyarrow as pa

from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.pytree import get_top_level_keys

_SCALARS = {
    "int": pa.int64(),
    "float": pa.float64(),
    "str": pa.string(),
    "bool": pa.bool_(),
    "bytes": pa.binary(),
    "null": pa.null(),
}


def get_field_names(layout: Layout) -> list[Any]:
    """Return the first row's keys from `data_spec`, then those of later rows from `types`, if present."""
    keys = get_top_level_keys(layout.data_spec) if layout.data_spec else None
    return [] if keys is None else list(dict.fromkeys([*keys, *(layout.types or ())]))


def get_declared_schema(layout: Layout) -> pa.Schema | None:
    """Return None if a field is an array, or the index does not specify its type."""
    try:
        return pa.schema([(name, _get_arrow_type(layout.types[name])) for name in get_field_names(layout)]) or None
    except LookupError, TypeError, ValueError, AttributeError:
        return None


def _get_arrow_type(declared: Any) -> pa.DataType:
    kind = declared if isinstance(declared, str) else declared["type"]
    if kind == "struct":
        return pa.struct([(name, _get_arrow_type(member)) for name, member in declared["fields"].items()])
    return pa.list_(_get_arrow_type(declared["value"])) if kind == "list" else _SCALARS[kind]
