"""Format the summary of `export`."""

from collections.abc import Iterator

from zephon_prep.cli.display.common import Fields, format_size, format_table
from zephon_prep.errors import format_count


def format_export(summary: Fields) -> Iterator[str]:
    subject = f"version {summary['version']} ({format_count(summary['rows'], 'row')})"
    destination, reused = f"{summary['out']} as {summary['format']}", f"{summary['files_reused']:,} reused"
    written = format_count(summary["files_written"], "file")
    if summary["dry_run"]:
        yield f"Would export {subject} to {destination}: {written} to write, {reused}."
    elif summary["files_written"]:
        yield f"Exported {subject} to {destination} in {summary['seconds']:.1f} s: {written} written, {reused}."
    else:
        yield f"The export of {subject} to {destination} is up to date."
    if summary["files_deleted"]:
        verb = "Would delete" if summary["dry_run"] else "Deleted"
        yield f"{verb} {format_count(summary['files_deleted'], 'file')} of an earlier export."
    if not summary["dry_run"]:
        rows = [
            (name, split["rows"], len(split["files"]), format_size(sum(split["files"].values())), split["pattern"])
            for name, split in summary["splits"].items()
        ]
        yield from format_table(["split", "rows", "files", "size", "pattern"], rows)
