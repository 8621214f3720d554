"""Account for every row of a version: read + added = written + removed + merged + rejected + in another split."""

from collections import Counter
from collections.abc import Collection, Iterable

from zephon_prep.catalog.records import PartRecord, Receipt, RowTotals, Version, sum_token_counts

DROP, TRANSFORM, CONTAMINATED, OVERLONG = "drop", "transform", "contaminated", "overlong"
EXACT_DUPLICATE, NEAR_DUPLICATE = "exact_duplicate", "near_duplicate"
BUILT_IN_REASONS = (DROP, TRANSFORM, CONTAMINATED, EXACT_DUPLICATE, NEAR_DUPLICATE, OVERLONG)


def count_rows(versions: Collection[Version]) -> RowTotals:
    """Return the totals of `versions`, which are one split or several splits of one output."""
    receipts = [receipt for version in versions for receipt in version.receipts]
    parts = list_distinct_parts(receipts)
    early, late = Counter[str](), Counter[str]()
    for part in parts:
        if part.removed or part.filtered:
            early.update(part.removed)
            early[TRANSFORM] += part.filtered
    for receipt in receipts:
        late.update(receipt.removed)
    read, added = sum(part.rows for part in parts), sum(part.added for part in parts)
    rejected = sum(len(part.rejects) for part in parts)
    is_shared = Counter((part.location, part.start) for receipt in receipts for part in receipt.parts)
    in_other_splits = sum(part.in_other_split for part in parts if is_shared[part.location, part.start] == 1)
    written = sum_token_counts(receipts).documents or sum(receipt.rows for receipt in receipts)
    reasons = list(dict.fromkeys(reason for version in versions for reason in version.reasons))
    own_index = reasons.index(TRANSFORM) if TRANSFORM in reasons else len(reasons)
    reasons[own_index:own_index] = sorted((+early).keys() - set(reasons))  # those that a transform named
    removed = {reason: early[reason] + late[reason] for reason in [*reasons, *late]}
    return RowTotals(read, added, rejected, removed, in_other_splits, written, sum(part.merged for part in parts))


def list_distinct_parts(receipts: Iterable[Receipt]) -> list[PartRecord]:
    """Return each part once, although both splits of --val-fraction record it."""
    return list({(part.location, part.start): part for receipt in receipts for part in receipt.parts}.values())
