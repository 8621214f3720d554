"""litData's index.json, with our own metadata under one extra key."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from isal import isal_zlib

INDEX_NAME = "index.json"
FORMAT_VERSION = 2
CHECKSUM_KEY = "zephon_prep_checksum"  # beside our main key, so that corruption of either name is detected
_CHECKSUM_MEMBER = re.compile(rb',"%s":"([0-9a-f]{8})"}$' % CHECKSUM_KEY.encode())


class Chunk(msgspec.Struct, gc=False):
    filename: str
    chunk_size: int  # rows
    chunk_bytes: int  # stored; but decompressed for whole-file zstd, as is the checksum
    inflated_bytes: int
    hashes: dict[str, str]
    dim: int | None = None  # tokens, in a token chunk
    chunk_zip_bytes: int | msgspec.UnsetType = msgspec.UNSET  # stored, for whole-file zstd

    @property
    def stored_bytes(self) -> int:
        return self.chunk_zip_bytes or self.chunk_bytes

    def get_file_sizes(self) -> dict[str, int]:
        """Return the files that may hold this chunk, with their sizes: litdata decompresses local zstd files."""
        return {self.filename: self.stored_bytes, get_decompressed_name(self.filename): self.chunk_bytes}


class IndexMetadata(msgspec.Struct, omit_defaults=True):
    """Our key in the index."""

    format: int
    version: int
    version_id: str
    rows: int
    schema: str  # Arrow's IPC form of the union of all chunks' schemas, in base64
    removed: bool = False  # the index of a removed split, which lists no chunks
    fence: str = ""  # changed by gc, so that the conditional write of a paused writer fails


class _MetadataEnvelope(msgspec.Struct):
    zephon_prep: IndexMetadata | None = None


def get_decompressed_name(filename: str) -> str:
    return filename.replace(".zstd.", ".")


def read_index_metadata(index: bytes) -> IndexMetadata | None:
    """Return our metadata in `index`, or None if another tool wrote it."""
    try:
        return msgspec.json.decode(index, type=_MetadataEnvelope).zephon_prep
    except msgspec.DecodeError:
        return None


def encode_index(
    chunks: Sequence[Chunk], config: dict[str, Any], metadata: IndexMetadata, updated_at: float | str
) -> bytes:
    # litdata keys its cache on `updated_at`.
    contents = {} if metadata.removed else {"config": config, "chunks": chunks}
    return add_checksum(msgspec.json.encode({"zephon_prep": metadata, "updated_at": str(updated_at), **contents}))


def add_checksum(index: bytes) -> bytes:
    """Append the checksum member to an index in compact JSON."""
    return b'%s,"%s":"%08x"}' % (index[:-1], CHECKSUM_KEY.encode(), isal_zlib.crc32(index))


def has_valid_checksum(index: bytes) -> bool:
    """Whether an index of valid JSON matches its checksum. Whitespace between its tokens does not count."""
    compact = index if _CHECKSUM_MEMBER.search(index[-64:]) else msgspec.json.format(index, indent=-1)
    member = _CHECKSUM_MEMBER.search(compact[-64:])
    return member is not None and int(member[1], 16) == isal_zlib.crc32(compact[: -len(member[0])] + b"}")


def create_arrow_config(names: Sequence[str], chunk_bytes: int, is_compressed: bool) -> dict[str, Any]:
    """Return the `config` of Arrow chunks. They are self-describing, but the readers require the pytree keys."""
    config = create_item_config({(name,): "json" for name in names}, chunk_bytes, is_compressed=False)
    return config | {"ipc_compression": "zstd" if is_compressed else None}


def create_item_config(leaves: Mapping[tuple[str, ...], str], chunk_bytes: int, is_compressed: bool) -> dict[str, Any]:
    """Return the `config` of item chunks. `leaves` maps each path of keys to its serializer, in item order."""
    return {
        "chunk_bytes": chunk_bytes,
        "chunk_size": None,
        "compression": "zstd" if is_compressed else None,
        "ipc_compression": None,
        "data_format": list(leaves.values()),
        "data_spec": json.dumps([1, _create_tree_spec(list(leaves))]),
        "encryption": None,
        "item_loader": "PyTreeLoader",
    }


def _create_tree_spec(paths: list[tuple[str, ...]]) -> dict[str, Any]:
    if paths == [()]:
        return {"type": None, "context": None, "children_spec": []}
    members: dict[str, list[tuple[str, ...]]] = {}
    for path in paths:
        members.setdefault(path[0], []).append(path[1:])
    children = [_create_tree_spec(subpaths) for subpaths in members.values()]
    return {"type": "builtins.dict", "context": json.dumps(list(members)), "children_spec": children}
