"""--drop: remove the rows that a list names."""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from zephon_prep.catalog.accounting import DROP
from zephon_prep.errors import PrepError, quote_name
from zephon_prep.pipeline.filters.fields import FieldPath, read_field
from zephon_prep.pipeline.filters.value_sets import find_members
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.schema.values import to_python_values


class DropListedRows(Operator):
    """Keeps no sample of the rows that it removes."""

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        filters = context.resources.filters
        assert filters
        pairs = zip(filters.settings.drop_lists, filters.broadcasts, strict=True)
        self._value_sets = {path: broadcast.load(context.directory) for (path, _), broadcast in pairs}

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.filters and recipe.filters.drop_lists)

    def apply(self, batch: Batch) -> list[Batch]:
        is_kept = np.ones(len(batch.rows), bool)
        for path, value_set in self._value_sets.items():
            try:
                indices, texts = _list_texts(read_field(batch.rows, path[:1]), path[1:])
            except TypeError as error:
                raise PrepError(
                    f"--drop {quote_name('.'.join(path))} failed on {batch.origin.shard}: {error}."
                ) from None
            is_kept[np.array(indices, np.intp)[find_members(value_set, texts)]] = False
        rows = self.context.removals.remove_rows(batch.rows, is_kept, DROP, batch.origin.shard, is_sampled=False)
        return [batch._replace(rows=rows)] if is_kept.any() else []


def _list_texts(column: pa.Array, keys: FieldPath) -> tuple[list[int], list[str]]:
    """Return the texts by which a list can name the values at `keys`, and the row index of each."""
    values = to_python_values(column)
    if pa.types.is_string(column.type) and not (keys or column.null_count):
        return list(range(len(values))), values
    pairs = [(index, text) for index, value in enumerate(values) for text in _format_value(value, keys)]
    return [index for index, _ in pairs], [text for _, text in pairs]


def _format_value(value: Any, keys: FieldPath) -> Iterator[str]:
    match value:
        case list():
            for item in value:
                yield from _format_value(item, keys)
        case dict() if keys:
            yield from _format_value(value.get(keys[0]), keys[1:])
        case (key, member) if keys:  # an entry of a map
            yield from _format_value(member if key == keys[0] else None, keys[1:])
        case _ if keys or value is None:
            return
        case dict() | tuple():
            raise TypeError("the field holds objects. Name one of their keys, as in author.name")
        case bool():
            yield from (str(value), str(value).lower())
        case int() | float() if value % 1 == 0:
            yield from (str(int(value)), f"{int(value)}.0")  # pandas writes a column with nulls as floats
        case bytes():
            yield from (value.hex(), value.decode(errors="replace"))
            if len(value) == 16:
                yield str(UUID(bytes=value))
        case _:
            yield str(value)
