"""The interface through which the reader accesses every format. `registry.py` lists the implementations."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import msgspec
import pyarrow as pa

from zephon_prep.errors import NotFoundError
from zephon_prep.formats.checksums import compute_hashes, list_checkable_algorithms
from zephon_prep.formats.decoding import Rows
from zephon_prep.formats.listing import ShardInfo
from zephon_prep.reader.io.file_access import make_byte_source, require_unmodified
from zephon_prep.reader.io.shard_content import ReadOptions, ShardContent
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.reader.order.pieces import Pieces, split_rows
from zephon_prep.storage import Entry, ShardFile, Storage, urls

# Both are part of the state's format.
MAX_UNSAMPLED_BYTES = 256 << 20  # of all shards together
SAMPLE_BYTES = 64 << 10


class ShardReader(ABC):
    """An open shard, fetched and verified if necessary. `read` may be called from any thread."""

    content: ShardContent | None = None
    schema: pa.Schema | None = None  # set if the shard states one
    is_mapped = False  # whether rows point into the cache, so that references to them take no memory

    @abstractmethod
    def read(self, start: int, stop: int) -> list[Rows]:
        """Return rows [start, stop), in one part or several."""

    def check_mapping(self) -> None:
        """Raise if rows point into a mapped file that has changed. Reading a truncated one would kill the process."""
        if self.content:
            self.content.check_mapping()

    def release(self) -> None:
        """Let the cache evict this shard first."""
        if self.content:
            self.content.set_lease(False)


class RandomAccessFormat(ABC):
    has_shard_schemas = False  # whether `ShardReader.schema` is set
    missing_column_hint = ""

    @abstractmethod
    def open_shard(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> ShardReader: ...

    def get_pieces(self, dataset: DatasetSnapshot, shard: ShardInfo) -> Pieces:
        """Return the units of the shuffle. They are part of the order."""
        return split_rows(shard.row_count, shard.row_size, 1)

    def get_block_edges(self, dataset: DatasetSnapshot, shard: ShardInfo) -> Sequence[int]:
        """Return the edges of the row ranges that are decoded to read a single row. The last may exceed the shard."""
        edges: list[int] = self.get_pieces(dataset, shard).edges.tolist()
        return edges

    def get_cache_footprints(self, dataset: DatasetSnapshot) -> list[int]:
        """Return the bytes that each shard takes in the cache. Shards that take none may be omitted."""
        return []

    def get_column_names(self, dataset: DatasetSnapshot) -> list[str] | None:
        """Return the column names from the index, or None if only the shards have them."""
        return None

    def compute_digests(self, dataset: DatasetSnapshot) -> dict[str, str]:
        """Return digests of the content by kind, if the fingerprint does not identify it."""
        return {}


class RawFormat(RandomAccessFormat):
    """Raw shards may lack an index, and have no version to identify them in a checkpoint."""

    @abstractmethod
    def scan_file(self, file: ShardFile, name: str, location: str) -> ShardInfo:
        """Count the rows and bytes of a shard that no index describes."""

    def get_footer_size(self, tail: memoryview) -> int:
        """Return the size of the metadata at the end of a file, given its last bytes."""
        return 0

    def scan_shard(self, entry: Entry, storage: Storage, pool: Executor) -> ShardInfo:
        with storage.open(msgspec.structs.replace(entry, sha256=None), pool) as file:
            return self.scan_file(file, urls.get_path(entry.url).rpartition("/")[2], entry.location)

    def compute_digests(self, dataset: DatasetSnapshot) -> dict[str, str]:
        """Return digests by kind. Two states are comparable in the kinds that both have.

        "sample" covers every byte of a small dataset; of a large one, each shard's first and last bytes and its
        footer. There is another kind for each checksum algorithm that the listing records for all shards.
        """
        shards, storage = dataset.listing.shards, dataset.storage
        is_sampled = sum(shard.size for shard in shards) > MAX_UNSAMPLED_BYTES

        def checksum_shard(shard: ShardInfo) -> str:
            entry = dataset.pinned.get(shard.name) or stat_shard(dataset, shard)
            if not is_sampled and "sha256" in (hashes := shard.hashes or {}):
                return hashes["sha256"].lower()
            with storage.open(msgspec.structs.replace(entry, sha256=None), pool) as file:
                return self._checksum_file(file, entry.location, is_sampled)

        with ThreadPoolExecutor(storage.connections) as pool:
            checksums = {"sample": storage.map(checksum_shard, shards, remote=dataset.is_remote)}
        recorded = [shard.hashes or {} for shard in shards]
        for algorithm in list_checkable_algorithms(recorded[0]):
            if all(algorithm in hashes for hashes in recorded):
                checksums[algorithm] = [hashes[algorithm].lower() for hashes in recorded]
        return {kind: hashlib.sha256(" ".join(values).encode()).hexdigest()[:32] for kind, values in checksums.items()}

    def _checksum_file(self, file: ShardFile, location: str, is_sampled: bool) -> str:
        source = make_byte_source(file, location)
        if is_sampled and source.size > 2 * SAMPLE_BYTES:
            head, tail = source.read(0, SAMPLE_BYTES), source.read(source.size - SAMPLE_BYTES, source.size)
            if SAMPLE_BYTES < (footer_size := self.get_footer_size(tail)) <= source.size:
                tail = source.read(source.size - footer_size, source.size)
            parts = iter([head, tail])
        else:
            file.prefetch([(0, source.size)])
            parts = source.iter_parts()
        # Not CRC-32: a stored gzip member ends with its own, so the file's is the same for any content.
        checksum = compute_hashes(parts, ["sha256"])["sha256"]
        require_unmodified(file)
        return checksum


def stat_shard(dataset: DatasetSnapshot, shard: ShardInfo) -> Entry:
    url = urls.join(dataset.url, shard.name)
    if (entry := dataset.storage.stat(url)) is None:
        raise NotFoundError(f"{urls.redact_url(url)} is a directory, but the index lists it as a shard.")
    return entry


def select_fields(schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    """Return the fields `columns`. Those absent from `schema` get the null type."""
    if columns is None:
        return schema
    return pa.schema([schema.field(name) if name in schema.names else (name, pa.null()) for name in columns])
