"""Random access to litData chunks."""

import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import BinaryIO

import pyarrow as pa

from zephon_prep.errors import DataError, SourceChangedError
from zephon_prep.formats.checksums import list_checkable_algorithms
from zephon_prep.formats.compression import ZSTD_MAGIC
from zephon_prep.formats.decoding import EncodedRow, Rows, report_corruption
from zephon_prep.formats.jsonl.text import TextLayout
from zephon_prep.formats.listing import ShardInfo
from zephon_prep.formats.litdata.arrow_blocks import ArrowChunkDecoder
from zephon_prep.formats.litdata.arrow_chunk import BATCH_ROWS
from zephon_prep.formats.litdata.chunk_format import ReadRequest
from zephon_prep.formats.litdata.chunks import open_chunk
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.declared_types import get_field_names
from zephon_prep.reader.gather import RowSource, select_rows
from zephon_prep.reader.io.random_access import RandomAccessFormat, ShardReader, select_fields
from zephon_prep.reader.io.shard_content import ReadOptions, ShardContent
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.reader.json_leaves import decode_leaves, find_json_leaves
from zephon_prep.reader.order.pieces import Pieces, split_rows

_ARROW_LEAF_TYPES = {"str", "int", "float", "bool", "bytes", "json", "pickle"}


class LitdataRandomAccess(RandomAccessFormat):
    def open_shard(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> ShardReader:
        is_read_by_range = options.by_range and dataset.is_remote and list_checkable_algorithms(shard.hashes or {})
        may_verify_blocks = options.verify and _may_have_block_checksums(dataset.listing.layout, shard)
        return (_BlockVerifyingReader if is_read_by_range or may_verify_blocks else _ChunkReader)(
            dataset, shard, options
        )

    def get_pieces(self, dataset: DatasetSnapshot, shard: ShardInfo) -> Pieces:
        return split_rows(shard.row_count, shard.row_size, _count_block_rows(dataset.listing.layout))

    def get_block_edges(self, dataset: DatasetSnapshot, shard: ShardInfo) -> Sequence[int]:
        block_rows = _count_block_rows(dataset.listing.layout)
        return range(0, shard.row_count + block_rows, block_rows)

    def get_cache_footprints(self, dataset: DatasetSnapshot) -> list[int]:
        is_cached = dataset.is_remote or dataset.listing.layout.whole_file_zstd
        return [shard.size for shard in dataset.listing.shards] if is_cached else []

    def get_column_names(self, dataset: DatasetSnapshot) -> list[str]:
        if dataset.listing.stamp:
            return list(dataset.recorded_schema.names) if dataset.recorded_schema else []
        with report_corruption(f"the index of {dataset.path}"):
            return [str(name) for name in get_field_names(dataset.listing.layout)]


def _count_block_rows(layout: Layout) -> int:
    """Return the minimum number of rows that can be decoded at a time."""
    if layout.block_size:
        return 1
    if layout.compression_level == "batch":
        return layout.compression_batch_size or BATCH_ROWS
    return BATCH_ROWS if _ARROW_LEAF_TYPES.issuperset(layout.data_format or ()) else 1


def _may_have_block_checksums(layout: Layout, shard: ShardInfo) -> bool:
    return "crc32" in (shard.hashes or {}) and not (layout.block_size or layout.whole_file_zstd)


class _ZstdChunkContent(ShardContent):
    """A chunk in whole-file zstd, which litdata may have replaced with the decompressed file."""

    def _get_stored_names(self) -> list[str]:
        return [self.shard.name, self.shard.name.replace(f".{self._dataset.listing.layout.compression}.bin", ".bin")]

    def _needs_decompression(self) -> bool:
        with self._open_stored() as file:
            return file.read(4) == ZSTD_MAGIC

    def _fetch(self, destination: BinaryIO) -> None:
        with self._open_stored() as file:
            file.prefetch([(0, file.size)])
            layout = TextLayout("zstd" if file.read(4) == ZSTD_MAGIC else None)
            self._decompress(file, layout, destination, self.shard.size + self.shard.header_size)
        self._verify(destination, self._algorithms)


class _ChunkReader(ShardReader):
    content: ShardContent

    def __init__(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> None:
        layout, schema, columns = dataset.listing.layout, dataset.recorded_schema, options.columns
        if layout.whole_file_zstd:
            self.content = _ZstdChunkContent(dataset, shard, options._replace(by_range=False))
        else:
            self.content = ShardContent(dataset, shard, options)
        self._dataset_schema = None if schema is None else select_fields(schema, columns)
        self._json_leaves = find_json_leaves(self._dataset_schema or ())
        location, is_verified, allow_pickle = self.content.location, self.content.is_verified, dataset.allow_pickle
        with self.content.open_source() as source, report_corruption(location):
            self._decoder = open_chunk(
                source, ReadRequest(layout, shard.row_count, location, columns, is_verified, allow_pickle)
            )

    def read(self, start: int, stop: int) -> list[Rows]:
        with self.content.open_source() as source, report_corruption(self.content.location):
            return list(map(self._attach_schema, self._decoder.read(source, start, stop)))

    def enable_block_checksums(self) -> bool:
        content, decoder = self.content, self._decoder
        if not (isinstance(decoder, ArrowChunkDecoder) and (crc := (content.shard.hashes or {}).get("crc32"))):
            return False
        with (
            nullcontext() if content.by_range else content.open_source() as source,
            report_corruption(content.location),
        ):
            return decoder.enable_checksums(int(crc, 16), source)

    def _attach_schema(self, rows: Rows) -> Rows:
        if self._json_leaves and isinstance(rows, list):
            return [EncodedRow(decode_leaves, row, self._json_leaves) for row in rows]
        if not isinstance(rows, pa.RecordBatch):
            return rows
        schema = self._dataset_schema or select_fields(rows.schema, self.content.options.columns)
        return rows if rows.schema.equals(schema) else select_rows([RowSource(rows, schema)])


class _BlockVerifyingReader(ShardReader):
    """Reads and verifies only the requested blocks of a chunk.

    If they have no checksums or do not match them, or a remote chunk changes, it continues with the whole verified
    chunk. That replaces a corrupt copy, and reports a corrupt original.
    """

    def __init__(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> None:
        self._open_whole = cache(lambda: _ChunkReader(dataset, shard, options._replace(by_range=False)))
        self._lock = threading.Lock()
        self._block_reader: _ChunkReader | None = None
        self._fallback_errors = (SourceChangedError, DataError) if options.verify else (SourceChangedError,)
        with suppress(*self._fallback_errors):
            reader = _ChunkReader(dataset, shard, options._replace(verify=False))
            if not options.verify or reader.enable_block_checksums():
                self._block_reader, self.content = reader, reader.content
        if not self._block_reader:
            self._get_whole_reader()

    def read(self, start: int, stop: int) -> list[Rows]:
        if reader := self._block_reader:
            with suppress(*self._fallback_errors):
                return reader.read(start, stop)
            self._block_reader = None
        return self._get_whole_reader().read(start, stop)

    def _get_whole_reader(self) -> _ChunkReader:
        with self._lock:
            reader = self._open_whole()
        self.content = reader.content
        return reader
