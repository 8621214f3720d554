"""Select rows from several parts.

Rows keep the schema in which they were decoded until their batch is formatted, because a null takes as much memory as a
value. Large rows are not copied until then either. View columns (see `column_views.py`) occur only in a plain batch,
and in a source of large rows that has no `target_schema`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from zephon_prep.errors import PrepError, RowLocation
from zephon_prep.formats.decoding import Rows
from zephon_prep.formats.litdata.token_blocks import TokenBlocks
from zephon_prep.reader.column_views import copy_views, create_capacity_error, has_small_rows, take_batch_rows
from zephon_prep.reader.order.hashing import IntArray
from zephon_prep.schema.values import to_python_rows


class RowSource(NamedTuple):
    rows: pa.RecordBatch | list[Any]
    target_schema: pa.Schema | None = None  # the dataset's, if it is wider than that of `rows`
    check_mapping: Callable[[], None] | None = None  # set for large rows, which may point into a mapped file


@dataclass(slots=True)
class RowSelection:
    """References to rows that have different schemas, or are too large to copy more than once."""

    sources: list[RowSource]
    locations: IntArray  # [row] -> (index in `sources`, index in that source)

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, rows: slice) -> RowSelection:
        return RowSelection(self.sources, self.locations[rows])

    def split(self) -> tuple[list[RowSource], IntArray]:
        """Return parts that hold only the selected rows, and each row's index in their concatenation."""
        order, parts = np.argsort(self.locations[:, 0], kind="stable"), []
        groups = np.split(self.locations[order], np.flatnonzero(np.diff(self.locations[order, 0])) + 1)
        for group in groups if len(self) else ():
            (rows, schema, check_mapping), indices = self.sources[group[0, 0]], group[:, 1]
            if check_mapping:
                check_mapping()
            if check_mapping and not has_small_rows(rows):
                parts += [RowSource(rows[index : index + 1], schema, check_mapping) for index in indices.tolist()]
            elif (np.diff(indices) == 1).all():
                parts.append(RowSource(rows[int(indices[0]) : int(indices[-1]) + 1], schema))
            else:
                parts.append(RowSource(_take_rows(rows, indices), schema))
        return parts, np.argsort(order)


def select_rows(parts: Sequence[Rows | RowSource]) -> RowSelection:
    """Return references to all rows of `parts`."""
    sources: list[RowSource] = []
    locations = []
    for part in parts:
        if isinstance(part, RowSelection):
            locations.append(part.locations + np.array([len(sources), 0]))
            sources += part.sources
        else:
            source = part if isinstance(part, RowSource) else RowSource(part)
            locations.append(_make_locations(len(sources), len(source.rows)))
            sources.append(source)
    return RowSelection(sources, np.concatenate(locations))


def gather_rows(parts: Sequence[Any], row_indices: IntArray, check_mapping: Callable[[], None] | None = None) -> Any:
    """Return rows `row_indices` of the concatenated `parts`. With `check_mapping`, they are large and not copied."""
    if isinstance(parts[0], TokenBlocks):
        return TokenBlocks.gather(parts, row_indices)
    if not check_mapping and have_same_schema(parts):
        return _take_rows(_concatenate(parts), row_indices)
    selection = select_rows(parts if check_mapping else list(map(copy_views, parts)))
    if check_mapping:
        selection.sources = [source._replace(check_mapping=check_mapping) for source in selection.sources]
    selection.locations = selection.locations[row_indices]
    return selection if any(source.check_mapping for source in selection.sources) else copy_rows(selection)


def have_same_schema(parts: Sequence[Rows]) -> bool:
    """Return whether `parts` are all lists, or all Arrow batches with one schema."""
    if all(isinstance(part, pa.RecordBatch) for part in parts):
        first, *others = (cast(pa.RecordBatch, part).schema for part in parts)
        return all(map(first.equals, others))
    return all(isinstance(part, list) for part in parts)


def copy_rows(rows: Rows) -> Rows:
    """Copy Arrow rows into one batch for each schema, so that the buffers of their sources can be freed."""
    if not isinstance(rows, RowSelection) or not len(rows):
        return copy_views(pa.concat_batches([rows])) if isinstance(rows, pa.RecordBatch) else rows
    parts, row_indices = rows.split()
    sources: list[RowSource] = []
    locations, offsets = np.empty((len(rows), 2), np.int64), np.cumsum([len(part.rows) for part in parts])
    remaining = list(zip(parts, np.split(np.argsort(row_indices), offsets[:-1]), strict=True))  # with rows' positions
    while remaining:
        first = remaining[0][0]
        group: list[tuple[RowSource, IntArray]] = []
        others: list[tuple[RowSource, IntArray]] = []
        for part, part_positions in remaining:
            has_same_schemas = have_same_schema([part.rows, first.rows]) and part.target_schema == first.target_schema
            (group if has_same_schemas else others).append((part, part_positions))
        positions, remaining = np.concatenate([part_positions for _, part_positions in group]), others
        merged = _concatenate([part.rows for part, _ in group], is_copy_required=True)
        locations[np.sort(positions)] = _make_locations(len(sources), len(merged))
        sources.append(RowSource(copy_views(_take_rows(merged, np.argsort(positions))), first.target_schema))
    return sources[0].rows if len(sources) == 1 and not sources[0].target_schema else RowSelection(sources, locations)


def materialize_rows(selection: RowSelection) -> list[Any]:
    """Return the rows, each with all fields of its own dataset."""
    (parts, row_indices), rows = selection.split(), []
    for part in parts:
        converted = part.rows if isinstance(part.rows, list) else to_python_rows(_widen_present_fields(part))
        nulls = dict.fromkeys(part.target_schema.names) if part.target_schema else None
        rows += [nulls | row for row in converted] if nulls else converted
    return [rows[index] for index in row_indices.tolist()]


def widen_rows(rows: Rows, empty_batch: pa.RecordBatch | None) -> Any:
    """Give Arrow rows one schema, which includes that of `empty_batch`. Beside Python rows they become Python rows."""
    if isinstance(rows, RowSelection) and any(source.check_mapping for source in rows.sources):
        rows = copy_rows(rows)
    if not isinstance(rows, RowSelection):
        return widen_batches([copy_views(rows)], empty_batch)[0] if isinstance(rows, pa.RecordBatch) else rows
    if not len(rows):
        return []
    parts, row_indices = rows.split()
    batches = [_widen_present_fields(part) for part in parts if not isinstance(part.rows, list)]
    if len(batches) == len(parts):
        return _take_rows(_concatenate(widen_batches(batches, empty_batch)), row_indices)
    widened = map(to_python_rows, batches if empty_batch is None else widen_batches(batches, empty_batch))
    merged = _concatenate([part.rows if isinstance(part.rows, list) else next(widened) for part in parts])
    return _take_rows(merged, row_indices)


def widen_batches(batches: list[pa.RecordBatch], empty_batch: pa.RecordBatch | None = None) -> list[pa.RecordBatch]:
    """Widen `batches` to their union with `empty_batch`, by the rules of `build`. Arrow's turn text into bytes."""
    all_batches = batches if empty_batch is None else [empty_batch, *batches]
    first = all_batches[0].schema
    if all(batch.schema.equals(first) for batch in batches):
        return batches
    from zephon_prep.schema import arrays, observations

    types = dict(zip(first.names, first.types, strict=True))
    if all(types.get(field.name) == field.type for batch in batches for field in batch.schema):
        return [arrays.conform_batch(batch, first) for batch in batches]
    union, location = observations.Schema(), RowLocation("some rows", 0)
    try:
        for batch in all_batches:
            union.add_all(arrays.observe_types(list(batch.schema), location), location)
            arrays.observe_values(union, batch, location)
    except observations.SchemaError as error:
        conflict = "".join(getattr(part, "shard", part) for part in error.without_remedy().args)
        raise PrepError(f'{conflict} Use batch_format="rows", or exclude the field with `columns`.') from None
    return [arrays.conform_batch(batch, union.to_arrow()) for batch in batches]


def make_empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _widen_present_fields(source: RowSource) -> pa.RecordBatch:
    batch: pa.RecordBatch = source.rows
    if not (schema := source.target_schema):
        return batch
    from zephon_prep.schema.arrays import conform_batch

    indices = sorted(index for index in map(schema.get_field_index, batch.schema.names) if index >= 0)
    return conform_batch(batch, pa.schema(map(schema.field, indices)))


def _make_locations(source_index: int, row_count: int) -> IntArray:
    return np.stack([np.full(row_count, source_index), np.arange(row_count)], axis=1)


def _concatenate(parts: Sequence[Any], is_copy_required: bool = False) -> Any:
    if isinstance(parts[0], list):
        return [row for part in parts for row in part]
    try:
        return parts[0] if len(parts) == 1 and not is_copy_required else pa.concat_batches(parts)
    except (pa.ArrowInvalid, pa.ArrowCapacityError) as error:
        raise create_capacity_error(str(error)) from None


def _take_rows(rows: Any, row_indices: IntArray) -> Any:
    if len(row_indices) == len(rows) and (row_indices[:-1] < row_indices[1:]).all():
        return rows
    if isinstance(rows, list):
        return [rows[index] for index in row_indices.tolist()]
    if not rows.num_columns:  # `take` would lose the row count
        return rows.slice(0, len(row_indices))
    return take_batch_rows(rows, row_indices)
