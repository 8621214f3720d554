"""Read and write files by URL: identity, retries, atomic writes and compare-and-swap."""

from zephon_prep.storage.backend import Entry, ShardFile, Snapshot
from zephon_prep.storage.store import Storage

__all__ = ["Entry", "ShardFile", "Snapshot", "Storage"]
