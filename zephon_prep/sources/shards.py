"""The result of listing sources."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from zephon_prep.errors import ShardError, format_list
from zephon_prep.formats.registry import INDEXABLE_FORMATS
from zephon_prep.sources.gaps import Gaps, format_conflicts
from zephon_prep.storage import Entry, Storage


class Shard(msgspec.Struct, gc=False):
    entry: Entry
    name: str  # relative to its source, so that moving the source changes no chunk
    namesake: int = 0  # how many earlier shards have the same name
    split: str | None = None
    format: str | None = None  # set if the content does not tell it
    parameters: Any = None  # for that format; JSON values, which are part of the unit's key
    partitions: dict[str, Any] | None = None  # constant columns from the path, which are part of the unit's key


class ListingRules(NamedTuple):
    """Which files of a directory are shards. The defaults are those of format 1, and of `fetch`."""

    formats: Collection[str] = INDEXABLE_FORMATS  # by name; empty for all that a listing finds by default
    is_explicit: bool = False  # the user chose `formats` with --format
    config: str | None = None  # of a Hub repository
    detect_layouts: bool = False
    has_reader: bool = False  # --reader takes every file
    selects_all: bool = False  # every config, and files that repeat others, as for an evaluation set


FORMAT_1_RULES = ListingRules()
DEFAULT_RULES = ListingRules(formats=(), detect_layouts=True)


class DirectoryContents(NamedTuple):
    """What a layout resolver receives."""

    url: str
    files: dict[str, Entry]  # by relative path, in natural order; without hidden directories
    pattern: str | None  # the glob or template that `files` were matched with
    storage: Storage
    rules: ListingRules


@dataclass
class SourceListing:
    shards: list[Shard] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # location: reason
    failures: list[ShardError] = field(default_factory=list)
    unreachable: set[str] = field(default_factory=set)  # locations that failed, and may exist
    gaps: Gaps = field(default_factory=Gaps)
    warnings: list[str] = field(default_factory=list)
    formats: set[str] = field(default_factory=set)  # of the shards, also of those beyond --limit
    directories: list[list[Shard]] = field(default_factory=list)  # the shards of each directory or glob
    has_config: bool = False  # whether a source has a README with configs
    only_split: str | None = None  # if the sources name one split for all shards, which then have none

    def report_gaps(self, allow_missing: bool) -> tuple[list[str], list[str]]:
        """Return the errors, which prevent publishing, and the warnings."""
        gaps = self.gaps
        errors, warnings = [], list(self.warnings)
        if gaps.conflicts:
            errors.append(format_conflicts(gaps.conflicts, "Remove the stale ones, or select one write with a glob"))
        if gaps.missing and allow_missing:
            warnings.append("these shards are missing:" + format_list(gaps.missing))
        elif gaps.missing:
            errors.append(
                "these shards are missing. Restore them, or pass --allow-missing:" + format_list(gaps.missing)
            )
        if gaps.empty_splits:
            warnings.append("these splits have no shards:" + format_list(gaps.empty_splits))
        return errors, warnings


def sample_evenly[T](entries: list[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced entries, including the first and the last."""
    if len(entries) <= count:
        return entries
    return [entries[(len(entries) - 1) * index // (count - 1)] for index in range(count)]
