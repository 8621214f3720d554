"""Tell an absent key of a nested object from a null value. Arrow's parser gives a null for both."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.schema import arrays
from zephon_prep.schema.observations import Path, Step

type _Member = tuple[str, bool, Any]  # an object's key, whether it is required, and the type that decodes its value

_PRECEDES_ONLY_CLOSING_QUOTE = ~np.isin(np.arange(256), list(b"\\{[,: \t\r\n"))


def has_all_keys(batch: pa.RecordBatch, data: memoryview, is_padded: Callable[[Path], bool]) -> bool:
    """Return whether each null in the nested objects of `batch` is written in `data`; False if that is unknown.

    If `batch` has objects, it must have every field of `data`.
    """

    def create_type(array: pa.Array, path: Path) -> Any:
        """Return a type that requires the keys that have nulls, or None if there are none."""
        if isinstance(array, pa.ListArray):
            item_type = create_type(array.flatten(), (*path, Step.ITEM))
            return item_type and list[item_type] | None  # type: ignore[valid-type]
        if not isinstance(array, pa.StructArray):
            return None
        members = []
        for key, member in arrays.iter_members(array):
            is_required = bool(path) and member.null_count > array.null_count and not is_padded(path)
            if (member_type := create_type(member, (*path, key))) or is_required:
                members.append((key, is_required, member_type or msgspec.Raw))
        return _define_struct(tuple(members)) | None if members else None

    if not any(data_type.num_fields for data_type in batch.schema.types):
        return True
    try:
        rows = batch.to_struct_array()
        if (row_type := create_type(rows, ())) and _count_certain_keys(data) != _count_members(rows):
            msgspec.json.Decoder(row_type).decode_lines(data)
    except ValueError, RecursionError:  # also for a key that a Struct cannot have, such as one with a quote
        return False
    return True


def _count_members(array: pa.Array) -> int:
    """Return how many keys the objects in `array` have if none is absent."""
    if isinstance(array, pa.StructArray):
        return int((len(array) - array.null_count) * array.type.num_fields + sum(map(_count_members, array.flatten())))
    return _count_members(array.flatten()) if isinstance(array, pa.ListArray) else 0


def _count_certain_keys(data: memoryview) -> int:
    """Return a lower bound on the keys in `data`: the colons after a quote that can only be the end of a string."""
    text = np.frombuffer(data, np.uint8)
    colons = np.flatnonzero(text == ord(":"))
    return int(np.count_nonzero((text[colons - 1] == ord('"')) & _PRECEDES_ONLY_CLOSING_QUOTE[text[colons - 2]]))


@lru_cache(256)
def _define_struct(members: tuple[_Member, ...]) -> Any:
    keys = {f"field_{index}": key for index, (key, _, _) in enumerate(members)}
    fields: list[Any] = [
        (name, member_type) if is_required else (name, member_type, None)
        for name, (_, is_required, member_type) in zip(keys, members, strict=True)
    ]
    return msgspec.defstruct("Members", fields, rename=keys, kw_only=True, gc=False)
