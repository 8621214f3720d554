"""`Dataset`: one version of a dataset, described by its index. It holds no file and no thread."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from zephon_prep.formats.listing import ShardInfo, ShardListing
from zephon_prep.formats.litdata.declared_types import get_declared_schema
from zephon_prep.reader.fields import infer_schema, read_samples
from zephon_prep.reader.io.cache import Cache
from zephon_prep.reader.io.discovery import discover_dataset
from zephon_prep.reader.io.registry import get_format
from zephon_prep.reader.io.snapshot import DatasetSnapshot
from zephon_prep.storage import Storage, urls


class Dataset(DatasetSnapshot):
    @classmethod
    def from_path(
        cls,
        name: str,
        path: str | os.PathLike[str],
        fmt: str | None = None,
        *,
        version: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        block_size: int | None = None,
        allow_pickle: bool = False,
        allow_unlisted: bool = False,
    ) -> Dataset:
        """Open a directory, or one raw shard. Later publishes to the directory do not change this object or its rows.

        `fmt` is litdata, parquet or jsonl; it is inferred by default. `version` is a number from `zephon-prep
        versions`. `block_size` is for token datasets that do not record theirs. `allow_unlisted` accepts raw shards
        that would go unread: those that the index omits, and those in subdirectories.
        """
        url, storage = urls.make_absolute(path), Storage(dict(storage_options or {}))
        url, listing, pinned = discover_dataset(url, storage, fmt, version, block_size, allow_unlisted)
        return cls(name, url, listing, storage, allow_pickle, pinned=pinned)

    @classmethod
    def from_dict(cls, name: str, shards: Mapping[int, Sequence[Any]]) -> Dataset:
        """Make a dataset of rows in memory, by shard id, for tests."""
        in_memory = {shard_id: list(shards[shard_id]) for shard_id in sorted(shards)}
        listed = [ShardInfo(str(shard_id), len(rows), 0, 0) for shard_id, rows in in_memory.items()]
        return cls(name, "", ShardListing("memory", listed), in_memory=in_memory)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("a Dataset only describes its rows. Read them with DatasetInspector(dataset) or a Loader.")

    def __repr__(self) -> str:
        version = f", version {self.version}" if self.version else ""
        return f"<Dataset {self.name!r}: {self.format}{version}, {len(self):,} rows in {self.shard_count():,} shards>"

    @cached_property
    def schema(self) -> pa.Schema | None:
        """From the index. If that holds none, the first shard's; None if the rows are not dicts."""
        if self.listing.stamp or self.block_size or not len(self):
            return self.recorded_schema
        if schema := get_declared_schema(self.listing.layout):
            return schema
        return infer_schema(read_samples(self, [int(np.flatnonzero(self.counts())[0])], None, Cache(None, None))[0])

    @cached_property
    def content_digests(self) -> dict[str, str]:
        """Digests of raw shards by kind, read from storage at first use. Empty for other formats."""
        return get_format(self).compute_digests(self) if len(self) else {}
