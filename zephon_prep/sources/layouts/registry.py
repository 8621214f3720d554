"""The resolvers of indexed layouts. Each returns a directory's shards, or None if the directory has another layout."""

from zephon_prep.sources.layouts.built_dataset import resolve_built_dataset
from zephon_prep.sources.layouts.saved_dataset import resolve_saved_dataset
from zephon_prep.sources.shards import DirectoryContents, Shard

RESOLVERS = [resolve_built_dataset, resolve_saved_dataset]


def resolve_layout(contents: DirectoryContents) -> list[Shard] | None:
    return next((shards for resolve in RESOLVERS if (shards := resolve(contents)) is not None), None)
