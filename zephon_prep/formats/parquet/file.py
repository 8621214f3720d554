"""Decode Parquet to Arrow, a few megabytes at a time, however large its row groups and values are."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from zephon_prep.errors import DataError, create_corruption_error
from zephon_prep.formats.base import read_range
from zephon_prep.schema.arrays import iter_leaves
from zephon_prep.schema.values import from_numpy
from zephon_prep.storage import ShardFile

BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 16_384
MAX_FIRST_BATCH_BYTES = 64 << 20
MAX_READ_BYTES = 128 << 20
LARGE_COLUMN_READ_ROWS, SMALL_GROUP_READ_ROWS = 128, 256
SMALL_GROUP_ROWS, SMALL_GROUP_BYTES = 4096, 8 << 20
SMALL_FILE_BYTES = 64 << 10  # no larger than the tail that Arrow reads to find the footer


class ParquetFileReader:
    def __init__(
        self,
        file: ShardFile,
        location: str,
        columns: Sequence[str] | None = None,
        metadata: pq.FileMetaData | None = None,  # from an earlier reader, to avoid reading the footer again
    ) -> None:
        self._file, self._location = file, location
        with self._report_corruption():
            is_small = file.size <= SMALL_FILE_BYTES  # one read, instead of one for each column
            source = pa.BufferReader(read_range(file, 0, file.size)) if is_small else file
            self._open = partial(
                pq.ParquetFile,
                source,
                metadata=metadata,
                pre_buffer=False,
                buffer_size=0 if is_small else 1 << 20,
                page_checksum_verification=True,
            )
            self._parquet = self._open()
            self.metadata = self._parquet.metadata
            self.stored_schema = self._parquet.schema_arrow
        # By index: requested by name, "a.b" would also select member b of column a.
        paths = self._parquet.reader.column_paths
        self._leaves = [index for index, path in enumerate(paths) if columns is None or path[0] in columns]
        self._has_all_columns = len(self._leaves) == len(paths)
        self.fields = [field for field in self.stored_schema if columns is None or field.name in columns]
        self.group_rows = [self.metadata.row_group(group).num_rows for group in range(self.metadata.num_row_groups)]
        self.row_count = sum(self.group_rows)
        index = _find_named_range_index(self.stored_schema, self.row_count)
        self._range_index = index if index and (columns is None or index[0] in columns) else None
        if self._range_index:
            self.fields.append(pa.field(self._range_index[0], pa.int64()))
        if self.metadata.num_rows not in (self.row_count, 0):  # some old writers leave the total at 0
            raise create_corruption_error(location, "its row groups do not add up to its row count")

    def find_groups(self, start: int, end: int) -> range:
        """Return the row groups assigned to bytes [start, end). Ranges that tile the file tile its groups."""
        sizes = [max(1, self.metadata.row_group(group).total_byte_size) for group in range(len(self.group_rows))]
        total, offset, midpoints = sum(sizes), 0, []
        for size in sizes:
            midpoints.append((2 * offset + size) * self._file.size // (2 * total))
            offset += size
        return range(sum(midpoint < start for midpoint in midpoints), sum(midpoint < end for midpoint in midpoints))

    def prefetch(self, groups: Sequence[int]) -> None:
        self._file.prefetch(self._get_column_range(group, leaf) for group in groups for leaf in self._leaves)

    def iter_batches(self, groups: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `groups`, which must be consecutive."""
        if not groups:
            return
        # Batch sizes are adapted to the decoded rows, within a bound that holds if the rows grow abruptly.
        sizes = [self.metadata.row_group(group).total_byte_size for group in groups]
        batch_rows = _clamp(MAX_FIRST_BATCH_BYTES // max(1, *sizes), MAX_BATCH_ROWS)
        stored_per_row = max(size // max(1, self.group_rows[group]) for size, group in zip(sizes, groups, strict=True))
        first_row, rows_read = sum(self.group_rows[: groups[0]]), 0
        with self._report_corruption():
            reader = self._open_exact_reader(list(groups))
            max_read_rows = min(map(self._find_safe_row_count, groups))
            leaves = None if self._has_all_columns else self._leaves
            reads = reader.iter_batches(min(batch_rows, max_read_rows), list(groups), leaves, use_threads=False)
            aligned_rows = batch_rows
            while (batch := _read_batch(reader, reads, aligned_rows, max_read_rows)) is not None:
                batch.validate(full=True)  # Parquet's own reader accepts invalid UTF-8
                rows_read += batch.num_rows
                row_bytes = max(1, _estimate_decoded_bytes(batch) // max(1, batch.num_rows), stored_per_row // 4)
                batch_rows = _clamp(BATCH_BYTES // row_bytes, min(8 * batch_rows, MAX_BATCH_ROWS))
                # Ending on a multiple of 256 rows saves the writer a copy.
                aligned_rows = batch_rows - (rows_read + batch_rows) % 256 if batch_rows >= 256 else batch_rows
                if self._range_index:
                    name, values = self._range_index
                    part = values[first_row + rows_read - batch.num_rows : first_row + rows_read]
                    column = from_numpy(np.arange(part.start, part.stop, part.step, dtype=np.int64))
                    batch = batch.append_column(name, column)
                yield batch.replace_schema_metadata()
        if rows_read != (expected := sum(self.group_rows[group] for group in groups)):
            symptom = f"its footer counts {expected:,} rows where {rows_read:,} were read"
            raise create_corruption_error(self._location, symptom)

    def _find_safe_row_count(self, group: int) -> int:
        """Return how many rows of a row group can be decoded at once within about MAX_READ_BYTES."""
        metadata, limits = self.metadata.row_group(group), [MAX_BATCH_ROWS]
        if metadata.total_byte_size * metadata.num_rows <= MAX_READ_BYTES:
            return MAX_BATCH_ROWS
        for leaf in self._leaves:
            column = metadata.column(leaf)
            size = column.total_uncompressed_size
            if size > MAX_READ_BYTES or 8 * (column.num_values - metadata.num_rows) > MAX_READ_BYTES:
                limits.append(LARGE_COLUMN_READ_ROWS)  # the large values may be adjacent
            if column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
                if metadata.num_rows <= SMALL_GROUP_ROWS and size <= SMALL_GROUP_BYTES:
                    # Reading the dictionary would cost as much as reading the group.
                    limits.append(max(SMALL_GROUP_READ_ROWS, MAX_READ_BYTES // size))
                elif size * metadata.num_rows > MAX_READ_BYTES:
                    limits.append(max(1, MAX_READ_BYTES // max(1, self._find_longest_value(group, leaf))))
        return min(limits)

    def _find_longest_value(self, group: int, leaf: int) -> int:
        """Return the length of the longest value in a column's dictionary, which any number of rows may repeat."""
        reader = self._open(metadata=self.metadata, read_dictionary=[self.metadata.schema.column(leaf).path]).reader
        for batch in reader.iter_batches(16, [group], [leaf], use_threads=False):
            array = getattr(batch.column(0), "storage", batch.column(0))
            while array.type.num_fields:
                array = array.field(0) if isinstance(array, pa.StructArray) else array.values
            if not isinstance(array, pa.DictionaryArray):
                break
            if len(array.dictionary):
                return int(pc.max(pc.binary_length(array.dictionary)).as_py())
        return 0

    def _open_exact_reader(self, groups: list[int]) -> Any:
        """Return a reader whose unit holds every INT96 timestamp. In nanoseconds, the year 9999 overflows silently."""
        int96_leaves = [leaf for leaf in self._leaves if self.metadata.schema.column(leaf).physical_type == "INT96"]
        if not int96_leaves:
            return self._parquet.reader

        def open_reader(unit: str) -> Any:
            return self._open(metadata=self.metadata, coerce_int96_timestamp_unit=unit).reader

        reads = (open_reader(unit).iter_batches(MAX_BATCH_ROWS, groups, int96_leaves, False) for unit in ("us", "ns"))
        has_nanoseconds = has_overflow = False
        for batches in zip(*reads, strict=True):
            for (_, micros), (_, nanos) in zip(*map(iter_leaves, batches), strict=True):
                if pa.types.is_timestamp(micros.type) and micros.null_count < len(micros):
                    micros, nanos = (np.from_dlpack(array.drop_null().view(pa.int64())) for array in (micros, nanos))
                    has_nanoseconds |= bool((micros * 1000 != nanos).any())  # both sides overflow identically
                    has_overflow |= bool((micros != nanos // 1000).any())
        if has_nanoseconds and has_overflow:
            raise DataError(
                f"{self._location} has INT96 timestamps with nanoseconds and others outside the years 1678 to 2262, "
                "and no type holds both. Exclude that column with --columns."
            )
        return open_reader("ns" if has_nanoseconds else "us")

    def _get_column_range(self, group: int, leaf: int) -> tuple[int, int]:
        column = self.metadata.row_group(group).column(leaf)
        start = min(offset for offset in (column.dictionary_page_offset, column.data_page_offset or 1 << 62) if offset)
        return start, start + column.total_compressed_size

    @contextmanager
    def _report_corruption(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise create_corruption_error(self._location, str(error).splitlines()[0]) from None


def _find_named_range_index(schema: pa.Schema, row_count: int) -> tuple[str, range] | None:
    """Return the name and values of a pandas RangeIndex. Only the footer stores it, but a named one is data."""
    try:
        [index] = schema.pandas_metadata["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except TypeError, ValueError, KeyError:  # no pandas metadata, or an index that is stored as a column
        return None
    # A tool that filtered the rows may have copied the metadata; pandas then ignores it too.
    return (name, values) if isinstance(name, str) and name not in schema.names and len(values) == row_count else None


def _read_batch(
    reader: Any, reads: Iterator[pa.RecordBatch], row_count: int, max_read_rows: int
) -> pa.RecordBatch | None:
    """Read `row_count` rows, `max_read_rows` at a time, but stop early if they are large. Return None at the end."""
    parts, size = [], 0
    while row_count and size <= 4 * BATCH_BYTES:
        reader.set_batch_size(requested := min(row_count, max_read_rows))
        if (part := next(reads, None)) is None:
            break
        parts.append(part)
        row_count = row_count - requested if len(part) == requested else 0
        size += _estimate_decoded_bytes(part) if row_count else 0
    return pa.concat_batches(parts) if len(parts) > 1 else next(iter(parts), None)


def _estimate_decoded_bytes(batch: pa.RecordBatch) -> int:
    size: int = batch.get_total_buffer_size()
    for index, data_type in enumerate(batch.schema.types):
        if pa.types.is_dictionary(data_type) and len(values := batch.column(index).dictionary):
            size += batch.num_rows * values.nbytes // len(values)
    return size


def _clamp(value: int, maximum: int) -> int:
    return max(1, min(value, maximum))
