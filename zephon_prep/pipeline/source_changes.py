"""The rules for sources that have changed since the last version. `build`, `fetch` and `index` share them."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from zephon_prep.catalog.records import Version
from zephon_prep.errors import PrepError, format_count, format_list
from zephon_prep.options.models import ListingOptions, UpdateOptions
from zephon_prep.sources.shards import Shard
from zephon_prep.storage import Entry, urls


def must_read_again(entry: Entry, options: UpdateOptions) -> bool:
    """Return whether a source has to be read although its identity is unchanged."""
    return options.refresh or not entry.is_identified


def has_lost_most_rows(previous_count: int, row_count: int) -> bool:
    return 2 * row_count < previous_count


def find_recent_shards(shards: Iterable[Shard], options: ListingOptions) -> set[str]:
    """Return the locations of the shards that are newer than --min-age."""
    cutoff = time.time() - float(options.min_age)
    return {shard.entry.location for shard in shards if options.min_age and (shard.entry.modified or 0) > cutoff}


def check_removed_shards(versions: Iterable[Version], shards: Sequence[Shard], options: ListingOptions) -> None:
    """Raise PrepError if a source of `versions` is not among `shards`, unless --allow-removed is set.

    A built dataset counts as one source, since each of its updates replaces chunks.
    """
    row_counts: Counter[str] = Counter()  # by built dataset
    for shard in shards:
        if shard.format == "litdata":
            row_counts[urls.get_parent(shard.entry.location)] += shard.parameters["row_count"]
    published = {part.location: part for version in versions for receipt in version.receipts for part in receipt.parts}
    present, removed, previous_counts = {shard.entry.location for shard in shards}, [], Counter[str]()
    for location, part in published.items():
        if location.endswith(".bin") and (directory := urls.get_parent(location)) in row_counts:
            previous_counts[directory] += part.rows
        elif location not in present:
            removed.append(location)
    check_removed(removed, options)
    shrunk = [name for name, count in previous_counts.items() if has_lost_most_rows(count, row_counts[name])]
    check_removed(shrunk, options, "down to less than half of the rows")


def check_removed(
    locations: Collection[str],
    options: ListingOptions,
    how: str = "gone",
    of: str = "the published version",
) -> None:
    """Raise PrepError for any removed `locations`, unless --allow-removed is set."""
    if locations and not options.allow_removed:
        raise PrepError(
            f"{format_count(len(locations), 'source')} of {of} {'is' if len(locations) == 1 else 'are'} {how}. "
            "If that is intended, pass --allow-removed:" + format_list(list(locations))
        )
