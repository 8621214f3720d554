"""Check for removed sources, and reserve file names in the manifest before `fetch` writes them."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from zephon_prep.catalog.fetched import FetchDirectory, FetchedFile, Manifest
from zephon_prep.catalog.jobs import Job, record_job
from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError, format_list
from zephon_prep.operations.fetch import relocation
from zephon_prep.operations.fetch.naming import assign_names
from zephon_prep.options.models import FetchOptions
from zephon_prep.options.parsing import get_stored_options
from zephon_prep.pipeline.source_changes import check_removed
from zephon_prep.sources.shards import Shard, SourceListing
from zephon_prep.storage import Entry, local, urls


def check_removed_sources(listing: SourceListing, manifest: Manifest, options: FetchOptions) -> list[str]:
    """Return the sources that the same SOURCE arguments no longer list. A listing cut by --limit removes none."""
    sizes, listed_by = {shard.entry.location: shard.entry.size for shard in listing.shards}, get_sources_digest(options)
    fetched = [location for location, copy in manifest.items() if copy.size and copy.listed_by == listed_by]
    is_complete = not listing.failures and len(sizes) != options.limit
    removed = [location for location in fetched if is_complete and location not in sizes]
    removed_or_empty = removed + [location for location in fetched if sizes.get(location) == 0]
    check_removed(removed_or_empty, options, "gone or empty", of="the last fetch")
    return removed


class NameReservations(NamedTuple):
    manifest: Manifest  # has a name for each shard that has no predecessor
    files: dict[str, Entry]  # all files in the directories of those names
    predecessors: dict[str, str]  # see `find_predecessors`


def reserve_names(
    shards: Sequence[Shard],
    listing: SourceListing,
    removed: Sequence[str],
    previous_manifest: Manifest,
    directory: FetchDirectory,
    options: FetchOptions,
) -> NameReservations:
    """Reserve a name for each of `shards`. A predecessor keeps its name until the contents have been compared."""
    files = directory.list_copies(assign_names(shards, previous_manifest).values())
    orphans = relocation.find_orphans(listing, previous_manifest)
    deleted = [location for location, copy in orphans.items() if copy.identity and copy.name not in files]
    for location in deleted:
        del orphans[location]
    relocation.reject_stale_copies(shards, previous_manifest, orphans, directory)
    predecessors = relocation.find_predecessors(shards, previous_manifest, orphans)
    unmatched_shards = [shard for shard in shards if shard.entry.location not in predecessors]
    locations, listed_by = [shard.entry.location for shard in unmatched_shards], get_sources_digest(options)

    def get_changes(manifest: Manifest) -> dict[str, FetchedFile | None]:
        changes: dict[str, FetchedFile | None] = {}
        changes |= {location: replace(manifest[location], listed_by="") for location in removed if location in manifest}
        dropped = {location for location in deleted if manifest.get(location) == previous_manifest[location]}
        names = assign_names(
            unmatched_shards, {location: copy for location, copy in manifest.items() if location not in dropped}
        )
        if foreign := [
            names[location] for location in locations if location not in manifest and names[location] in files
        ]:
            raise PrepError(
                f"{directory} contains files that `fetch` did not write. "
                "They were left untouched. Move them, or choose another directory:" + format_list(foreign)
            )
        changes.update(dict.fromkeys(dropped))
        return changes | {
            location: replace(manifest.get(location) or FetchedFile(names[location]), listed_by=listed_by)
            for location in locations
        }

    if options.dry_run or not shards:
        planned = previous_manifest | get_changes(previous_manifest)
        return NameReservations({location: copy for location, copy in planned.items() if copy}, files, predecessors)
    manifest = directory.update_manifest(get_changes)
    record_job(directory, Job("fetch", get_stored_options(options)))
    if not directory.is_remote:
        for parent in {urls.get_parent(entry.url) for name, entry in files.items() if local.PARTIAL_PREFIX in name}:
            local.delete_partial_files(parent)
    return NameReservations(manifest, files, predecessors)


def get_sources_digest(options: FetchOptions) -> str:
    return compute_digest(get_stored_options(options)["sources"])
