"""Format the summary of `runs`."""

from collections.abc import Iterator

from zephon_prep.cli.display.common import Fields, format_table
from zephon_prep.operations.runs import format_counts, format_duration

MAX_ERROR_LENGTH = 160


def format_runs(summary: Fields) -> Iterator[str]:
    rows = [
        [
            *(run["started"], run["operation"], run["outcome"], format_duration(run["seconds"])),
            *(run["version"] or "", _format_details(run)),
        ]
        for run in summary["runs"]
    ]
    if rows:
        yield from format_table(["started", "command", "outcome", "time", "version", ""], rows)
    else:
        yield f"{summary['path']} has no recorded run. Those of a split are in the directory above it."
    if summary["reason"]:
        yield from ("", f"{'OK' if summary['ok'] else 'FAILED'}: {summary['reason']}")


def _format_details(run: Fields) -> str:
    error = " ".join((run["error"] or "").split())
    details = [
        error[:MAX_ERROR_LENGTH] + "..." * (len(error) > MAX_ERROR_LENGTH),
        format_counts(run["counts"]),
        "" if run["outcome"] not in ("running", "killed") else f"on {run['host']}",
        f"Ray job {run['ray_job_id']}" if run["ray_job_id"] else "",
    ]
    return "; ".join(filter(None, details))
