"""Parse any index.json, ours, litdata's or Zephon's, into a `ShardListing`."""

import re
from typing import Annotated, Any

import msgspec

from zephon_prep.errors import PrepError, UsageError, quote_name
from zephon_prep.formats.decoding import require_valid
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.index import FORMAT_VERSION, IndexMetadata, has_valid_checksum
from zephon_prep.formats.litdata.token_blocks import get_token_type
from zephon_prep.formats.registry import parse_shard_name

ASSUMED_COMPRESSION_RATIO = 3  # if an index records no decoded size
# Bounded, so that a corrupt index cannot cause a huge allocation.
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 40)]
_OUTSIDE_DIRECTORY = re.compile(r"^$|^/|(^|/)\.\.(/|$)|[\\\0]|://")


class ShardInfo(msgspec.Struct, array_like=True, gc=False):
    name: str
    row_count: int
    size: int  # as stored; for a chunk in whole-file zstd, decompressed
    decoded_size: int  # in memory: recorded, or estimated
    hashes: dict[str, str] | None = None
    row_groups: list[tuple[int, int]] | None = None  # rows and bytes of each Parquet row group
    header_size: int = 0  # bytes of header that older litdata omitted from `size`

    @property
    def row_size(self) -> int:
        return max(1, self.decoded_size // max(1, self.row_count))


class ShardListing(msgspec.Struct):
    format: str  # litdata, parquet, jsonl or memory
    shards: list[ShardInfo]
    layout: Layout = msgspec.field(default_factory=Layout)
    stamp: IndexMetadata | None = None
    revision: str = ""  # distinguishes foreign datasets whose chunks have equal names and sizes


class _StoredChunk(msgspec.Struct, gc=False):
    filename: str
    chunk_size: _Count
    chunk_bytes: _Size
    decoded_bytes: _Size | None = msgspec.field(default=None, name="inflated_bytes")
    hashes: dict[str, str] | None = None
    dim: _Count | None = None


class _RowGroup(msgspec.Struct, gc=False):
    num_rows: _Count
    total_byte_size: _Size = 0


class _Extra(msgspec.Struct, gc=False):
    row_groups: list[_RowGroup] | None = None
    raw_bytes: _Size | None = None


class _RawShard(msgspec.Struct, gc=False):
    basename: str | None = None  # MDS has none
    bytes: _Size = 0
    num_rows: _Count | None = None
    hashes: dict[str, str] | list[str] | None = None
    extra: _Extra | None = None


class _StoredIndex(msgspec.Struct):
    chunks: list[_StoredChunk] | None = None
    config: Layout | None = None
    shards: list[_RawShard] | None = None
    zephon_prep: IndexMetadata | None = None
    zephon_prep_checksum: Any = None
    updated_at: str | float | None = None


def parse_listing(data: bytes, location: str, block_size: int | None = None) -> ShardListing:
    """Parse and validate the index `data`. `block_size` is for token datasets that do not record theirs."""
    try:
        index = msgspec.json.decode(data, type=_StoredIndex)
    except (ValueError, RecursionError) as error:
        raise PrepError(f"{location} is not a usable index: {error}. Restore it, or run `zephon-prep index`.") from None
    _check_metadata(index, data, location)
    if index.chunks is not None:
        listing = _convert_litdata_index(index, index.chunks, location, block_size)
    elif index.shards is not None:
        listing = _convert_zephon_index(index.shards, location)
    else:
        raise PrepError(f'{location} is not an index: it lists neither "chunks" nor "shards".')
    for shard in listing.shards:
        if _OUTSIDE_DIRECTORY.search(shard.name):
            raise PrepError(f"{location} names {quote_name(shard.name)}, which is outside the dataset's directory.")
        if shard.row_groups is not None and sum(row_count for row_count, _ in shard.row_groups) != shard.row_count:
            name = quote_name(shard.name)
            raise PrepError(f"{location} is corrupt: the row groups of {name} do not add up to its rows.")
    metadata = listing.stamp
    if metadata and not block_size and (row_count := sum(shard.row_count for shard in listing.shards)) != metadata.rows:
        raise PrepError(
            f"{location} is corrupt: its chunks hold {row_count:,} rows, but it was written with {metadata.rows:,}."
        )
    return listing


def _convert_litdata_index(
    index: _StoredIndex, chunks: list[_StoredChunk], location: str, block_size: int | None
) -> ShardListing:
    layout, metadata = index.config or Layout(), index.zephon_prep
    _check_readable(layout, location)
    if layout.item_loader == "TokensLoader":
        layout.block_size = block_size or layout.block_size
        if not layout.block_size:
            raise UsageError(f"{location} holds tokens but no block size. Pass Dataset.from_path(..., block_size=N).")
        try:
            get_token_type(layout)
            require_valid(all(chunk.dim is not None for chunk in chunks if chunk.chunk_size), "a chunk has no dim")
        except ValueError, KeyError:
            raise PrepError(f"{location} is corrupt: it does not give the type and number of its tokens.") from None
    else:
        layout.block_size = None
    is_parquet = layout.item_loader == "ParquetLoader"
    is_compressed = is_parquet or layout.ipc_compression or (layout.compression and not layout.whole_file_zstd)
    ratio, block_size = ASSUMED_COMPRESSION_RATIO if is_compressed else 1, layout.block_size
    shards = [
        ShardInfo(
            chunk.filename,
            (chunk.dim or 0) // block_size if block_size else chunk.chunk_size,
            chunk.chunk_bytes,
            chunk.decoded_bytes or ratio * chunk.chunk_bytes,
            chunk.hashes,
            header_size=0 if metadata or is_parquet else 4 * (chunk.chunk_size + 2),
        )
        for chunk in chunks
    ]
    revision = "" if metadata else str(index.updated_at)
    return ShardListing("parquet" if is_parquet else "litdata", shards, layout, metadata, revision)


def _check_metadata(index: _StoredIndex, data: bytes, location: str) -> None:
    metadata = index.zephon_prep
    has_checksum = index.zephon_prep_checksum is not None or (metadata and metadata.format == FORMAT_VERSION)
    if has_checksum and not has_valid_checksum(data):
        raise PrepError(f"{location} is corrupt: it does not match its checksum. `zephon-prep reindex` restores it.")
    if metadata and metadata.format > FORMAT_VERSION:
        raise PrepError(f"{location} has format {metadata.format}, from a later zephon-prep. Upgrade to read it.")
    if metadata and metadata.removed:
        raise PrepError(f"{location} belongs to a split that was removed. `zephon-prep rollback` can restore it.")


def _check_readable(layout: Layout, location: str) -> None:
    if layout.encryption:
        cipher = layout.encryption.get("algorithm") if isinstance(layout.encryption, dict) else layout.encryption
        raise PrepError(f"{location} is encrypted ({cipher}), and encryption is not supported. Read it with litdata.")
    if layout.format or layout.item_loader not in (None, "PyTreeLoader", "TokensLoader", "ParquetLoader"):
        raise PrepError(f"{location} needs litdata's {layout.format or layout.item_loader}. Read it with litdata.")
    if layout.compression and not layout.compression.startswith("zstd"):
        raise PrepError(f"{location} is compressed with {quote_name(layout.compression)}; only zstd is supported.")


def _convert_zephon_index(entries: list[_RawShard], location: str) -> ShardListing:
    shards, formats = [], set()
    for entry in entries:
        extra, parsed_name = entry.extra or _Extra(), parse_shard_name(entry.basename or "")
        if entry.basename is None or entry.num_rows is None or not (parsed_name or extra.row_groups is not None):
            raise PrepError(f"{location} lists shards that are neither Parquet nor JSONL (MDS or Vortex, perhaps).")
        formats.add(parsed_name.format.name if parsed_name else "parquet")
        row_groups = [(group.num_rows, group.total_byte_size) for group in extra.row_groups or ()]
        ratio = 1 if parsed_name and parsed_name.is_plain else ASSUMED_COMPRESSION_RATIO
        decoded_size = sum(size for _, size in row_groups) or extra.raw_bytes or ratio * entry.bytes
        hashes = entry.hashes if isinstance(entry.hashes, dict) else None
        shards.append(ShardInfo(entry.basename, entry.num_rows, entry.bytes, decoded_size, hashes, row_groups or None))
    if len(formats) > 1:
        raise PrepError(f"{location} lists both Parquet and JSONL. Keep each in a directory of its own.")
    return ShardListing(formats.pop() if formats else "jsonl", shards)
