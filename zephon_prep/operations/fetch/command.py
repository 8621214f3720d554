"""`fetch`: download shards without converting them."""

import time
from collections.abc import Sequence
from typing import Any

from zephon_prep.catalog.fetched import FetchDirectory
from zephon_prep.catalog.publisher import retry_until_published
from zephon_prep.catalog.runs import begin_current_run
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import PrepError, ShardError, format_list, raise_failures
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.operations import discovery
from zephon_prep.operations.fetch import downloads, relocation, reservations
from zephon_prep.operations.fetch.download_task import DownloadRequest
from zephon_prep.operations.index.command import run_index
from zephon_prep.operations.recording import RecordedCommand
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import IndexOptions
from zephon_prep.options.models import FetchOptions
from zephon_prep.options.parsing import Location, parse_options
from zephon_prep.pipeline.source_changes import find_recent_shards
from zephon_prep.sources.file_filters import get_skip_reason
from zephon_prep.storage import urls

MAX_INDEXES = 32


class FetchSummary(Summary, kw_only=True):
    operation = "fetch"
    out: str
    dry_run: bool = False
    sources: int = 0
    sources_fetched: int = 0
    sources_reused: int = 0
    bytes_fetched: int = 0
    indexes: list[str] = []
    plan: list[str] = []  # in a dry run, the shards that would be fetched or checked
    skipped: dict[str, str] = {}
    deferred: list[str] = []
    engine: str
    seconds: float = 0.0


def fetch(
    sources: Location | Sequence[Location] | None = None, out: Location | None = None, **options: Any
) -> FetchSummary:
    """Download the shards of `sources` that are missing, corrupt or changed in `out`, and index the directory.

    The options are those of `zephon-prep fetch`, with underscores. A return means that every shard is stored and
    validated. Otherwise PrepError lists all that failed; the others are kept.
    """
    return _run_fetch(parse_options(FetchOptions, options, sources=sources, out=out))


@RecordedCommand("fetch")
def _run_fetch(options: FetchOptions) -> FetchSummary:
    start_time = time.monotonic()
    with Scheduler(options) as scheduler:
        run = _FetchRun(options, scheduler)
        summary = retry_until_published(run.directory, run.attempt_fetch)
        deleted = []
        if run.orphans and not options.dry_run:
            deleted = relocation.delete_duplicate_orphans(run.orphans, run.directory)
        if kept := sorted(set(run.names_without_source) - set(deleted)):
            summary.warnings.append("these files are kept, although their sources were removed:" + format_list(kept))
        if deleted:
            summary.warnings.append("these files were deleted as duplicates of moved sources:" + format_list(deleted))
        if not options.dry_run:
            _update_indexes(run.directory, deleted, options, summary)
    summary.seconds = round(time.monotonic() - start_time, 3)
    return summary


class _FetchRun:
    def __init__(self, options: FetchOptions, scheduler: Scheduler) -> None:
        self.options, self.scheduler = options, scheduler
        self.directory = FetchDirectory(options.out, options.create_output_storage())
        self.summary = FetchSummary(out=str(self.directory), dry_run=options.dry_run, engine=scheduler.engine_name)
        self.fetched: dict[str, int] = {}
        self.orphans: set[str] = set()
        self.names_without_source: list[str] = []

    def attempt_fetch(self) -> FetchSummary:
        options, summary = self.options, self.summary
        listing = discovery.list_sources(options)
        gap_errors, summary.warnings = listing.report_gaps(options.allow_missing)
        if listing.gaps.conflicts:
            raise PrepError("\n".join(gap_errors))
        manifest = self.directory.read_manifest()
        removed = reservations.check_removed_sources(listing, manifest, options)
        recent = find_recent_shards(listing.shards, options)
        shards = [shard for shard in listing.shards if shard.entry.location not in recent]
        reserved = reservations.reserve_names(shards, listing, removed, manifest, self.directory, options)
        if shards and not options.dry_run:
            begin_current_run()  # `reserve_names` has accepted the directory
        self.orphans = relocation.find_orphans(listing, reserved.manifest).keys() - reserved.predecessors.values()
        self.names_without_source += [manifest[location].name for location in removed if location in self.orphans]
        requests = list(downloads.plan_downloads(shards, reserved, manifest, self.directory, options))
        failures = self._run_requests(requests)
        summary.sources, summary.skipped = len(shards), listing.skipped
        summary.sources_fetched, summary.bytes_fetched = len(self.fetched), sum(self.fetched.values())
        summary.sources_reused = sum(shard.entry.location not in self.fetched for shard in shards)
        summary.deferred = [
            entry.location
            for entry in (shard.entry for shard in listing.shards)
            if entry.location in recent and not (entry.location in manifest and manifest[entry.location].matches(entry))
        ]
        raise_failures([*listing.failures, *failures, *gap_errors])
        return summary

    def _run_requests(self, requests: list[DownloadRequest]) -> list[ShardError]:
        if self.options.dry_run:
            self.summary.plan = [f"{request.source.location} -> {request.copy.name}" for request in requests]
            self.fetched = {
                request.source.location: request.source.size or 0 for request in requests if not request.verify_first
            }
            return []
        failures = []
        outcomes = downloads.run_downloads(requests, self.directory, self.scheduler, self.options)
        for location, outcome in outcomes.items():
            if isinstance(outcome, ShardError):
                failures.append(outcome)
            elif outcome.is_written:
                self.fetched[location] = outcome.copy.size
        return failures


def _update_indexes(
    directory: FetchDirectory, deleted: Sequence[str], options: FetchOptions, summary: FetchSummary
) -> None:
    """Index each directory of shards. Raises PrepError if an index that exists cannot be brought up to date."""
    names = [copy.name for copy in directory.read_manifest().values() if copy.identity]
    files = directory.list_copies([*names, *deleted])
    indexed = {urls.get_parent(file.url) for name, file in files.items() if name.rpartition("/")[2] == INDEX_NAME}
    populated = {urls.get_parent(file.url) for name, file in files.items() if not get_skip_reason(name)}
    reduced = {urls.get_parent(directory.get_path(name)) for name in deleted}
    for path in (reduced & indexed) - populated:
        directory.storage.delete(urls.join(path, INDEX_NAME))
    paths = ({urls.get_parent(directory.get_path(name)) for name in names} | reduced) & populated
    if len(paths) > MAX_INDEXES and not paths <= indexed:
        summary.warnings.append(f"the shards are in {len(paths):,} directories. Run `index` on those that need it.")
        paths &= indexed
    index_options = {name: getattr(options, name) for name in IndexOptions.__struct_fields__ if hasattr(options, name)}
    index_options |= {"storage_options": options.storage_options | options.out_options, "min_age": 0}
    failures = []
    for path in sorted(paths):
        index = urls.redact_url(urls.join(path, INDEX_NAME))
        index_options["allow_removed"] = options.allow_removed or path in reduced
        try:
            summary.warnings += run_index(IndexOptions(path=path, **index_options), is_standalone=False).warnings
            summary.indexes.append(index)
        except PrepError as error:
            if path in indexed:
                failures.append(f"{index} is out of date. Correct the cause, or delete that file: {error}")
            else:
                summary.warnings.append(f"the shards are fetched, but {index} was not written: {error}")
    if failures:
        raise PrepError("the shards are fetched, but " + "\n".join(failures))
