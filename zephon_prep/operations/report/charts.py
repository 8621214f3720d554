"""Compute the bars of the report's charts. The template draws them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from zephon_prep.catalog.accounting import CONTAMINATED, DROP, EXACT_DUPLICATE, NEAR_DUPLICATE, OVERLONG, TRANSFORM
from zephon_prep.catalog.records import RowTotals

BIN_COUNT = 24
MIN_RATIO_FOR_LOG_SCALE = 8  # of the maximum to the median
MAX_REASONS = 30

_REASON_TITLES = {
    DROP: "On a drop list",
    TRANSFORM: "Removed by a transform",
    CONTAMINATED: "In an evaluation set",
    EXACT_DUPLICATE: "Exact duplicates",
    NEAR_DUPLICATE: "Near duplicates",
    OVERLONG: "Longer than a block",
}


class ChartBar(NamedTuple):
    label: str
    value: int


class Histogram(NamedTuple):
    field: str
    unit: str  # empty for the values themselves
    bars: list[ChartBar]
    minimum: str
    median: str
    maximum: str
    is_logarithmic: bool


class FunnelStep(NamedTuple):
    kind: str  # total, added or removed
    title: str
    row_count: int
    unaffected_count: int  # the rows that pass this step


def get_reason_title(reason: str) -> str:
    return _REASON_TITLES.get(reason, reason)


def select_reasons(removed: dict[str, int]) -> list[str]:
    """Return the MAX_REASONS that removed most rows, in the order in which they apply."""
    largest = dict(Counter(removed).most_common(MAX_REASONS))
    return [reason for reason in removed if reason in largest]


def create_funnel(totals: RowTotals) -> list[FunnelStep]:
    steps, remaining = [FunnelStep("total", "Read", totals.read, 0)], totals.read + totals.added
    if totals.added:
        steps.append(FunnelStep("added", "Added by a transform", totals.added, totals.read))
    reasons = [(get_reason_title(reason), totals.removed[reason]) for reason in select_reasons(totals.removed)]
    others = {
        "Other reasons": sum(totals.removed.values()) - sum(count for _, count in reasons),
        "Merged into other rows": totals.merged,
        "In other splits": totals.in_other_splits,
    }
    rejected = [("Rejected as invalid", totals.rejected)] if totals.rejected else []
    for title, count in [*rejected, *reasons, *(item for item in others.items() if item[1])]:
        remaining -= count
        steps.append(FunnelStep("removed", title, count, remaining))
    return [*steps, FunnelStep("total", "Kept", totals.written, 0)]


def create_histogram(field: str, unit: str, values: Sequence[float | None]) -> Histogram | None:
    """Return the histogram of the finite `values`, or None unless at least two differ."""
    numbers = sorted(value for value in values if value is not None and math.isfinite(value))
    if not numbers or numbers[0] == numbers[-1]:
        return None
    low, median, high = numbers[0], numbers[len(numbers) // 2], numbers[-1]
    are_integers = isinstance(low, int)
    is_logarithmic = are_integers and low >= 0 and high > max(10 * BIN_COUNT, MIN_RATIO_FOR_LOG_SCALE * median)
    edges: Sequence[float]
    if is_logarithmic:
        ratio = ((high + 1) / (low + 1)) ** (1 / BIN_COUNT)
        edges = sorted({low, *(math.ceil((low + 1) * ratio**index - 1) for index in range(1, BIN_COUNT))})
    elif are_integers:  # each bin covers the same number of integers
        edges = range(int(low), int(high) + 1, int(high - low) // BIN_COUNT + 1)
    else:  # high - low could overflow
        edges = sorted({low, *(low * (1 - i / BIN_COUNT) + high * (i / BIN_COUNT) for i in range(1, BIN_COUNT))})
    starts = [bisect_left(numbers, edge) for edge in edges]
    upper_bounds = [*(edge - are_integers for edge in edges[1:]), high]
    bars = [
        ChartBar(" to ".join(dict.fromkeys(map(format_number, bounds))), stop - start)
        for *bounds, start, stop in zip(edges, upper_bounds, starts, [*starts[1:], len(numbers)], strict=True)
    ]
    return Histogram(field, unit, bars, format_number(low), format_number(median), format_number(high), is_logarithmic)


def format_number(number: float) -> str:
    if isinstance(number, int):
        return f"{number:,}"
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:.3g}"


def format_share(count: int, total: int) -> str:
    """Return a percentage that rounds to neither 0 nor 100 unless it is exactly that."""
    if count in (0, total):
        return "100%" if count else "0%"
    share = count / max(1, total)
    return "<0.1%" if share < 0.0005 else ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"
