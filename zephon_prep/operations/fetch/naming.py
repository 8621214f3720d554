"""Assign file names to fetched shards: unique, inside the directory, and the source's own where possible."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from zephon_prep.catalog.fetched import Manifest
from zephon_prep.catalog.records import compute_digest
from zephon_prep.formats.registry import parse_shard_name
from zephon_prep.sources import file_filters, gaps
from zephon_prep.sources.duplicates import strip_codec_suffix
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import urls

MAX_SEGMENT_BYTES = 200  # file systems allow 255, and a prefix and a suffix may be added
_UNSAFE_CHARACTER = re.compile(r"[\x00-\x1f\x7f\\]")


def assign_names(shards: Sequence[Shard], manifest: Manifest) -> dict[str, str]:
    """Return a name for each location. Names in `manifest` never change."""
    names = {location: copy.name for location, copy in manifest.items()}
    preferred = {shard.entry.location: get_preferred_name(shard) for shard in shards}
    new_names = {location: name for location, name in preferred.items() if location not in names}
    merged = _find_merged_series(preferred)
    # Prefix a digest of the source's directory first, so that a numbered series keeps a common prefix.
    for get_source in (_get_source_directory, str):
        use_counts = _count_name_uses([*names.values(), *new_names.values()])
        for location, name in new_names.items():
            if use_counts[_get_name_key(name)] > 1 or (get_source is _get_source_directory and location in merged):
                new_names[location] = _add_digest_prefix(name, get_source(location))
    return names | new_names


def _get_name_key(name: str) -> str:
    """Return a key shared by names that conflict: they differ only in case (as on macOS) or in the codec suffix."""
    return strip_codec_suffix(name.casefold())


def _find_merged_series(names: dict[str, str]) -> set[str]:
    """Return the locations of series from different directories whose names would form one series with two totals."""
    totals: dict[object, dict[str, int | None]] = defaultdict(dict)
    for location, name in names.items():
        if member := gaps.parse_member(name):
            totals[member.series][location] = member.total
    return {location for series in totals.values() if len(set(series.values())) > 1 for location in series}


def get_preferred_name(shard: Shard) -> str:
    location = shard.entry.location
    name = shard.name.partition("?")[0] if "?" in location and urls.is_http(location) else shard.name
    # Leading dots and underscores would escape the directory, or hide the shard from `build`.
    segments = [_UNSAFE_CHARACTER.sub("_", segment).lstrip("._") for segment in name.split("/")]
    name = "/".join(
        segment.encode()[-MAX_SEGMENT_BYTES:].decode(errors="ignore").lstrip("._") for segment in segments if segment
    )
    if not parse_shard_name(name):
        return f"{name or 'shard'}-{compute_digest(location)[:16]}"  # the task appends the detected format's suffix
    return _add_digest_prefix(name, location) if file_filters.get_exclusion_reason(name) else name


def _get_source_directory(location: str) -> str:
    address, query = urls.split_query(location)
    return urls.get_parent(address) + query


def _add_digest_prefix(name: str, source: str) -> str:
    directory, slash, file = name.rpartition("/")
    return f"{directory}{slash}{compute_digest(source)[:12]}-{file}"


def _count_name_uses(names: Iterable[str]) -> Counter[str]:
    """Count the uses of each name key. A directory uses its name too."""
    keys = [_get_name_key(name) for name in names]
    return Counter([*keys, *{str(directory) for name in keys for directory in PurePosixPath(name).parents}])
