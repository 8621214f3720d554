"""Cast batches that have their own types, such as Parquet's, and join them to a `Schema`."""

from collections import deque
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from zephon_prep.errors import RejectRow, RowLocation, quote_name
from zephon_prep.schema import arrays, kinds
from zephon_prep.schema.batch_observer import BatchObserver
from zephon_prep.schema.casts import BadValueError, Selection, cast_batch
from zephon_prep.schema.json_shapes import encode_key_set
from zephon_prep.schema.metadata import observe_metadata
from zephon_prep.schema.normalization import check_types, needs_normalization, normalize_batch
from zephon_prep.schema.observations import Observation, Path, Schema
from zephon_prep.schema.source_fields import STRUCT_KEYS
from zephon_prep.schema.template_values import encode_json_fields

BUFFER_BYTES = 1 << 20


class TypedBatches:
    """Buffers small batches of one schema, since each call into Arrow costs more than their rows do."""

    def __init__(self, schema: Schema, selection: Selection, reject_row: RejectRow) -> None:
        self._schema, self._selection, self._reject_row = schema, selection, reject_row
        self._pending: list[tuple[pa.RecordBatch, RowLocation]] = []
        self._pending_bytes = 0
        self._source_types: pa.Schema | None = None  # of the batches as they arrive
        self._column_indices: list[int] = []
        self._metadata: list[Observation] = []  # of `_source_types`, and not yet in the schema
        self._types: pa.Schema | None = None  # of the batches after their casts
        self._observer: BatchObserver | None = None
        self._unobserved_structs: set[Path] = set()  # in `_types`, and without a value so far
        self._has_dictionary = self._needs_normalization = False

    def add(self, batch: pa.RecordBatch, origin: RowLocation) -> Iterator[pa.RecordBatch]:
        """Buffer the selected columns of `batch`, whose first row is at `origin`, and yield any ready batches."""
        if self._selection.exact_values:
            if self._source_types is None or not batch.schema.equals(self._source_types, check_metadata=True):
                yield from self.flush()
                self._set_source_types(batch, origin.shard)
            if len(self._column_indices) < batch.num_columns:
                batch = batch.select(self._column_indices)
        batch = self._convert_rows(batch, origin)
        if self._selection.exact_values and not len(batch):
            return
        if self._types is None or not batch.schema.equals(self._types, check_metadata=True):
            yield from self.flush()
            self._set_types(batch.schema, origin)
        size = batch.get_total_buffer_size()
        if size >= BUFFER_BYTES or self._has_dictionary:  # joined dictionaries can outgrow their index type
            yield from self.flush()
        self._pending.append((batch, origin))
        self._pending_bytes += size
        if self._pending_bytes >= BUFFER_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[pa.RecordBatch]:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if not pending:
            return
        combined = pending[0][0] if len(pending) == 1 else pa.concat_batches([batch for batch, _ in pending])
        if self._observer:
            self._observe_types(self._observer, combined, pending)
            self._observe_struct_keys(pending)
        if arrays.find_new_traits(self._schema, combined):
            for batch, origin in pending:
                arrays.observe_values(self._schema, batch, origin)
        yield from arrays.conform_in_slices(combined, self._schema.to_arrow())

    def _set_source_types(self, batch: pa.RecordBatch, shard: str) -> None:
        columns, names = self._selection.columns, batch.schema.names
        self._selection.check_letter_case(names, shard)
        self._column_indices = [index for index, name in enumerate(names) if columns is None or name in columns]
        selected = batch.select(self._column_indices).schema
        check_types(selected, shard, allow_unions=True)  # which a cast may still turn into text
        self._needs_normalization = any(map(needs_normalization, selected))
        self._metadata = list(observe_metadata(selected, self._selection))
        self._source_types = batch.schema

    def _set_types(self, types: pa.Schema, origin: RowLocation) -> None:
        if self._selection.exact_values:
            check_types(types, origin.shard)
            self._observer = BatchObserver(self._schema, types, origin)
            structs = (path for path, kind in arrays.observe_types(list(types), origin) if kind == kinds.STRUCT)
            self._unobserved_structs = {path for path in structs if not self._selection.is_padded(path)}
        else:
            self._schema.add_all(arrays.observe_types(list(types), origin), origin)
        self._types = types
        self._has_dictionary = any("dictionary<" in str(data_type) for data_type in types.types)

    def _observe_types(
        self, observer: BatchObserver, combined: pa.RecordBatch, parts: list[tuple[pa.RecordBatch, RowLocation]]
    ) -> None:
        """Add the new types of `combined`, each located in the first of its `parts` that has it, and its metadata."""
        missing = set(observer.find_new_types(combined))
        for batch, origin in parts:
            if not missing:
                break
            self._schema.add_all(observations := observer.find_new_types(batch), origin)
            missing.difference_update(observations)
        self._schema.add_all(self._metadata, parts[0][1])
        self._metadata = []

    def _observe_struct_keys(self, parts: list[tuple[pa.RecordBatch, RowLocation]]) -> None:
        """Record the keys of each struct at the first of `parts` in which it has a value."""
        for batch, origin in parts:
            for name in sorted({str(path[0]) for path in self._unobserved_structs}):
                for path, array in arrays.iter_nodes(batch.column(name), (name,)):
                    if path in self._unobserved_structs and array.null_count < len(array):
                        self._unobserved_structs.remove(path)
                        self._schema.add(path, STRUCT_KEYS + encode_key_set(tuple(array.type.names)), origin)

    def _convert_rows(self, batch: pa.RecordBatch, origin: RowLocation) -> pa.RecordBatch:
        """Return the converted rows of `batch` without its bad rows, which are rejected in order."""
        name, row_numbers = self._selection.required_field, np.arange(origin.number, origin.number + len(batch))
        null_numbers: deque[int] = deque()
        if name and (index := batch.schema.get_field_index(name)) >= 0 and _may_have_nulls(batch.column(index)):
            is_valid = pc.is_valid(batch.column(index))
            mask = np.from_dlpack(is_valid.cast(pa.uint8())).astype(bool)
            null_numbers.extend(row_numbers[~mask].tolist())
            batch, row_numbers = _filter_rows(batch, mask), row_numbers[mask]

        def reject_nulls(end_number: float) -> None:
            while null_numbers and null_numbers[0] < end_number:
                self._reject_row(
                    origin._replace(number=null_numbers.popleft()), f"field {quote_name(str(name))} is null"
                )

        def convert(rows: pa.RecordBatch, numbers: npt.NDArray[np.int64]) -> pa.RecordBatch:
            try:
                normalized = normalize_batch(rows) if self._needs_normalization else rows
                return cast_batch(encode_json_fields(normalized, self._selection.template_fields), self._selection)
            except BadValueError as error:
                if len(rows) == 1:
                    reject_nulls(numbers[0])
                    self._reject_row(origin._replace(number=int(numbers[0])), str(error))
                    return convert(rows.slice(0, 0), numbers[:0])
            half = len(rows) // 2
            return pa.concat_batches(
                [convert(rows.slice(0, half), numbers[:half]), convert(rows.slice(half), numbers[half:])]
            )

        converted = convert(batch, row_numbers)
        reject_nulls(np.inf)
        return converted


def _may_have_nulls(array: pa.Array) -> bool:
    """Dictionary and run-end encoding can hold nulls that `null_count` omits."""
    return bool(array.null_count) or isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray)


def _filter_rows(batch: pa.RecordBatch, mask: npt.NDArray[np.bool_]) -> pa.RecordBatch:
    """Join the runs of kept rows. Unlike Arrow's filter, this supports every type."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    runs = [batch.slice(start, stop - start) for start, stop in edges] or [batch.slice(0, 0)]
    return runs[0] if len(runs) == 1 else pa.concat_batches(runs)
