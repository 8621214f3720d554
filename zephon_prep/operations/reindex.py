"""`reindex`: repeat the command that created a directory."""

import logging
import os
import time
from typing import Any

import msgspec

from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.jobs import read_job
from zephon_prep.catalog.output import OutputState
from zephon_prep.errors import PrepError, UsageError, escape_control_characters
from zephon_prep.operations.build import run_build
from zephon_prep.operations.recording import RecordedCommand
from zephon_prep.operations.registry import COMMANDS
from zephon_prep.operations.replay import replay_build_options, replay_options
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import ReindexOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.pipeline.published_versions import VersionPinnedError
from zephon_prep.storage import urls

log = logging.getLogger("zephon_prep")


class HeldSummary(Summary, kw_only=True):
    operation = "reindex"
    out: str
    version: int
    published: bool = False
    held: bool = True


class ScheduleSummary(Summary, kw_only=True):
    operation = "reindex"
    rounds: int = 0
    rounds_failed: int = 0
    last: dict[str, Any] | None = None


def reindex(path: str | os.PathLike[str] | None = None, **options: Any) -> Summary:
    """Update a directory that `build`, `fetch` or `index` created, and return that operation's summary.

    With `every`, repeat until interrupted; a failed run is logged, and does not stop the schedule.
    """
    parsed = parse_options(ReindexOptions, options, path=path)
    parsed.path = urls.make_absolute(parsed.path)
    return _run_on_schedule(parsed, float(parsed.every)) if parsed.every else _run_reindex(parsed)


@RecordedCommand("reindex")
def _run_reindex(options: ReindexOptions) -> Summary:
    root = DatasetDirectory(options.path, options.create_output_storage())
    if job := read_job(root):
        command = COMMANDS[job.operation]
        replayed = replay_options(command.options_model, job.options, options, out=root.url)
        return command.load_function()(**msgspec.structs.asdict(replayed))
    state = OutputState.read(root)
    head = next(iter(state.heads.values()), None)
    if head is None:
        raise PrepError(f"{root} has no published dataset or stored job. Make it with build, fetch or index first.")
    try:
        return run_build(replay_build_options(head.version, options, root.url), state)
    except VersionPinnedError as error:
        return HeldSummary(out=str(root), version=state.number or 0, warnings=[str(error)])


def _run_on_schedule(options: ReindexOptions, interval: float) -> ScheduleSummary:
    summary = ScheduleSummary()
    try:
        while True:
            start_time = time.monotonic()
            try:
                summary.last = _run_reindex(options).to_dict()
                options.release = False  # a later rollback must hold again
                outcome = "; ".join([_describe_outcome(summary.last), *summary.last["warnings"]])
            except UsageError:
                raise
            except Exception as error:  # the schedule is unattended, and the next run may succeed
                summary.rounds_failed += 1
                outcome = f"failed: {error if isinstance(error, PrepError) else urls.redact_text(repr(error))}"
            summary.rounds += 1
            timestamp = time.strftime("%Y-%m-%d %H:%M:%S")
            log.warning("%s round %d %s", timestamp, summary.rounds, escape_control_characters(outcome))
            time.sleep(max(0.0, start_time + interval - time.monotonic()))
    except KeyboardInterrupt:
        return summary


def _describe_outcome(summary: dict[str, Any]) -> str:
    if "version" not in summary:
        return "done"
    return f"published version {summary['version']}" if summary["published"] else "published nothing"
