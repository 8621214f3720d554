"""`index`: write index.json for the shards or chunks in a directory."""

import os
import time
from contextlib import suppress
from typing import Any

from zephon_prep.catalog import jobs
from zephon_prep.catalog.directory import CHUNK_NAME, DatasetDirectory, Head, encode_version_index
from zephon_prep.catalog.lease import Lease
from zephon_prep.catalog.publisher import retry_until_published
from zephon_prep.catalog.records import Version
from zephon_prep.errors import PrepError, UsageError, format_list
from zephon_prep.formats.litdata.index import INDEX_NAME, read_index_metadata
from zephon_prep.formats.zephon_index import describe_index_kind, encode_shard_index, read_shard_index
from zephon_prep.operations.index import recovery, shard_index
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import IndexOptions
from zephon_prep.options.parsing import get_stored_options, parse_options
from zephon_prep.sources.file_filters import get_skip_reason, is_hidden
from zephon_prep.storage import Entry, Snapshot, urls


class IndexSummary(Summary, kw_only=True):
    operation = "index"
    path: str
    format: str  # parquet, jsonl or litdata
    published: bool = False
    dry_run: bool = False
    version: int | None = None  # of a built dataset
    rows: int = 0
    shards: int = 0
    shard_bytes: int = 0
    shards_read: int = 0
    plan: list[str] = []  # in a dry run, the shards that would be read
    deferred: list[str] = []
    skipped: dict[str, str] = {}
    seconds: float = 0.0


def index(path: str | os.PathLike[str] | None = None, **options: Any) -> IndexSummary:
    """Write `path`/index.json, reading only the shards that are new or changed. Takes the command's options."""
    return run_index(parse_options(IndexOptions, options, path=path))


def run_index(options: IndexOptions, is_standalone: bool = True) -> IndexSummary:
    """Unless `is_standalone`, the caller has stored its own job, and has checked the sources for gaps."""
    start_time = time.monotonic()
    directory = DatasetDirectory(urls.make_absolute(options.path), options.create_storage())
    if urls.get_scheme(directory.url) not in ("", "s3", "gs"):
        raise UsageError(f"cannot write an index to {directory}. Download its shards with `fetch`, which writes one.")
    if not directory.is_remote and directory.storage.stat(directory.url):
        raise UsageError(f"{directory} is a file. Name the directory that contains it.")
    summary = retry_until_published(directory, lambda: _IndexAttempt(directory, options, is_standalone).run())
    summary.dry_run, summary.seconds = options.dry_run, round(time.monotonic() - start_time, 3)
    return summary


class _IndexAttempt:
    def __init__(self, directory: DatasetDirectory, options: IndexOptions, is_standalone: bool) -> None:
        self.directory, self.options, self.is_standalone = directory, options, is_standalone
        # The index is read before the listing, so that a listing can never replace a later one.
        self.previous_index: Snapshot | None = directory.storage.read_snapshot(directory.get_path(INDEX_NAME))
        self.files: dict[str, Entry] = {}
        self.subdirectories: set[str] = set()

    def run(self) -> IndexSummary | None:
        """Update the index. Return None if another run wrote it first."""
        if head := self._read_head():
            if self.options.restore:
                raise UsageError(f"{self.directory} has its index. To publish an earlier version, use `rollback`.")
            return self._summarize_version(head.version)
        url = self.directory.url
        for entry in self.directory.storage.list_files(url, lambda path: not is_hidden(path.rpartition("/")[2])):
            name = entry.url.removeprefix(url.rstrip("/") + "/")
            if "/" not in name:
                self.files[name] = entry
            elif get_skip_reason(name) is None or recovery.ANY_CHUNK_NAME.fullmatch(name.rpartition("/")[2]):
                self.subdirectories.add(urls.get_parent(entry.location))
        if self.options.format or not any(map(recovery.ANY_CHUNK_NAME.fullmatch, self.files)):
            return self._index_shards()
        self._check_replaceable()
        return self._restore_index() if any(map(CHUNK_NAME.fullmatch, self.files)) else self._index_litdata_chunks()

    def _read_head(self) -> Head | None:
        """Return the head of a built dataset, unless its index is corrupt and --force asks to restore it."""
        if not (self.previous_index and read_index_metadata(self.previous_index.data)):
            return None
        if not self.options.force:
            return self.directory.read_head()
        with suppress(PrepError):
            return head if (head := self.directory.read_head()) and head.is_intact() else None
        return None

    def _index_shards(self) -> IndexSummary | None:
        directory, options, subdirectories = self.directory, self.options, sorted(self.subdirectories)
        previous = read_shard_index(self.previous_index.data) if self.previous_index else None
        if previous is None:
            self._check_replaceable()
        selected = shard_index.select_shards(self.files, directory, options.format)
        if not selected.entries and not previous:
            hint = f" Index each of these:{format_list(subdirectories)}" if subdirectories else ""
            raise PrepError(f"no JSONL, Parquet or litData files are directly in {directory}.{hint}")
        warnings = shard_index.describe_unsupported_names(selected)
        if self.is_standalone:
            warnings += shard_index.check_missing_shards(selected, previous or [], directory, options.allow_missing)
        shards, read_locations, deferred = shard_index.count_shard_rows(selected, previous or [], directory, options)
        summary = IndexSummary(
            path=str(directory),
            format=selected.format,
            rows=sum(shard.num_rows for shard in shards),
            shards=len(shards),
            shard_bytes=sum(shard.bytes for shard in shards),
            shards_read=len(read_locations),
            plan=read_locations if options.dry_run else [],
            deferred=deferred,
            skipped=selected.skipped | dict.fromkeys(subdirectories, "a directory needs an index of its own"),
            warnings=warnings,
        )
        if options.dry_run:
            return summary
        if not summary.rows:
            raise PrepError(f"the shards in {directory} contain no rows, so no index was written.")
        if self.is_standalone:
            jobs.record_job(self.directory, jobs.Job("index", get_stored_options(self.options)))
        return summary if shards == previous else self._publish(encode_shard_index(shards), summary)

    def _restore_index(self) -> IndexSummary | None:
        with Lease(self.directory, "writer") as lease:
            if not self.options.dry_run:
                lease.acquire()
            version, warnings = recovery.find_last_published(self.directory, self.options)
            if not self.options.allow_removed:
                recovery.check_chunks_present(version, self.files, self.directory)
            summary = self._summarize_version(version)
            summary.warnings = warnings
            if self.options.dry_run:
                return summary
            if not self._publish(encode_version_index(version, time.time()), summary):
                return None
            self.directory.record_latest_version(version)
            return summary

    def _index_litdata_chunks(self) -> IndexSummary | None:
        entries = {name: self.files[name] for name in recovery.sort_litdata_chunks(self.files, self.options)}
        size = sum(entry.size or 0 for entry in entries.values())
        summary = IndexSummary(
            path=str(self.directory), format="litdata", shards=len(entries), shard_bytes=size, shards_read=len(entries)
        )
        if self.options.dry_run:
            summary.plan = [entry.location for entry in entries.values()]
            return summary
        data, summary.rows = recovery.create_index_from_chunks(entries, self.options)
        return self._publish(data, summary)

    def _check_replaceable(self) -> None:
        if self.previous_index and not self.options.force:
            kind = describe_index_kind(self.previous_index.data)
            raise PrepError(f"{self.directory}/{INDEX_NAME} is {kind}. It was left untouched; --force replaces it.")

    def _publish(self, data: bytes, summary: IndexSummary) -> IndexSummary | None:
        url = self.directory.get_path(INDEX_NAME)
        summary.published = self.directory.storage.compare_and_swap(url, data, self.previous_index)
        return summary if summary.published else None

    def _summarize_version(self, version: Version) -> IndexSummary:
        return IndexSummary(
            path=str(self.directory),
            format="litdata",
            version=version.note.number,
            rows=version.note.rows,
            shards=version.note.chunks,
            shard_bytes=sum(chunk.stored_bytes for chunk in version.chunks),
        )
