"""Get the text of a field of any type."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from zephon_prep.schema.values import to_python_values


def extract_text(values: pa.Array) -> pa.Array:
    """Return a string or large_string array: strings as they are, and for other values their strings, one per line.

    A value that holds no string gives a null, so that it matches nothing. The keys of objects and maps are not text.
    """
    if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        return values
    if pa.types.is_dictionary(values.type):
        return extract_text(values.dictionary_decode())
    rows = (list(iter_strings(value)) for value in to_python_values(values))
    return create_string_array(["\n".join(strings) if strings else None for strings in rows])


def iter_strings(value: object) -> Iterator[str]:
    """Yield the strings in a value from `to_python_values`, depth first."""
    stack = [value]
    while stack:
        value = stack.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            stack += reversed(value.values())
        elif isinstance(value, list):
            stack += reversed(value)
        elif isinstance(value, tuple):  # a map's key and value
            stack.append(value[1])


def can_hold_strings(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return can_hold_strings(data_type.storage_type)
    if pa.types.is_dictionary(data_type):
        return can_hold_strings(data_type.value_type)
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return data_type in (pa.string(), pa.large_string(), pa.string_view()) or any(map(can_hold_strings, children))


def create_string_array(texts: list[str | None] | list[str]) -> pa.Array:
    """Return a large_string array, without the import of pandas that `pa.array` causes."""
    encoded = [(text or "").encode(errors="replace") for text in texts]  # JSON can hold a lone surrogate
    validity = np.packbits(np.array([text is not None for text in texts], np.bool_), bitorder="little")
    buffers = validity, np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded)
    return pa.Array.from_buffers(pa.large_string(), len(texts), list(map(pa.py_buffer, buffers)))
