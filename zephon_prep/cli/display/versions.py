"""Format the summary of `versions`."""

from collections.abc import Iterator

from zephon_prep.cli.display.common import Fields, format_table
from zephon_prep.operations.versions import format_changes


def format_versions(summary: Fields) -> Iterator[str]:
    header = ["version", "created", "rows", "chunks", "sources", "added", "changed", "removed", ""]
    counts = ["rows", "chunks", "sources", "sources_added", "sources_changed", "sources_removed"]
    rows = []
    for entry in summary["versions"]:
        rows.append([_get_label(entry), entry["created"], *(entry[name] for name in counts), _format_remarks(entry)])
    yield from format_table(header, rows)
    yield from _format_row_counts(summary["versions"])
    if changes := [(_get_label(entry), line) for entry in summary["versions"] for line in format_changes(entry)]:
        yield from ("", *format_table(["version", "changed options"], changes))
    if summary["output_versions"]:
        yield from ("", "All splits together, as rollback and gc --keep count them:")
        rows = []
        for entry in summary["output_versions"]:
            splits = ", ".join(f"{name} {number}" for name, number in entry["splits"].items())
            rows.append([entry["version"], entry["created"], splits, _format_remarks(entry)])
        yield from format_table(["version", "created", "splits", ""], rows)


def _format_row_counts(entries: list[Fields]) -> Iterator[str]:
    """Yield how the rows of each version add up, unless all that were read were written."""
    rows = []
    for entry in entries:
        terms = [f"+{entry['rows_added']:,} added"] if entry["rows_added"] else []
        losses = [
            ("rejected", entry["rows_rejected"]),
            ("merged", entry["rows_merged"]),
            *entry["rows_removed"].items(),
        ]
        terms += [f"-{count:,} {' '.join(reason.split())}" for reason, count in losses if count]
        if terms:
            terms += [f"-{count:,} in other splits" for count in [entry["rows_in_other_splits"]] if count]
            rows.append([_get_label(entry), entry["rows_read"], entry["rows_written"], ", ".join(terms)])
    if rows:
        yield from ("", *format_table(["version", "rows read", "written", "difference"], rows))


def _get_label(entry: Fields) -> str:
    return f"{entry['split']} {entry['version']}".strip()


def _format_remarks(entry: Fields) -> str:
    restores = [f"restores {entry['restores']}"] if entry["restores"] else []
    return ", ".join([*(name for name in ("current", "held") if entry.get(name)), *restores])
