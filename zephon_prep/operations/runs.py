"""`runs`: list the runs on a directory, and check that its updates succeed."""

import os
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from operator import attrgetter
from typing import Any

import msgspec

from zephon_prep.catalog.directory import METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.catalog.runs import FAILED, HELD, INTERRUPTED, KILLED, RUNNING, RunRecord, read_runs
from zephon_prep.errors import PrepError
from zephon_prep.operations.summary import Summary
from zephon_prep.options.parsing import parse_options
from zephon_prep.options.reporting import RunsOptions

_FAILURE_VERBS = {FAILED: "failed", INTERRUPTED: "was interrupted", KILLED: "was killed"}
_COUNT_LABELS = {
    "restores": "restores version {}",
    "rows": "rows: {:,}",
    "rows_removed": "removed: {:,}",
    "rows_rejected": "rejected: {:,}",
    "sources_converted": "shards converted: {:,}",
    "sources_fetched": "shards fetched: {:,}",
    "chunks_deleted": "chunks deleted: {:,}",
}


class RunEntry(msgspec.Struct):
    operation: str
    outcome: str  # running, succeeded, unchanged, held, failed, interrupted or killed
    started: str
    ended: str | None  # of a killed run, its last heartbeat
    seconds: float
    version: int | None
    counts: dict[str, int]
    error: str | None
    host: str
    ray_job_id: str | None


class RunsSummary(Summary, kw_only=True):
    operation = "runs"
    path: str
    runs: list[RunEntry]
    ok: bool = True
    reason: str | None = None  # for `ok`, with `max_age`


def runs(path: str | os.PathLike[str] | None = None, **options: Any) -> RunsSummary:
    """Return the recorded runs, oldest first.

    With `max_age`, `ok` is false if the last build, reindex or fetch failed, or if none succeeded in that time.
    """
    parsed = parse_options(RunsOptions, options, path=path)
    directory = DatasetDirectory(parsed.path, parsed.create_storage())
    records = read_runs(directory)
    if not (records or directory.list_files(METADATA_DIRECTORY)):
        raise PrepError(f"{directory} has no recorded run: no build or fetch has written to it.")
    summary = RunsSummary(path=str(directory), runs=list(map(describe_run, records[-parsed.last :])))
    if parsed.max_age is not None:
        summary.ok, summary.reason = _check_updates(records, float(parsed.max_age))
    return summary


def describe_run(record: RunRecord) -> RunEntry:
    is_running = record.outcome == RUNNING
    return RunEntry(
        record.operation,
        record.outcome,
        format_time(record.started),
        None if is_running else format_time(record.updated),
        round(max(0.0, (time.time() if is_running else record.updated) - record.started), 3),
        record.version,
        record.counts,
        record.error,
        record.host,
        record.ray_job_id,
    )


def format_counts(counts: Mapping[str, int]) -> str:
    """Return the main counts of a run that are not zero, as text."""
    return ", ".join(label.format(counts[name]) for name, label in _COUNT_LABELS.items() if counts.get(name))


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def format_duration(seconds: float) -> str:
    """Return `seconds` in the largest unit of which it has at least two."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _check_updates(records: Sequence[RunRecord], max_age: float) -> tuple[bool, str]:
    """Return whether the directory is up to date, and why. Runs may overlap, so the last is the one that ended last."""
    updates = sorted((record for record in records if record.is_finished_update), key=attrgetter("updated"))
    if updates and (last := updates[-1]).outcome in _FAILURE_VERBS:
        subject = f"the last update, the {last.operation} of {format_time(last.started)},"
        return False, f"{subject} {_FAILURE_VERBS[last.outcome]}{f': {last.error}' if last.error else '.'}"
    hold = ""
    if updates and updates[-1].outcome == HELD:
        hold = " A rollback's hold blocked the last update; end it with `zephon-prep reindex DIR --release`."
    if not (successes := [record for record in updates if record.is_successful_update]):
        return False, f"no successful update is recorded.{hold}"
    age = max(0.0, time.time() - successes[-1].updated)
    reason = f"the last successful update was {format_duration(age)} ago"
    if age > max_age:
        return False, f"{reason}, and --max-age is {format_duration(max_age)}.{hold}"
    return True, f"{reason}.{hold}"
