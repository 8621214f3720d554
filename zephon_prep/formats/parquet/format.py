"""Parquet as a source format."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from zephon_prep.errors import RejectRow, RowLocation, create_corruption_error
from zephon_prep.formats.base import RowCounts, Sample, SourceFormat, read_range
from zephon_prep.formats.parquet.file import ParquetFileReader
from zephon_prep.formats.zephon_index import IndexedShard
from zephon_prep.schema.casts import BadValueError, Selection
from zephon_prep.schema.normalization import check_types, normalize_batch
from zephon_prep.schema.observations import Schema
from zephon_prep.schema.typed_batches import TypedBatches
from zephon_prep.schema.values import to_python_rows
from zephon_prep.storage.download import MIN_REQUEST_BYTES

MAGIC = b"PAR1"


class ParquetFormat(SourceFormat):
    def recognize(self, head: bytes) -> bool:
        if head.startswith(MAGIC) and read_range(self.file, max(4, self.file.size - 4), 4) != MAGIC:
            raise create_corruption_error(self.location, "its Parquet footer is missing")
        return head.startswith(MAGIC)

    @staticmethod
    def get_initial_ranges(size: int, start: int, end: int | None) -> list[tuple[int, int]]:
        return [(size - MIN_REQUEST_BYTES, size)]

    @staticmethod
    def create_decoder(schema: Schema, selection: Selection, reject_row: RejectRow) -> _RowGroupDecoder:
        return _RowGroupDecoder(TypedBatches(schema, selection, reject_row), selection)

    def read_fields(self, columns: Sequence[str] | None) -> tuple[list[pa.Field], list[str]]:
        reader = ParquetFileReader(self.file, self.location, columns)
        return (reader.fields, reader.stored_schema.names) if reader.row_count else ([], [])

    def read_rows(self, start: int, end: int | None) -> Iterator[Any]:
        reader = ParquetFileReader(self.file, self.location)
        reader.prefetch(groups := reader.find_groups(start, end or self.file.size))
        for batch in reader.iter_batches(groups):
            yield from to_python_rows(batch, decode_json=False)  # recorded row hashes cover the text

    def read_index_entry(self, basename: str) -> IndexedShard:
        reader = ParquetFileReader(self.file, self.location)
        groups = map(reader.metadata.row_group, range(len(reader.group_rows)))
        sizes = [{"num_rows": group.num_rows, "total_byte_size": group.total_byte_size} for group in groups]
        extra = {"num_row_groups": len(sizes), "row_groups": sizes}
        return IndexedShard(basename, self.file.size, reader.row_count, extra=extra)

    def read_sample(self, row_count: int) -> Sample:
        reader = ParquetFileReader(self.file, self.location)
        groups = list(map(reader.metadata.row_group, range(len(reader.group_rows))))
        decoded_bytes = sum(group.total_byte_size for group in groups)
        sample = Sample(self.info.name, self.file.size, reader.row_count, decoded_bytes)
        sample.fields, sample.group_rows = reader.fields, reader.group_rows
        for group in groups[:1]:
            sample.codecs = {group.column(index).compression.lower() for index in range(group.num_columns)}
        check_types(reader.fields, self.location)
        batches = reader.iter_batches(range(len(groups)))
        while len(sample.rows) < row_count and (batch := next(batches, None)) is not None:
            rows = batch.slice(0, row_count - len(sample.rows))
            with suppress(BadValueError):  # such rows are shown as they are stored
                rows = normalize_batch(rows)
            sample.rows += to_python_rows(rows)
        return sample

    def check_complete(self) -> None:
        ParquetFileReader(self.file, self.location)


class _RowGroupDecoder:
    def __init__(self, batches: TypedBatches, selection: Selection) -> None:
        self._batches, self._selection = batches, selection
        self.progress = 0.0

    def decode(self, shard: ParquetFormat, start: int, end: int | None, counts: RowCounts) -> Iterator[pa.RecordBatch]:
        reader = ParquetFileReader(shard.file, shard.location, self._selection.columns)
        if reader.row_count:
            self._selection.check_letter_case(reader.stored_schema.names, shard.location)
        metadata = reader.stored_schema.metadata if self._selection.exact_values else None
        reader.prefetch(groups := reader.find_groups(start, end or shard.file.size))
        counts.counted_in, counts.rows = "row", sum(reader.group_rows[groups.start : groups.stop])
        first_row, row_count = sum(reader.group_rows[: groups.start]) + 1, 0
        for batch in reader.iter_batches(groups):
            self.progress = row_count / max(1, counts.rows)
            origin = RowLocation(shard.location, first_row + row_count, "row")
            yield from self._batches.add(batch.replace_schema_metadata(metadata) if metadata else batch, origin)
            row_count += len(batch)

    def flush(self) -> Iterator[pa.RecordBatch]:
        return self._batches.flush()
