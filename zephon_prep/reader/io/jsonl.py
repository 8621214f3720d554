"""Random access to JSONL. A compressed or remote shard is stored decompressed in the cache."""

from io import BufferedReader
from typing import BinaryIO

from zephon_prep.errors import create_corruption_error
from zephon_prep.formats.base import HEAD_BYTES, read_range
from zephon_prep.formats.checksums import compute_hashes
from zephon_prep.formats.decoding import Rows, report_corruption
from zephon_prep.formats.jsonl.text import TextLayout, detect_layout
from zephon_prep.formats.listing import ShardInfo
from zephon_prep.formats.registry import open_raw_shard, parse_shard_name
from zephon_prep.reader.io.file_access import make_byte_source
from zephon_prep.reader.io.random_access import RawFormat, ShardReader
from zephon_prep.reader.io.shard_content import ReadOptions, ShardContent
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.storage import ShardFile


class JsonlRandomAccess(RawFormat):
    missing_column_hint = " JSONL is only sampled: to read a rare key, omit `columns` or run `zephon-prep build`."

    def open_shard(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> ShardReader:
        return _JsonlReader(_JsonlContent(dataset, shard, options._replace(by_range=False)))

    def get_cache_footprints(self, dataset: DatasetSnapshot) -> list[int]:
        names = ((shard, parse_shard_name(shard.name)) for shard in dataset.listing.shards)
        return [shard.decoded_size for shard, name in names if dataset.is_remote or (name and name.is_compressed)]

    def scan_file(self, file: ShardFile, name: str, location: str) -> ShardInfo:
        """The file is read whole anyway, so it also gets checksums."""
        file.prefetch([(0, file.size)])
        if (shard := open_raw_shard(file, location)).info.has_footer:
            raise create_corruption_error(location, f"it is {shard.info.title}, but its name has a JSONL suffix")
        entry = shard.read_index_entry(name)
        hashes = compute_hashes(make_byte_source(file, location).iter_parts())
        return ShardInfo(name, entry.num_rows, file.size, entry.extra.get("raw_bytes", file.size), hashes)


class _JsonlContent(ShardContent):
    def _get_cached_size(self) -> int:
        return self.shard.decoded_size

    def _needs_decompression(self) -> bool:
        with self._open_stored() as file:
            return not self._detect_layout(file).is_seekable

    def _detect_layout(self, file: ShardFile) -> TextLayout:
        return detect_layout(file, self.location, parse_shard_name(self.shard.name), read_range(file, 0, HEAD_BYTES))

    def _open_cached(self) -> ShardFile:
        return self._cached_file.open(self._produce)  # no recorded checksum applies to the decompressed text

    def _fetch(self, destination: BinaryIO) -> None:
        with self._open_stored() as file:
            file.prefetch([(0, file.size)])
            self._verify(file, self._algorithms)
            self._decompress(file, self._detect_layout(file), destination, self.options.cache.max_file_size)


class _JsonlReader(ShardReader):
    content: ShardContent

    def __init__(self, content: ShardContent) -> None:
        from zephon_prep.formats.jsonl.random_access import JsonlRowDecoder

        self.content, location = content, content.location
        with content.open() as file, BufferedReader(file) as stream, report_corruption(location):
            self._decoder = JsonlRowDecoder(stream, content.shard.row_count, location, content.options.columns)

    def read(self, start: int, stop: int) -> list[Rows]:
        with self.content.open_source() as source, report_corruption(self.content.location):
            return self._decoder.read(source, start, stop)
