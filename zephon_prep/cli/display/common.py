"""Formatting that several commands share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from zephon_prep.errors import format_count, format_list
from zephon_prep.quantities import format_size as format_size

_METADATA_PATH = re.compile(r"/(_prep/|\.zephon-prep)")

type Fields = dict[str, Any]


def format_skipped(summary: Fields) -> Iterator[str]:
    if summary["deferred"]:
        yield "Deferred to a later run (--min-age):" + format_list(summary["deferred"], max_items=5)
    by_reason = defaultdict(list)
    for location, reason in summary["skipped"].items():
        if not _METADATA_PATH.search(location):
            by_reason[reason].append(location)
    for reason, locations in by_reason.items():
        yield f"Skipped ({reason}):" + format_list(locations, max_items=5)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [list(header), *([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def format_removals(rows_read: int, rows_removed: Mapping[str, int]) -> Iterator[str]:
    """Yield a line for each reason, with its share of the rows that were read."""
    if any(rows_removed.values()):
        yield f"Removed {sum(rows_removed.values()):,} of {format_count(rows_read, 'row')}:"
        width = len(f"{max(rows_removed.values()):,}")
        for reason, count in rows_removed.items():
            yield f"  {count:>{width},}  {count / max(1, rows_read):6.1%}  {' '.join(reason.split())}"
