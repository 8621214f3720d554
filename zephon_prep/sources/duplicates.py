"""Reject shards that would be read twice."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

from zephon_prep.errors import PrepError, format_list
from zephon_prep.formats.registry import CODEC_SUFFIX_PATTERN, parse_source_name
from zephon_prep.storage import Entry, urls

_CODEC_SUFFIX = re.compile(CODEC_SUFFIX_PATTERN + "$", re.IGNORECASE)


def strip_codec_suffix(path: str) -> str:
    return _CODEC_SUFFIX.sub("", path)


def reject_compressed_duplicates(locations: Iterable[str], remedy: str) -> None:
    """Raise PrepError for locations that are equal but for their codec suffix, as `gzip -k` and `zstd -d` leave."""
    variants = defaultdict(list)
    for location in locations:
        address, query = urls.split_query(location)
        variants[strip_codec_suffix(address), query].append(location)
    if duplicates := [" and ".join(group) for group in variants.values() if len(group) > 1]:
        raise PrepError(
            f"these shards differ only in their compression suffix, so their rows would be duplicated. {remedy}:"
            + format_list(duplicates)
        )


def reject_format_duplicates(locations: Iterable[str]) -> None:
    """Raise PrepError for locations that are equal but for their format's suffix, as an export in two formats has."""
    variants = defaultdict(list)
    for location in locations:
        address, query = urls.split_query(location)
        if name := parse_source_name(address):
            variants[name.stem, query].append(location)
    if duplicates := [" and ".join(group) for group in variants.values() if len(group) > 1]:
        raise PrepError(
            "these shards differ only in their format, so their rows would be duplicated. Choose one with --format "
            f"or a glob, or rename one if their rows differ:{format_list(duplicates)}"
        )


def reject_duplicates(locations: Iterable[str]) -> None:
    if repeated := [location for location, count in Counter(locations).items() if count > 1]:
        raise PrepError("these shards are named more than once, which would repeat their rows:" + format_list(repeated))


def reject_links_to_listed(entries: Iterable[Entry]) -> None:
    """Raise PrepError for a symbolic link to a listed shard. Several links to an unlisted file are allowed."""
    by_identity = defaultdict(list)  # avoids resolving every path
    for entry in entries:
        by_identity[entry.size, entry.tag].append(entry.url)
    by_target, resolve = defaultdict(list), cache(os.path.realpath)
    for path in (
        path for paths in by_identity.values() if len(paths) > 1 for path in paths if not urls.get_scheme(path)
    ):
        directory, _, name = path.rpartition("/")
        by_target[resolve(path) if os.path.islink(path) else f"{resolve(directory)}/{name}"].append(path)
    for target, paths in by_target.items():
        if len(paths) > 1:
            root = os.path.commonpath(paths)
            link_targets = (os.path.join(path, "..", os.readlink(path)) for path in filter(os.path.islink, paths))
            targets = [os.path.join(root, os.path.relpath(target, resolve(root))), *map(os.path.normpath, link_targets)]
            if original := min(set(targets).intersection(paths), default=None):
                link = next(path for path in paths if path != original)
                raise PrepError(
                    f"{link} resolves to {original} through a symbolic link, so its rows would be duplicated. "
                    "Remove the link, or exclude it with a glob."
                )
