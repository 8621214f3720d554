"""Keep one copy of a shard whose source has moved.

An orphan is a fetched file whose source is not in the current listing. It is kept unless another file has its content.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from zephon_prep.catalog.fetched import FetchDirectory, Manifest
from zephon_prep.errors import NotFoundError, PrepError
from zephon_prep.operations.fetch.naming import get_preferred_name
from zephon_prep.sources import gaps
from zephon_prep.sources.duplicates import reject_compressed_duplicates, strip_codec_suffix
from zephon_prep.sources.shards import Shard, SourceListing

_REMEDY = "Delete the earlier copies and pass --allow-removed; or, if the data differs, name both in one command"


def find_orphans(listing: SourceListing, manifest: Manifest) -> Manifest:
    listed = {shard.entry.location for shard in listing.shards} | listing.unreachable
    return {location: copy for location, copy in manifest.items() if location not in listed}


def find_predecessors(shards: Sequence[Shard], manifest: Manifest, orphans: Manifest) -> dict[str, str]:
    """Map each new source that would get an orphan's name to that orphan's source."""
    new_names = {
        shard.entry.location: get_preferred_name(shard) for shard in shards if shard.entry.location not in manifest
    }
    counts = Counter(new_names.values())
    owners = {copy.name: location for location, copy in orphans.items()}
    return {location: owners[name] for location, name in new_names.items() if name in owners and counts[name] == 1}


def reject_stale_copies(
    shards: Sequence[Shard], manifest: Manifest, orphans: Manifest, directory: FetchDirectory
) -> None:
    """Raise PrepError if an orphan is a listed shard in another compression, or in a series of another total."""
    written = {location: copy.name for location, copy in orphans.items() if copy.identity}
    if not written:
        return
    names = (
        manifest[shard.entry.location].name if shard.entry.location in manifest else get_preferred_name(shard)
        for shard in shards
    )
    _reject_variants(set(map(directory.get_path, names)), set(map(directory.get_path, written.values())))
    # A name with a prefix does not resemble the preferred one, so the sources are compared too.
    _reject_variants({shard.entry.location for shard in shards}, set(written))


def _reject_variants(listed_paths: set[str], orphan_paths: set[str]) -> None:
    listed_by_stem = {strip_codec_suffix(path): path for path in listed_paths}
    totals: dict[object, dict[int | None, gaps.Member]] = defaultdict(dict)
    for member in filter(None, map(gaps.parse_member, sorted(listed_paths))):
        totals[member.series].setdefault(member.total, member)
    variants, conflicting = set(), []
    for path in sorted(orphan_paths - listed_paths):
        if listed_path := listed_by_stem.get(strip_codec_suffix(path)):
            variants |= {path, listed_path}
        orphan = gaps.parse_member(path)
        if orphan and orphan.series in totals and orphan.total not in totals[orphan.series]:
            conflicting += [orphan, *totals[orphan.series].values()]
    reject_compressed_duplicates(sorted(variants), _REMEDY)
    if conflicts := gaps.find_conflicts(conflicting):
        raise PrepError(gaps.format_conflicts(conflicts, _REMEDY))


def delete_duplicate_orphans(orphan_locations: Collection[str], directory: FetchDirectory) -> list[str]:
    """Delete each orphan whose bytes a listed source's file has too, and return the deleted names."""
    manifest = directory.read_manifest()
    names_by_checksum = defaultdict(list)
    for location, copy in manifest.items():
        if copy.size and location not in orphan_locations:
            names_by_checksum[copy.size, copy.crc32].append(copy.name)

    @cache
    def hash_file(name: str) -> bytes | None:
        try:
            if (entry := directory.storage.stat(directory.get_path(name))) is None:
                return None
        except NotFoundError:
            return None
        with ThreadPoolExecutor(directory.storage.connections) as pool, directory.storage.open(entry, pool) as file:
            file.prefetch([(0, file.size)])
            return hashlib.file_digest(file, "sha256").digest()

    duplicates = {}
    for location in sorted(manifest.keys() & orphan_locations):
        copy = manifest[location]
        candidates = [name for name in names_by_checksum[copy.size, copy.crc32] if name != copy.name]
        if candidates and hash_file(copy.name) and hash_file(copy.name) in map(hash_file, candidates):
            directory.storage.delete(directory.get_path(copy.name))
            duplicates[location] = copy.name
    if duplicates:
        directory.update_manifest(lambda _: dict.fromkeys(duplicates))
    return list(duplicates.values())
