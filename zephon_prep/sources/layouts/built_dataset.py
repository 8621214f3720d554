"""A litData dataset as a source. One reading of its index lists the chunks, so a run sees a single version."""

import re

import msgspec

from zephon_prep.errors import NotFoundError, PrepError
from zephon_prep.formats.checksums import list_checkable_algorithms
from zephon_prep.formats.listing import ShardInfo, ShardListing, parse_listing
from zephon_prep.formats.litdata.config import Layout
from zephon_prep.formats.litdata.index import INDEX_NAME, read_index_metadata
from zephon_prep.sources.partitions import is_partition
from zephon_prep.sources.shards import DirectoryContents, Shard
from zephon_prep.storage import Entry, urls

FORMAT = "litdata"
_CHUNK_PATH = re.compile(r"(.*/)?chunk-[^/]*\.bin", re.S)


def resolve_built_dataset(contents: DirectoryContents) -> list[Shard] | None:
    """Return the chunks of the dataset in the directory, or of the splits and partitions below it."""
    files, rules = contents.files, contents.rules
    if rules.formats and FORMAT not in rules.formats:
        return None
    prefixes = [name.removesuffix(INDEX_NAME) for name in files if name.rpartition("/")[2] == INDEX_NAME]
    chunk_prefixes = {match[1] or "" for name in files if (match := _CHUNK_PATH.fullmatch(name))}
    if chunk_prefixes.isdisjoint(prefixes):
        return None
    if "" in prefixes and (others := sorted(chunk_prefixes.intersection(prefixes) - {""})):
        raise PrepError(
            f"{urls.redact_url(contents.url)} has an {INDEX_NAME}, and another built dataset in {others[0]}. "
            "Move that dataset, or name it as the source."
        )
    return [shard for prefix in ([""] if "" in prefixes else prefixes) for shard in _list_chunks(contents, prefix)]


def _get_split(prefix: str, index: Entry) -> str | None:
    """Return the one directory of `prefix` that is not a partition."""
    directories = [name for name in prefix.split("/")[:-1] if not is_partition(name)]
    if len(directories) > 1:
        raise PrepError(
            f"{urls.get_parent(index.location)} is a built dataset {len(directories)} directories below the source. "
            "Name each dataset, or the directory directly above its splits, as a source."
        )
    return next(iter(directories), None)


def _list_chunks(contents: DirectoryContents, prefix: str) -> list[Shard]:
    index = contents.files[prefix + INDEX_NAME]
    data = contents.storage.read(index.url)
    if prefix and (metadata := read_index_metadata(data)) and metadata.removed:
        return []
    listing = parse_listing(data, index.location, block_size=1)  # so that tokens need not record theirs
    if listing.format != FORMAT:
        raise PrepError(f"{index.location} lists {listing.format} shards, not chunks. Name each source separately.")
    if listing.layout.block_size:
        raise PrepError(
            f"{urls.get_parent(index.location)} holds blocks of tokens, not rows, so it cannot be a source. "
            "Build from the dataset or the shards that it was tokenized from."
        )
    # Only what decoding needs: the parameters are part of each unit's key.
    layout = msgspec.to_builtins(msgspec.structs.replace(listing.layout, types=None))
    shards, split = [], _get_split(prefix, index)
    for chunk in (chunk for chunk in listing.shards if chunk.row_count):
        name, entry = _find_chunk(contents, prefix + chunk.name, listing.layout, index)
        parameters = _create_parameters(chunk, listing, layout)
        # The checksum of whole-file zstd is that of the decompressed chunk, so storage cannot verify it.
        sha256 = None if listing.layout.whole_file_zstd else (chunk.hashes or {}).get("sha256")
        # A chunk that an index lists is complete, so it has no age for --min-age to wait for.
        entry = msgspec.structs.replace(entry, sha256=sha256 and sha256.lower(), modified=None)
        shards.append(Shard(entry, name, split=split, format=FORMAT, parameters=parameters))
    return shards


def _create_parameters(chunk: ShardInfo, listing: ShardListing, layout: object) -> dict[str, object]:
    """Return the JSON form of `ChunkParameters`."""
    hashes = chunk.hashes or {}
    return {
        "row_count": chunk.row_count,
        "decoded_size": chunk.decoded_size,
        "hashes": {name: hashes[name] for name in list_checkable_algorithms(hashes)[:1]},
        "layout": layout,
        "schema": listing.stamp.schema if listing.stamp else None,
    }


def _find_chunk(contents: DirectoryContents, name: str, layout: Layout, index: Entry) -> tuple[str, Entry]:
    """Return the name and the file of a chunk, which litdata may have replaced with the decompressed one."""
    names = dict.fromkeys([name, name.replace(f".{layout.compression}.bin", ".bin")])
    if listed := next(filter(contents.files.__contains__, names), None):
        return listed, contents.files[listed]
    # The index may have been published after the directory was listed.
    [entry] = contents.storage.stat_many([url := urls.join(contents.url, name)])
    if isinstance(entry, Entry):
        return name, entry
    if entry is None or isinstance(entry, NotFoundError):
        raise PrepError(f"{urls.redact_url(url)} is missing, but {index.location} lists it. Restore or repair it.")
    raise entry
