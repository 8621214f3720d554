"""Reorder Arrow rows without copying their long values.

A shuffle moves each row four times: its window and its slab are each concatenated and permuted. A column of long
strings or bytes is therefore cast to Arrow's view type, in which a value is a 16-byte reference to its decoded block.
Python rows are made directly from the views. For other batch formats, `copy_views` restores the types.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
import pyarrow as pa

from zephon_prep.errors import PrepError, quote_name
from zephon_prep.reader.order.hashing import IntArray
from zephon_prep.schema.values import from_numpy, view_values

MIN_VIEW_BYTES = 512  # the mean size of a column's values, below which copying is faster
MIN_LONG_LIST_ITEMS = 64
MAX_SMALL_ROW_BYTES = 4096
MAX_COLUMN_BYTES = 2**31 - 1  # offsets have 32 bits
_VIEW_TYPES = {pa.string().id: pa.string_view(), pa.binary().id: pa.binary_view()}  # by type id
_STORED_TYPES = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_VIEW_ENTRY = pa.binary(16)


def create_views(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Cast the columns of long strings or bytes to views. `batches` have one schema."""
    table = pa.Table.from_batches(batches)
    min_size = MIN_VIEW_BYTES * len(table)
    for index, field in enumerate(table.schema if 0 < min_size <= table.get_total_buffer_size() else ()):
        if field.type.id in _VIEW_TYPES and table.column(index).get_total_buffer_size() >= min_size:
            table = _cast_column(table, index, _VIEW_TYPES)
    return batches if table.schema.equals(batches[0].schema) else table.to_batches()


def has_views(rows: object) -> bool:
    return isinstance(rows, pa.RecordBatch) and any(data_type.id in _STORED_TYPES for data_type in rows.schema.types)


def copy_views[T](rows: T) -> T:
    """Copy the values of each view column into a column of its stored type. Rows of other kinds are unchanged."""
    batch: pa.RecordBatch = rows
    for index, data_type in enumerate(batch.schema.types if isinstance(rows, pa.RecordBatch) else ()):
        if data_type.id in _STORED_TYPES:
            if (size := _count_value_bytes(batch.column(index))) > MAX_COLUMN_BYTES:  # Arrow's cast would overflow
                raise create_capacity_error(f"field {quote_name(batch.schema.names[index])} has {size:,} bytes")
            batch = _cast_column(batch, index, _STORED_TYPES)
    return cast(T, batch)


def has_small_rows(batch: pa.RecordBatch) -> bool:
    """Return whether the rows are cheap to copy: their long values, if any, are in view columns."""
    size = sum(column.get_total_buffer_size() for column in batch.columns if column.type.id not in _STORED_TYPES)
    return bool(size <= MAX_SMALL_ROW_BYTES * len(batch))


def take_batch_rows(batch: pa.RecordBatch, row_indices: IntArray) -> pa.RecordBatch:
    """As Arrow's `take`, which does not support views, and which copies a list one item at a time."""
    indices, columns = from_numpy(row_indices), {}
    for index, data_type in enumerate(batch.schema.types):
        if data_type.id in _STORED_TYPES:
            columns[index] = _take_views(batch.column(index), indices)
        elif pa.types.is_list(data_type) and _has_long_lists(column := batch.column(index)):
            columns[index] = _take_long_lists(column, row_indices)
    others = batch.select([index for index in range(batch.num_columns) if index not in columns]) if columns else batch
    taken = others.take(indices)
    if not columns:
        return taken
    other_columns = iter(taken.columns)
    arrays = [columns[index] if index in columns else next(other_columns) for index in range(batch.num_columns)]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


def create_capacity_error(reason: str) -> PrepError:
    return PrepError(f"these rows are too large for one Arrow batch ({reason}). Use smaller batches.")


def _count_value_bytes(column: pa.Array) -> int:
    entries = np.frombuffer(column.buffers()[1] or b"", np.int32).reshape(-1, 4)  # each starts with its value's length
    return int(entries[column.offset : column.offset + len(column), 0].sum(dtype=np.int64))


def _cast_column(rows: pa.RecordBatch | pa.Table, index: int, types: Mapping[int, pa.DataType]) -> pa.RecordBatch:
    field = rows.schema.field(index)
    column = rows.column(index).cast(types[field.type.id])
    return rows.set_column(index, field.with_type(column.type), column)


def _take_views(column: pa.Array, indices: pa.Array) -> pa.Array:
    validity, entries, *blocks = column.buffers()
    taken = pa.Array.from_buffers(_VIEW_ENTRY, len(column), [validity, entries], offset=column.offset).take(indices)
    return pa.Array.from_buffers(column.type, len(taken), [*taken.buffers(), *blocks])


def _has_long_lists(column: pa.ListArray) -> bool:
    if column.null_count or not pa.types.is_primitive(column.type.value_type) or not len(column):
        return False
    offsets = view_values(column.offsets)
    return bool(offsets[-1] - offsets[0] >= MIN_LONG_LIST_ITEMS * len(column))


def _take_long_lists(column: pa.ListArray, row_indices: IntArray) -> pa.ListArray:
    offsets = view_values(column.offsets)
    starts, lengths = offsets[row_indices], np.diff(offsets)[row_indices]
    items = pa.ListViewArray.from_arrays(from_numpy(starts), from_numpy(lengths), column.values).flatten()
    taken_offsets = from_numpy(np.append(0, lengths.cumsum()).astype(np.int32))
    return pa.ListArray.from_arrays(taken_offsets, items, column.type)
