"""One version of a dataset, as its index describes it."""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from zephon_prep.errors import NotFoundError, PrepError
from zephon_prep.formats.listing import ShardListing, parse_listing
from zephon_prep.formats.litdata.config import TokenizerInfo
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.reader.order.hashing import IntArray
from zephon_prep.schema.kinds import decode_schema
from zephon_prep.storage import Entry, Storage, urls

INDEX_NAMES = (INDEX_NAME, "_index.json")  # Zephon reads both


@dataclass(frozen=True, eq=False, repr=False)
class DatasetSnapshot:
    """The part of a `Dataset` that needs no access to its shards."""

    name: str
    url: str
    listing: ShardListing
    storage: Storage = field(default_factory=Storage)
    allow_pickle: bool = False
    in_memory: Mapping[int, Sequence[Any]] | None = None
    pinned: Mapping[str, Entry] = field(default_factory=dict)
    instance_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # shared only with pickled copies

    def __len__(self) -> int:
        return int(self.row_offsets[-1])

    def shard_count(self) -> int:
        return len(self.listing.shards)

    def ids(self) -> IntArray:
        return np.array(range(self.shard_count()) if self.in_memory is None else list(self.in_memory), np.int64)

    def counts(self) -> IntArray:
        """Return the row count of each shard, in the order of `ids()`. A row of a token dataset is one block."""
        return np.diff(self.row_offsets)

    @property
    def format(self) -> str:
        return self.listing.format

    @property
    def path(self) -> str:
        """The directory, without any secret in its URL."""
        return urls.redact_url(self.url)

    @property
    def version(self) -> int | None:
        """None unless `zephon-prep build` wrote the dataset."""
        return self.listing.stamp.version if self.listing.stamp else None

    @property
    def block_size(self) -> int | None:
        """None unless the dataset holds tokens."""
        return self.listing.layout.block_size

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        """None unless `zephon-prep build` tokenized the dataset."""
        return self.listing.layout.tokenizer

    @property
    def is_remote(self) -> bool:
        return bool(urls.get_scheme(self.url))

    @cached_property
    def recorded_schema(self) -> pa.Schema | None:
        stamp = self.listing.stamp
        try:
            return decode_schema(stamp.schema) if stamp and stamp.schema else None
        except ValueError, OSError, pa.ArrowException:
            raise PrepError(f"the index of {self.path} is corrupt: its schema cannot be read.") from None

    @cached_property
    def row_offsets(self) -> IntArray:
        """The index of each shard's first row, then the row count."""
        return np.cumsum([0, *(shard.row_count for shard in self.listing.shards)], dtype=np.int64)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for copies of a dataset, at any location."""
        shards = [(shard.name, shard.row_count, shard.size) for shard in self.listing.shards]
        return hashlib.sha256(msgspec.msgpack.encode([shards, self.listing.revision, self.block_size])).hexdigest()[:32]


def read_index(url: str, storage: Storage, block_size: int | None) -> ShardListing | None:
    """Return the current index of the directory `url`, or None if it has none."""
    for name in INDEX_NAMES:
        location = urls.join(url, name)
        with suppress(NotFoundError):
            return parse_listing(storage.read(location), urls.redact_url(location), block_size)
    return None
