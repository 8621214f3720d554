"""Hive partitions: the `key=value` directories between a source and its shards."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from urllib.parse import unquote

from zephon_prep.errors import PrepError, quote_name
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import urls

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def is_partition(component: str) -> bool:
    return component.find("=") > 0


def assign_partitions(shards: Sequence[Shard], sources: Sequence[str]) -> None:
    """Set the partitions of `shards`: those below their source, or below the common parent of several `sources`.

    So a pattern that a shell has expanded gives the columns that the pattern itself gives.
    """
    by_store = defaultdict(list)
    for source in sources:
        if not urls.is_http(source):
            by_store[urls.get_origin(source)].append(source + "/")
    # The first and the last in sorted order have the shortest common prefix.
    roots = {origin: _find_common_directory(min(paths), max(paths)) for origin, paths in by_store.items()}
    for shard in shards:
        if "=" in (url := shard.entry.url) or "=" in shard.name:
            root = roots.get(urls.get_origin(url))
            below_root = url.removeprefix(root) if root and url.startswith(root) else ""
            name = shard.name.partition("?")[0] if urls.is_http(url) else shard.name
            shard.partitions = _parse_partitions(max(name, below_root, key=len), shard)


def _find_common_directory(first: str, second: str) -> str:
    pairs = zip(first.split("/")[:-1], second.split("/")[:-1], strict=False)
    return "".join(f"{name}/" for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _parse_partitions(path: str, shard: Shard) -> dict[str, str | None] | None:
    """Return the decoded values by key, or None if there are none. They are text, whatever the column's type."""
    partitions: dict[str, str | None] = {}
    for component in filter(is_partition, path.split("/")[:-1]):
        key, value = map(unquote, component.split("=", 1))
        if key in partitions:
            raise PrepError(
                f"{shard.entry.location} has the partition key {quote_name(key)} twice. "
                "Name a directory below the first as the source."
            )
        partitions[key] = None if value == NULL_VALUE else value
    return partitions or None


def infer_partition_columns(
    shards: Sequence[Shard], columns: Collection[str] | None, recorded: Mapping[str, str]
) -> dict[str, str]:
    """Return the type of each partition key in `columns`. A key in `recorded` keeps its type."""
    keys = dict.fromkeys(key for shard in shards for key in shard.partitions or () if not columns or key in columns)
    return {key: _infer_type(shards, key, recorded.get(key)) for key in keys}


def _infer_type(shards: Sequence[Shard], key: str, recorded_type: str | None) -> str:
    examples: dict[str | None, Shard] = {}  # by value
    for shard in shards:
        if not shard.partitions or key not in shard.partitions:
            other = next(other for other in shards if key in (other.partitions or ()))
            raise PrepError(
                f"{other.entry.location} has the partition key {quote_name(key)}, but {shard.entry.location} does "
                "not. Select shards with the same keys by a glob, or exclude the key with --columns."
            )
        examples.setdefault(shard.partitions[key], shard)
    values = [value for value in examples if value is not None]
    text = next((value for value in values if not _is_int64(value)), None)
    if recorded_type == "int64" and text is not None:
        raise PrepError(
            f"the partition column {quote_name(key)} was published as int64, but is {quote_name(text)} in "
            f"{examples[text].entry.location}. Correct the path, or run `build` with --rebuild to make it a string."
        )
    return recorded_type or ("int64" if values and text is None else "string")


def _is_int64(value: str) -> bool:
    return bool(_INTEGER.fullmatch(value)) and -(2**63) <= int(value) < 2**63
