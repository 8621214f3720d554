"""List the sources, and validate the listing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from zephon_prep.catalog.directory import CHUNK_NAME
from zephon_prep.catalog.records import Version
from zephon_prep.errors import PrepError, format_list, raise_failures
from zephon_prep.formats.registry import parse_source_name
from zephon_prep.options.build import BuildOptions
from zephon_prep.options.models import FetchOptions
from zephon_prep.options.values import map_location
from zephon_prep.pipeline.source_changes import check_removed_shards
from zephon_prep.sources.content import needs_content
from zephon_prep.sources.field_check import reject_unrelated_groups
from zephon_prep.sources.file_filters import NOT_INDEXABLE
from zephon_prep.sources.file_selection import NEW_FORMAT
from zephon_prep.sources.listing import list_shards
from zephon_prep.sources.shards import FORMAT_1_RULES, ListingRules, SourceListing
from zephon_prep.storage import urls


def list_sources(options: FetchOptions, rules: ListingRules = FORMAT_1_RULES) -> SourceListing:
    """List the shards of `options.sources`. Raise PrepError if there are none."""
    storage = options.create_source_storage()
    listing = list_shards(options.sources, storage, options.out, options.limit, options.allow_missing, rules)
    if listing.shards or listing.gaps.missing:
        return listing
    raise_failures(listing.failures)
    sources = ", ".join(map_location(source, urls.redact_url) for source in options.sources[:5])
    if not rules.detect_layouts and any(CHUNK_NAME.search(location) for location in listing.skipped):
        raise PrepError(f"{sources} is a built dataset, not JSONL or Parquet shards. To update it, use `reindex`.")
    skipped = format_list([f"{location} ({reason})" for location, reason in listing.skipped.items()])
    noun, remedy = "JSONL or Parquet shards", ""
    if rules.detect_layouts:
        noun, remedy = "shards", " To read other files, pass --format or --reader." if skipped else ""
    raise PrepError(f"no {noun} found in {sources}.{remedy}{skipped and f' Skipped:{skipped}'}")


def validate_listing(listing: SourceListing, published: Iterable[Version], options: FetchOptions) -> list[str]:
    """Raise PrepError if shards are missing, and otherwise return the warnings."""
    errors, warnings = listing.report_gaps(options.allow_missing)
    if errors:
        raise PrepError("\n".join([*errors, *warnings, *map(str, listing.failures)]))
    if not any(urls.get_scheme(shard.entry.url) for shard in listing.shards):
        raise_failures(listing.failures)  # probably a typo; remote shards are worth converting meanwhile
    if not listing.failures:
        check_removed_shards(published, listing.shards, options)
    return warnings


def describe_unread_files(listing: SourceListing, formats: Collection[str]) -> list[str]:
    """Return warnings for the files that seem to hold rows, but that the dataset's recorded rules leave out."""
    new = [location for location, reason in listing.skipped.items() if reason == NEW_FORMAT]
    unindexable = [
        location
        for location, reason in listing.skipped.items()
        if reason == NOT_INDEXABLE and (parse_source_name(location) or needs_content(location))
    ]
    groups = {"name all formats with `build --format`": new, "run `build` with --rebuild": unindexable}
    return [
        f"these files may hold rows, but the dataset is built only from {', '.join(formats)}. "
        f"To include them, {remedy}:{format_list(locations, max_items=5)}"
        for remedy, locations in groups.items()
        if locations
    ]


def check_groups(listing: SourceListing, published: Mapping[str, str], options: BuildOptions) -> None:
    """Raise PrepError if one split of a directory source holds different tables. `published` has identities."""
    if options.columns or options.reader is not None:
        return
    identities = {shard.entry.location: shard.entry.identity for shard in listing.shards}
    new_locations = {location for location, identity in identities.items() if published.get(location) != identity}
    for shards in listing.directories if new_locations else ():
        by_split = defaultdict(list)
        for shard in shards:
            if shard.entry.location in identities:  # not beyond --limit
                by_split[None if options.merge_splits else shard.split].append(shard)
        for split_shards in by_split.values():
            reject_unrelated_groups(split_shards, new_locations, options.create_source_storage())
