"""--min-age: defer the shards that may still be being written, and keep the rows that they had."""

from collections import defaultdict
from collections.abc import Sequence

from zephon_prep.catalog.directory import Head
from zephon_prep.catalog.records import Receipt
from zephon_prep.errors import PrepError, format_list
from zephon_prep.options.build import BuildOptions
from zephon_prep.pipeline.plan import Part, Unit, plan_units
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.source_changes import find_recent_shards
from zephon_prep.sources.shards import Shard


def plan_stable_units(
    shards: Sequence[Shard], head: Head | None, options: BuildOptions, recipe: Recipe
) -> tuple[list[Unit], list[str]]:
    """Return the units, and the locations of the deferred shards.

    A recent shard's earlier rows exist only in the chunks of its published units. So those units are kept, and with
    them any small shards that they include.
    """
    if not (recent := find_recent_shards(shards, options)):
        return plan_units(shards, recipe), []
    receipts: dict[str, list[Receipt]] = defaultdict(list)  # by location
    for receipt in head.version.receipts if head else ():
        for part in receipt.parts:
            receipts[part.location].append(receipt)
    published, by_location = head.version.sources if head else {}, {shard.entry.location: shard for shard in shards}
    changed = [location for location, shard in by_location.items() if published.get(location) != shard.entry.identity]
    recent.intersection_update(changed)
    kept = {receipt.key: receipt for location in recent for receipt in receipts[location]}
    if head and kept and head.version.recipe != recipe.compute_digest():
        raise PrepError(
            f"the options have changed, but these shards are younger than --min-age:{format_list(sorted(recent))}"
        )
    frozen = recent | {part.location for receipt in kept.values() for part in receipt.parts}
    if frozen - by_location.keys():  # a new shard may be a removed one under another name, whose rows are kept
        frozen |= by_location.keys() - published.keys()
    units: list[Unit] = []
    unplanned: list[Shard] = []
    for location, shard in by_location.items():
        if location not in frozen:
            unplanned.append(shard)
        for receipt in (receipt for receipt in receipts[location] if kept.pop(receipt.key, None)):
            present = [part for part in receipt.parts if part.location in by_location]
            parts = [Part(by_location[part.location], part.start, part.start) for part in present]
            locations = format_list([part.location for part in present])
            reason = f"these must be read again, but one is newer than --min-age. Wait, or omit it:{locations}"
            units += [*plan_units(unplanned, recipe), Unit(receipt.key, parts, reason)]
            unplanned = []
    units += plan_units(unplanned, recipe)
    if not units:
        raise PrepError("all shards are younger than --min-age.")
    return units, [location for location in changed if location in frozen] + sorted(frozen - by_location.keys())
