"""Random access to Parquet, by row group and column.

A row group can only be decoded from its start. So a large or remote one is decoded once, into the cache, and read from
there in pieces. A small local one is decoded in memory.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa

from zephon_prep.errors import DataError, RowLocation, create_corruption_error
from zephon_prep.formats.checksums import list_checkable_algorithms
from zephon_prep.formats.decoding import Rows, report_corruption
from zephon_prep.formats.listing import ShardInfo
from zephon_prep.reader.io.cache import CachedFile
from zephon_prep.reader.io.file_access import map_file
from zephon_prep.reader.io.random_access import RawFormat, ShardReader, select_fields, stat_shard
from zephon_prep.reader.io.shard_content import ReadOptions, ShardContent
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.reader.order.pieces import Pieces, is_large_group, split_row_groups
from zephon_prep.reader.order.windows import MIN_ROW_BYTES
from zephon_prep.storage import ShardFile

_TRAILER_BYTES = 8  # the footer's length, then the magic number


class ParquetRandomAccess(RawFormat):
    has_shard_schemas = True

    def open_shard(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> ShardReader:
        by_range = not (options.verify and list_checkable_algorithms(shard.hashes or {}))
        return _ParquetReader(ShardContent(dataset, shard, options._replace(by_range=by_range)))

    def get_pieces(self, dataset: DatasetSnapshot, shard: ShardInfo) -> Pieces:
        if shard.row_groups is None:  # litdata's index omits them
            with ThreadPoolExecutor(1) as pool:
                scanned = self.scan_shard(entry := stat_shard(dataset, shard), dataset.storage, pool)
            _check_row_count(entry.location, scanned.row_count, shard.row_count)
            shard.row_groups = scanned.row_groups
        return split_row_groups(shard.row_groups or [])

    def get_cache_footprints(self, dataset: DatasetSnapshot) -> list[int]:
        """A file with a checksum is downloaded whole. Row groups are stored decoded, one at a time."""
        footprints, is_remote = [], dataset.is_remote
        for shard in dataset.listing.shards:
            file_size = shard.size if is_remote and shard.hashes else 0
            by_range = is_remote and not file_size
            sizes = (group[1] for group in shard.row_groups or () if by_range or is_large_group(*group))
            footprints.append(file_size + max(sizes, default=0))
        return footprints

    def scan_file(self, file: ShardFile, name: str, location: str) -> ShardInfo:
        groups = _get_row_groups(_open_parquet(file, location))
        row_count, size = sum(count for count, _ in groups), sum(size for _, size in groups)
        return ShardInfo(name, row_count, file.size, size, None, groups)

    def get_footer_size(self, tail: memoryview) -> int:
        return int.from_bytes(tail[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES


class _ParquetReader(ShardReader):
    content: ShardContent

    def __init__(self, content: ShardContent) -> None:
        self.content, self._columns = content, content.options.columns
        with content.open() as file:
            parquet = _open_parquet(file, content.location, self._columns)
        self._metadata, self._groups = parquet.metadata, _get_row_groups(parquet)
        self._starts = [0, *accumulate(parquet.group_rows)]
        _check_row_count(content.location, self._starts[-1], content.shard.row_count)
        self._needs_normalization: bool | None = None
        columns = [pa.nulls(0, field.type) for field in parquet.fields]
        empty_batch = pa.RecordBatch.from_arrays(columns, schema=pa.schema(parquet.fields))
        self.schema = self._normalize_schema(list(self._normalize_batch(empty_batch).schema))
        self._cached_groups: dict[int, CachedFile] = {}

    def read(self, start: int, stop: int) -> list[Rows]:
        parts: list[Rows] = []
        for group in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            row_count, size = self._groups[group]
            if row_count:
                first, last = max(0, start - self._starts[group]), min(row_count, stop - self._starts[group])
                use_cache = is_large_group(row_count, size) or self.content.by_range or group in self._cached_groups
                table = None if use_cache else self._decode_in_memory(group)
                parts += self._read_cached(group, first, last) if table is None else table[first:last].to_batches()
        return parts

    def _decode_in_memory(self, group: int) -> pa.Table | None:
        """Return None if the row group is much larger than its footer states, as when long values repeat."""
        row_count, size = self._groups[group]
        batches, remaining = [], 2 * max(size, row_count * MIN_ROW_BYTES)
        for batch in self._decode_group(group):
            batches.append(batch)
            if (remaining := remaining - batch.nbytes) < 0:
                return None
        return pa.Table.from_batches(batches)

    def _decode_group(self, group: int) -> Iterator[pa.RecordBatch]:
        from zephon_prep.schema.arrays import conform_batch

        with self.content.open() as file:
            parquet = _open_parquet(file, self.content.location, self._columns, self._metadata)
            parquet.prefetch([group])
            schema = None  # from the rows: the unit of INT96 timestamps depends on their values
            for batch in map(self._normalize_batch, parquet.iter_batches([group])):
                schema = schema or self._normalize_schema(list(batch.schema))
                yield conform_batch(batch, schema)

    def _normalize_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give tensors and time zones the types that `build` gives them."""
        from zephon_prep.schema.casts import BadValueError
        from zephon_prep.schema.normalization import needs_normalization, normalize_batch

        if self._needs_normalization is None:
            self._needs_normalization = any(map(needs_normalization, batch.schema))
        try:
            return normalize_batch(batch) if self._needs_normalization else batch
        except BadValueError as error:
            raise DataError(f"in {self.content.location}, {error}. Exclude it with `columns`.") from None

    def _normalize_schema(self, fields: list[pa.Field]) -> pa.Schema:
        """Return the selected columns, without dictionary and view types."""
        from zephon_prep.schema import arrays, observations

        normalized, location = observations.Schema(), RowLocation(self.content.location, 1, "row")
        normalized.add_all(arrays.observe_types(fields, location), location)
        return select_fields(normalized.to_arrow(), self._columns)

    def _read_cached(self, group: int, first: int, last: int) -> list[Rows]:
        def produce(destination: BinaryIO) -> None:
            batches = self._decode_group(group)
            head = next(batches)
            with pa.ipc.new_stream(destination, head.schema) as writer:
                for batch in chain([head], batches):
                    writer.write_batch(batch)
            destination.truncate()

        cache, self.is_mapped = self.content.options.cache, True
        identity = [self.content.key, self.content.is_verified, group, self._columns, self._needs_normalization]
        key = hashlib.sha256(msgspec.json.encode(identity)).hexdigest()
        cache.set_lease(key, False)
        cached_file = self._cached_groups.setdefault(group, CachedFile(cache, key, self._groups[group][1], False))
        with cached_file.open(produce) as file, report_corruption(str(file.name)):
            table = pa.ipc.open_stream(pa.py_buffer(map_file(file))).read_all().slice(first, last - first)
            table.validate(full=True)
            return list(table.to_batches())


def _open_parquet(file: ShardFile, location: str, columns: tuple[str, ...] | None = None, metadata: Any = None) -> Any:
    from zephon_prep.formats.parquet.file import ParquetFileReader

    return ParquetFileReader(file, location, columns, metadata)


def _get_row_groups(parquet: Any) -> list[tuple[int, int]]:
    metadata = parquet.metadata
    return [(count, metadata.row_group(index).total_byte_size) for index, count in enumerate(parquet.group_rows)]


def _check_row_count(location: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise create_corruption_error(location, f"it holds {actual:,} rows, but the index says {expected:,}")
