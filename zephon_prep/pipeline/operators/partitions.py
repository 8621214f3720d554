"""Add the columns that come from a shard's Hive path."""

from contextlib import suppress

import pyarrow as pa

from zephon_prep.errors import DataError, quote_name
from zephon_prep.pipeline.filters.fields import create_text_array
from zephon_prep.pipeline.operators.base import Batch, Operator, TaskContext
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.schema.casts import BadValueError, cast_batch


class AddPartitionColumns(Operator):
    changes_schema = True

    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self._selection = self.recipe.create_selection()

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return bool(recipe.partition_columns)

    def apply(self, batch: Batch) -> list[Batch]:
        rows, location = batch.rows, batch.origin.shard
        partitions = self.context.shards[location].partitions or {}
        for name, type_name in self.recipe.partition_columns.items():
            if self._selection.columns and name not in self._selection.columns:
                continue
            array = pa.nulls(1, pa.string()) if (text := partitions[name]) is None else create_text_array([text])
            value = pa.RecordBatch.from_arrays([array.cast(type_name)], [name])
            try:
                value = cast_batch(value, self._selection).column(0)
            except BadValueError as error:
                raise DataError(f"{location}: the partition {error}. Correct the path or the --cast.") from None
            if (index := rows.schema.get_field_index(name)) < 0:
                rows = rows.append_column(name, pa.repeat(value[0], len(rows)))
                continue
            if (stored := _match_stored_column(rows.column(index), value)) is None:
                raise DataError(
                    f"{location} has a column {quote_name(name)} with other values than its path. Correct the file, "
                    "or name a directory below that partition as the source."
                )
            rows = rows.set_column(index, rows.field(index).with_type(stored.type), pa.repeat(stored[0], len(rows)))
        return [batch._replace(rows=rows)]


def _match_stored_column(column: pa.Array, value: pa.Array) -> pa.Array | None:
    """Return the one-element `value` in the type of `column`, or None if `column` holds another value."""
    if pa.types.is_null(column.type):
        return value
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        value = value.cast(column.type)
        if column.null_count == len(column) or column.drop_null().unique().equals(value):
            return value
    return None
