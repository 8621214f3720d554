"""Format each command's summary as lines of text."""

from collections.abc import Iterator

from zephon_prep.cli.display.build import format_build
from zephon_prep.cli.display.common import Fields, format_size, format_skipped
from zephon_prep.cli.display.export import format_export
from zephon_prep.cli.display.inspect import format_inspect
from zephon_prep.cli.display.report import format_report
from zephon_prep.cli.display.runs import format_runs
from zephon_prep.cli.display.versions import format_versions
from zephon_prep.errors import format_count, format_list
from zephon_prep.formats.registry import SOURCE_FORMATS


def format_summary(command: str, summary: Fields) -> Iterator[str]:
    return _FORMATTERS[command](summary)


def _format_fetch(summary: Fields) -> Iterator[str]:
    shards, size = format_count(summary["sources_fetched"], "shard"), format_size(summary["bytes_fetched"])
    work = f"{shards}, {size}, into {summary['out']}"
    reused = f"{summary['sources_reused']:,} reused"
    if summary["dry_run"]:
        yield f"Would fetch {work}; {reused}." + format_list(summary["plan"])
    else:
        yield f"Fetched {work} in {summary['seconds']:.1f} s; {reused}."
        if summary["indexes"]:
            yield "Indexed for Zephon:" + format_list(summary["indexes"], max_items=5)
    yield from format_skipped(summary)


def _format_index(summary: Fields) -> Iterator[str]:
    path, info = summary["path"], SOURCE_FORMATS.get(summary["format"])
    noun = f"{info.title} shard" if info else "chunk"
    rows, shards = format_count(summary["rows"], "row"), format_count(summary["shards"], noun)
    contents = f"{rows} in {shards}, {format_size(summary['shard_bytes'])}"
    if summary["version"]:
        contents = f"version {summary['version']}, {contents}"
    if summary["dry_run"] and summary["plan"]:
        yield f"Would read {format_count(summary['shards_read'], noun)} in {path}:" + format_list(summary["plan"])
    elif summary["dry_run"]:
        yield f"The index of {path} would list {contents}."
    elif summary["published"]:
        yield f"Wrote the index of {path}: {contents}."
        yield f"Read {format_count(summary['shards_read'], noun)} in {summary['seconds']:.1f} s."
    else:
        yield f"The index of {path} is up to date: {contents}."
    yield from format_skipped(summary)


def _format_reindex(summary: Fields) -> Iterator[str]:
    if "rounds" in summary:
        yield f"Stopped after {format_count(summary['rounds'], 'round')}, of which {summary['rounds_failed']:,} failed."
    elif summary.get("held"):
        yield f"{summary['out']} stays at version {summary['version']}."
    else:
        if job := summary.get("options"):
            more = f" and {len(job['sources']) - 3:,} more" * (len(job["sources"]) > 3)
            limit = f", with --limit {job['limit']}" if "limit" in job else ""
            yield f"Listed {', '.join(job['sources'][:3])}{more}{limit}."
        yield from format_summary(summary["operation"], summary)


def _format_verify(summary: Fields) -> Iterator[str]:
    for name in summary["repaired"]:
        yield f"{name}: repaired"
    for problem in summary["damage"]:
        yield f"{problem['split']}/{problem['chunk']}: {problem['problem']}".removeprefix("/")
    chunks, rows = format_count(summary["chunks"], "chunk"), format_count(summary["rows"], "row")
    totals = f"{chunks} ({rows}, {format_size(summary['chunk_bytes'])})"
    if summary["ok"]:
        yield f"No corruption in {totals}."
    else:
        yield f"Corruption in {len(summary['damage']):,} of {totals}. `verify --repair` converts those again."


def _format_rollback(summary: Fields) -> Iterator[str]:
    verb, rows = "would restore" if summary["dry_run"] else "restores", format_count(summary["rows"], "row")
    yield f"Version {summary['version']} {verb} version {summary['restores']}: {rows}."
    if not summary["dry_run"]:
        yield "It is held: nothing more is published until `zephon-prep reindex DIR --release`."


def _format_gc(summary: Fields) -> Iterator[str]:
    files = f"{format_count(len(summary['deleted']), 'file')} ({format_count(summary['chunks_deleted'], 'chunk')})"
    versions = format_count(summary["versions_kept"], "version")
    outcome = f"{files}, {format_size(summary['bytes_freed'])}, keeping {versions}."
    yield f"Would delete {outcome}{format_list(summary['deleted'])}" if summary["dry_run"] else f"Deleted {outcome}"


def _format_submit(summary: Fields) -> Iterator[str]:
    if summary["status"] == "SUBMITTED":
        yield summary["job_id"]  # only the id, so that scripts can capture it
        return
    if summary["result"] and "error" not in summary["result"]:
        yield from format_summary(summary["command"], summary["result"])
    yield f"Job {summary['job_id']} {summary['status'].lower()}. {summary['message'] or ''}".rstrip()


_FORMATTERS = {
    "build": format_build,
    "fetch": _format_fetch,
    "index": _format_index,
    "reindex": _format_reindex,
    "inspect": format_inspect,
    "verify": _format_verify,
    "versions": format_versions,
    "rollback": _format_rollback,
    "runs": format_runs,
    "report": format_report,
    "export": format_export,
    "gc": _format_gc,
    "submit": _format_submit,
}
