"""Reject a source whose directories hold different tables, such as documents and their attributes."""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, partial
from itertools import combinations

from zephon_prep.errors import PrepError, ShardError, quote_name
from zephon_prep.formats.registry import INDEXABLE_FORMATS, SOURCE_FORMATS, open_shard
from zephon_prep.sources.file_selection import get_name_format
from zephon_prep.sources.shards import Shard, sample_evenly
from zephon_prep.sources.sidecars import has_sidecar_name
from zephon_prep.storage import Storage, urls

SAMPLED_GROUPS = 6  # of each of: all groups, top-level directories, and groups with new shards
SAMPLED_ROWS = 32


def reject_unrelated_groups(shards: Iterable[Shard], new_locations: Collection[str], storage: Storage) -> None:
    """Raise PrepError if two groups of `shards` each lack the other's largest field. Reads nothing if none is new."""
    groups: dict[tuple[str, str], Shard] = {}  # one shard of each, a new one if possible
    for shard in shards:
        key = _get_group_key(shard)
        is_first_new = shard.entry.location in new_locations and (
            key not in groups or groups[key].entry.location not in new_locations
        )
        if shard.entry.size and (key not in groups or is_first_new):
            groups[key] = shard
    new = [key for key, shard in groups.items() if shard.entry.location in new_locations]
    if len(groups) < 2 or not new:
        return
    top_level = list({(key[0].partition("/")[0], key[1]): key for key in reversed(groups)}.values())
    keys = {key for candidates in (list(groups), top_level, new) for key in sample_evenly(candidates, SAMPLED_GROUPS)}
    sample = [shard for key, shard in groups.items() if key in keys]
    with ThreadPoolExecutor(storage.connections) as pool:
        is_remote = bool(urls.get_scheme(sample[0].entry.url))
        fields = storage.map(partial(_measure_fields, storage, pool, False), sample, is_remote)

        @cache
        def find_largest_field(index: int) -> str | None:
            sizes = (
                fields[index] if any(fields[index].values()) else _measure_fields(storage, pool, True, sample[index])
            )
            return max(sizes, key=sizes.__getitem__, default=None)

        for first, second in combinations(range(len(sample)), 2):
            if fields[first].keys() <= fields[second].keys() or fields[second].keys() <= fields[first].keys():
                continue
            first_field, second_field = find_largest_field(first), find_largest_field(second)
            if first_field and second_field and first_field not in fields[second] and second_field not in fields[first]:
                raise PrepError(
                    "these shards hold different tables, since each lacks the other's largest field:"
                    f"\n  {sample[first].entry.location} has {quote_name(first_field)}"
                    f"\n  {sample[second].entry.location} has {quote_name(second_field)}"
                    "\nChoose one group by naming its directory or a glob as the source, or with --format. "
                    "To combine them, name the fields with --columns. The first row of a CSV file must be its header."
                )


def _get_group_key(shard: Shard) -> tuple[str, str]:
    """Return the shard's directory, and a label that sets apart the kinds of file that are often not data."""
    directory, _, name = shard.name.rpartition("/")
    format_name = shard.format or get_name_format(name) or ""
    if format_name and SOURCE_FORMATS[format_name].has_text_values:  # without a header, each has other names
        return directory, name
    if not format_name or has_sidecar_name(name) or name.lower().endswith(".json"):
        return directory, re.sub("[0-9]+", "", name)
    return directory, "" if format_name in INDEXABLE_FORMATS else format_name


def _measure_fields(storage: Storage, pool: Executor, needs_sizes: bool, shard: Shard) -> dict[str, int]:
    """Return the size of each field in the first rows. Without `needs_sizes`, declared fields have size 0."""
    sizes: dict[str, int] = {}
    try:
        with storage.open(shard.entry, pool) as file:
            source = open_shard(file, shard.entry.location, shard.format, shard.parameters)
            if not needs_sizes and (names := source.read_field_names()) is not None:
                return dict.fromkeys(names, 0)
            rows = source.read_sample(SAMPLED_ROWS).rows
    except ShardError:  # its conversion reports it
        return sizes
    for row in rows:
        for name, value in row.items() if isinstance(row, dict) else ():
            size = len(value) if isinstance(value, str | bytes) else 0 if value is None else len(str(value))
            sizes[name] = sizes.get(name, 0) + size
    return sizes
