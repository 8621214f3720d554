"""Observe the types that earlier operators returned, and conform each batch to their union."""

from collections.abc import Iterator

import pyarrow as pa

from zephon_prep.errors import DataError, PrepError, RowLocation, quote_name
from zephon_prep.pipeline.operators.base import Batch, Operator
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.batch_observer import BatchObserver
from zephon_prep.schema.casts import BadValueError
from zephon_prep.schema.json_shapes import encode_key_set
from zephon_prep.schema.metadata import is_schema_entry
from zephon_prep.schema.normalization import check_types, needs_normalization, normalize_batch
from zephon_prep.schema.observations import Path, Schema, SchemaError, format_path

_OUTPUT_KEYS = "!output:"  # followed by the key set of a struct that has values, after --set or a transform


class ConformSchema(Operator):
    _observed_schema: pa.Schema | None = None
    _observer: BatchObserver | None = None
    _needs_normalization = False
    _unobserved_structs: frozenset[Path] = frozenset()

    @staticmethod
    def is_enabled(recipe: Recipe) -> bool:
        return True

    def apply(self, batch: Batch) -> Iterator[Batch]:
        is_unchanged = self.context.output_schema is self.context.source_schema
        for rows in [batch.rows] if is_unchanged else self._conform_rows(batch.rows, batch.origin):
            # A slice would keep its whole parent in memory, and be counted at that size.
            is_slice = rows.get_total_buffer_size() > 1.02 * rows.nbytes
            yield batch._replace(rows=pa.concat_batches([rows]) if is_slice else rows)

    def flush(self) -> Iterator[Batch]:
        """Copy to the output's schema what the batches do not show, so that it does not depend on the unit's shards.

        Only a column with its source name and type keeps its metadata. Class names are all copied, to detect conflicts.
        """
        source, output = self.context.source_schema, self.context.output_schema
        if output is source or not (output_types := {field.name: field.type for field in output.to_arrow()}):
            return
        unchanged = {(field.name,) for field in source.to_arrow() if output_types.get(field.name) == field.type}
        for path, kind, origin in source.iter_observations():
            is_disputed_type = kind.startswith(kinds.DECLARED) and source.get_kind(path) == kinds.NULL
            if is_schema_entry(kind):
                output.add((next(iter(output_types)),), kind, origin)
            elif (kind.startswith(kinds.METADATA) and path in unchanged) or (
                (is_disputed_type or kind.startswith(kinds.CLASS_NAMES)) and output.get_kind(path)
            ):
                output.add(path, kind, origin)
        yield from ()

    def _conform_rows(self, rows: pa.RecordBatch, origin: RowLocation) -> Iterator[pa.RecordBatch]:
        schema = self.context.output_schema
        try:
            if self.recipe.exact_values:
                rows = self._observe_present_types(rows, origin)
            elif self._has_new_types(rows):
                schema.add_all(arrays.observe_types(list(rows.schema), origin), origin)
            arrays.observe_values(schema, rows, origin)
        except SchemaError as error:
            raise PrepError(str(attribute_error(error, self.recipe.describe_producer()))) from None
        return arrays.conform_in_slices(rows, schema.to_arrow())

    def _observe_present_types(self, rows: pa.RecordBatch, origin: RowLocation) -> pa.RecordBatch:
        """Return `rows` normalized, after observing the types of the fields that have values in them."""
        producer = self.recipe.describe_producer()
        subject = f"the rows that {producer} made of {origin.shard}" if producer else origin.shard
        if self._has_new_types(rows):
            try:
                check_types(rows.schema, subject)
            except DataError as error:
                raise PrepError(error.args[0]) from None  # without the advice on flags, which apply before it
            self._observer, self._needs_normalization = None, any(map(needs_normalization, rows.schema))
        try:
            rows = normalize_batch(rows) if self._needs_normalization else rows
        except BadValueError as error:
            raise PrepError(f"in {subject}, {error}.") from None
        if not self._observer:
            self._observer = BatchObserver(self.context.output_schema, rows.schema, origin)
            observations = arrays.observe_types(list(rows.schema), origin) if producer else ()
            self._unobserved_structs = frozenset(path for path, kind in observations if kind == kinds.STRUCT)
        self.context.output_schema.add_all(self._observer.find_new_types(rows), origin)
        self._observe_struct_keys(rows, origin)
        return rows

    def _observe_struct_keys(self, rows: pa.RecordBatch, origin: RowLocation) -> None:
        for name in sorted({str(path[0]) for path in self._unobserved_structs}):
            for path, array in arrays.iter_nodes(rows.column(name), (name,)):
                if path in self._unobserved_structs and array.null_count < len(array):
                    self._unobserved_structs -= {path}
                    self.context.output_schema.add(path, _OUTPUT_KEYS + encode_key_set(tuple(array.type.names)), origin)

    def _has_new_types(self, rows: pa.RecordBatch) -> bool:
        """Return whether `rows` has other types than the batch of the previous call."""
        previous, self._observed_schema = self._observed_schema, rows.schema
        return previous is None or not rows.schema.equals(previous, check_metadata=True)


def attribute_error(error: SchemaError, producer: str) -> SchemaError:
    """Replace the remedy of `error` if its field has a `producer`, since --cast applies before that."""
    remedy = f" These are the types that {producer} returned, near those rows: give the field one type there."
    return SchemaError(*error.without_remedy().args, remedy) if producer else error


def check_output_structs(schema: Schema, recipe: Recipe) -> None:
    """Raise PrepError if joining the batches of `schema` would add null keys to structs that an operator returned."""
    origins: dict[Path, RowLocation] = {}
    for path, kind, origin in schema.iter_observations():
        if not kind.startswith(_OUTPUT_KEYS):
            continue
        if path in origins and (producer := recipe.describe_producer(str(path[0]))):
            shards = " and ".join(dict.fromkeys([origins[path].shard, origin.shard]))
            raise PrepError(
                f"field {quote_name(format_path(path))} has different keys in two batches that {producer} made of "
                f"{shards}, so its objects would gain keys with nulls. Return the same keys in every batch, or JSON."
            )
        origins[path] = origin
