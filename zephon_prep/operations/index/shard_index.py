"""Bring Zephon's index of a directory of raw shards up to date.

index.json contains only Zephon's fields. A separate cache records the file identity of each row count, so it is valid
whichever run wrote it last.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from zephon_prep.catalog.directory import METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.errors import DataError, NotFoundError, PrepError, ShardError, format_list, raise_failures
from zephon_prep.formats.base import FormatInfo
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.formats.registry import SOURCE_FORMATS, load_format, open_raw_shard, parse_shard_name
from zephon_prep.formats.zephon_index import ZEPHON_NAME, IndexedShard
from zephon_prep.operations.index.metadata_tasks import read_metadata
from zephon_prep.options.maintenance import IndexOptions
from zephon_prep.pipeline.source_changes import check_removed, find_recent_shards, has_lost_most_rows
from zephon_prep.sources import gaps
from zephon_prep.sources.duplicates import reject_compressed_duplicates
from zephon_prep.sources.file_filters import find_sidecars, get_skip_reason
from zephon_prep.sources.shards import Shard, SourceListing
from zephon_prep.storage import Entry, ShardFile, urls

COUNTS = (METADATA_DIRECTORY, "counts.json")
_Counts = dict[str, tuple[str, IndexedShard]]  # by name: the file's cache key, and its index entry


class SelectedShards(NamedTuple):
    format: str
    entries: dict[str, Entry]  # by name, in Zephon's order
    skipped: dict[str, str]


class ShardCounts(NamedTuple):
    shards: list[IndexedShard]
    read: list[str]
    deferred: list[str]


def select_shards(files: Mapping[str, Entry], directory: DatasetDirectory, format_name: str | None) -> SelectedShards:
    by_format: dict[str, dict[str, Entry]] = {}
    skipped = {}
    sidecars = find_sidecars(files)
    has_zephon_shard = any(ZEPHON_NAME.fullmatch(name) and not get_skip_reason(name) for name in files)
    for name, entry in sorted(files.items()):
        is_metadata = name in sidecars or (has_zephon_shard and name.lower().endswith(".json"))
        reason, shard_name = get_skip_reason(name) or ("metadata" if is_metadata else None), parse_shard_name(name)
        if shard_name and not reason and format_name in (None, shard_name.format.name):
            by_format.setdefault(shard_name.format.name, {})[name] = entry
        elif name != INDEX_NAME and not name.startswith(".zephon-prep"):
            skipped[entry.location] = reason or f"not {format_name}"
    if len(by_format) > 1:
        raise PrepError(f"{directory} has both Parquet and JSONL, but an index has one format. Pass --format.")
    selected = SelectedShards(*next(iter(by_format.items()), (format_name or next(iter(SOURCE_FORMATS)), {})), skipped)
    locations = [entry.location for entry in selected.entries.values()]
    reject_compressed_duplicates(locations, "Remove or rename one")
    if conflicts := gaps.find_conflicts(map(gaps.parse_member, locations)):
        raise PrepError(gaps.format_conflicts(conflicts, "Remove the stale ones"))
    return selected


def check_missing_shards(
    selected: SelectedShards, previous_shards: list[IndexedShard], directory: DatasetDirectory, allow_missing: bool
) -> list[str]:
    """Raise PrepError if an `-of-N` series has gaps. Return them as warnings if the previous index had gaps too."""
    current, previous = (
        gaps.find_directory_gaps([urls.redact_url(directory.get_path(name)) for name in names], directory.storage)
        for names in (selected.entries, [shard.basename for shard in previous_shards])
    )
    errors, warnings = SourceListing(gaps=current).report_gaps(allow_missing or bool(previous.missing))
    raise_failures(errors)
    return warnings


def count_shard_rows(
    selected: SelectedShards, previous_shards: list[IndexedShard], directory: DatasetDirectory, options: IndexOptions
) -> ShardCounts:
    """Count the rows of new and changed shards. A dry run reads none, and keeps their previous counts."""
    previous = {shard.basename: shard for shard in previous_shards}
    removed = [directory.get_path(name) for name in previous if name not in selected.entries]
    check_removed(removed, options)
    keys = {name: _get_cache_key(entry) for name, entry in selected.entries.items() if entry.is_identified}
    counts = {name: cached for name, cached in _read_counts(directory).items() if cached[0] == keys.get(name)}
    changed = [Shard(entry, name) for name, entry in selected.entries.items() if name not in counts]
    recent = find_recent_shards(changed, options)
    pending = [shard.entry for shard in changed if shard.entry.location not in recent]
    if pending and not options.dry_run:
        _update_counts(pending, SOURCE_FORMATS[selected.format], counts, directory, options)
    known = previous | {name: shard for name, (_, shard) in counts.items()}
    emptied = [
        f"{urls.redact_url(directory.get_path(name))}: {known[name].num_rows:,} of {previous[name].num_rows:,} rows"
        for name in selected.entries
        if name in previous and has_lost_most_rows(previous[name].num_rows, known[name].num_rows)
    ]
    check_removed(emptied, options, "down to less than half of the rows")
    if recent and not pending and not known.keys() & selected.entries.keys():
        raise PrepError("all shards are younger than --min-age.")
    shards = [known[name] for name in selected.entries if name in known]
    return ShardCounts(shards, [entry.location for entry in pending], sorted(recent))


def describe_unsupported_names(selected: SelectedShards) -> list[str]:
    unsupported = [name for name in selected.entries if not ZEPHON_NAME.fullmatch(name)]
    advice = (
        "Zephon itself reads only names that end in .parquet, .jsonl or .jsonl.gz, .zst, .bz2, .xz. "
        "These are indexed for zephon_prep.reader; for Zephon, rename them or use `build`:"
    )
    return [advice + format_list(unsupported, max_items=5)] if unsupported else []


def _get_cache_key(entry: Entry) -> str:
    """Include the ctime, since a local file can be rewritten with the same size and mtime."""
    return f"{entry.identity}:{entry.ctime_ns}" if entry.ctime_ns else entry.identity


def _update_counts(
    pending: list[Entry], info: FormatInfo, counts: _Counts, directory: DatasetDirectory, options: IndexOptions
) -> None:
    failures, cached_count = {}, len(counts)
    try:
        for entry, outcome in read_metadata(partial(_read_index_entry, info), pending, options, not info.has_footer):
            if isinstance(outcome, ShardError):
                failures[entry.url] = outcome
            else:
                counts[outcome.basename] = (_get_cache_key(entry), outcome)
    finally:
        if len(counts) > cached_count:  # also after a failure or Ctrl-C, so that the next run reads only the rest
            directory.storage.put(directory.get_path(*COUNTS), msgspec.json.encode(counts))
    raise_failures([failures[url] for url in sorted(failures)])


def _read_index_entry(info: FormatInfo, file: ShardFile, location: str) -> IndexedShard:
    """Read a shard in the format that its name gives. Recognizing its content costs a request, so only errors do."""
    basename = location.rpartition("/")[2]
    shard = load_format(info)(info, file, location, parse_shard_name(basename))
    try:
        entry = shard.read_index_entry(basename)
    except DataError:
        if (shard := open_raw_shard(file, location)).info == info:
            raise
    else:
        if shard.name and shard.name.is_compressed == bool(shard.codec):
            return entry
    content = shard.info.title + ("" if shard.info.has_footer else f" ({shard.codec or 'not compressed'})")
    raise DataError(f"{location} contains {content}, but readers select the format by file name. Rename it.")


def _read_counts(directory: DatasetDirectory) -> _Counts:
    with suppress(NotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(directory.storage.read(directory.get_path(*COUNTS)), type=_Counts)
    return {}
