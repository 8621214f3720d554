"""Zephon's index.json for raw Parquet and JSONL shards, field for field."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

# Zephon recognizes shards by these suffixes alone, in lower case.
ZEPHON_NAME = re.compile(r".*\.(parquet|jsonl(\.(gz|zst|bz2|xz))?)", re.S)


class IndexedShard(msgspec.Struct, gc=False):
    basename: str
    bytes: int
    num_rows: int
    hashes: dict[str, str] = {}
    extra: dict[str, Any] = {}


class _Index(msgspec.Struct):
    format_version: int
    shards: list[IndexedShard]


def encode_shard_index(shards: Sequence[IndexedShard]) -> bytes:
    return msgspec.json.encode(_Index(1, list(shards)))


def read_shard_index(index: bytes) -> list[IndexedShard] | None:
    """Return the shards of `index`, or None if it is an index of another kind."""
    try:
        decoded = msgspec.json.decode(index, type=_Index)
    except ValueError, RecursionError:
        return None
    is_readable = decoded.format_version == 1 and not any(
        shard.basename.endswith(".vortex") for shard in decoded.shards
    )
    return decoded.shards if is_readable else None


def describe_index_kind(index: bytes) -> str:
    """Describe `index`, for the error about an existing index that cannot be replaced."""
    try:
        keys = msgspec.json.decode(index, type=dict[str, msgspec.Raw])
    except ValueError, RecursionError:
        return "corrupt, or not an index"
    if "chunks" in keys:
        return "a litData index"
    if "shards" in keys:
        return "a Zephon index of other shards" if "format_version" in keys else "an MDS index"
    return "of an unknown kind"
