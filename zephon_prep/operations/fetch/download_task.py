"""The task of `fetch`: download shards, validate them, and only then store them under their final names."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

from isal import isal_zlib
from msgspec.structs import replace

from zephon_prep.catalog.fetched import FetchDirectory, FetchedFile
from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.errors import DataError, ShardError, format_count
from zephon_prep.formats.compression import CODEC_SUFFIXES
from zephon_prep.formats.registry import open_raw_shard, parse_shard_name
from zephon_prep.pipeline.source_changes import has_lost_most_rows
from zephon_prep.storage import Entry, ShardFile, Storage, local

_BLOCK_BYTES = 1 << 20


class DownloadRequest(NamedTuple):
    source: Entry
    copy: FetchedFile
    existing: Entry | None = None  # the file that has the copy's name now
    verify_first: bool = False  # only `existing` was touched, so a matching checksum avoids the download
    predecessor: str | None = None  # the location that `copy` was fetched from, if not that of `source`


class DownloadResult(NamedTuple):
    copy: FetchedFile
    is_written: bool


@dataclass(frozen=True)
class DownloadTask:
    requests: Sequence[DownloadRequest]
    source_storage: Storage
    directory: FetchDirectory
    allow_removed: bool

    def __str__(self) -> str:
        return self.requests[0].source.location + (f" and {len(self.requests) - 1} more" if self.requests[1:] else "")

    def __call__(self, report_progress: ProgressCallback) -> list[DownloadResult | ShardError]:
        outcomes, byte_count = [], 0
        connections = self.source_storage.connections
        with ThreadPoolExecutor(connections) as pool, ThreadPoolExecutor(connections) as request_pool:
            results = request_pool.map(lambda request: self._run_request(request, pool), self.requests)
            for request, outcome in zip(self.requests, results, strict=True):
                outcomes.append(outcome)
                byte_count += request.source.size or 0
                report_progress(0, byte_count)
        return outcomes

    def _run_request(self, request: DownloadRequest, pool: Executor) -> DownloadResult | ShardError:
        try:
            if request.existing and request.verify_first:
                with self.directory.storage.open(request.existing, pool) as file:
                    if _compute_crc32(file) == request.copy.crc32:
                        change_token = self.directory.get_change_token(request.existing)
                        return DownloadResult(replace(request.copy, change_token=change_token), is_written=False)
            return self._download(request, pool)
        except ShardError as error:
            return error

    def _download(self, request: DownloadRequest, pool: Executor) -> DownloadResult:
        source = replace(request.source, sha256=request.source.sha256 or request.source.store_sha256)
        name = request.copy.name
        with self._open_scratch_file(name) as scratch:
            with self.source_storage.download(source, pool, into=scratch) as file:
                crc32, size = _compute_crc32(file), file.size
                file.wait_for_download()
                file.confirm_unchanged()
                suffix = _validate_shard(file, source.location)
                is_written = self._should_write(request, file, crc32, pool)
            name += "" if parse_shard_name(name) else suffix
            if is_written and self.directory.is_remote:
                self.directory.storage.upload(self.directory.get_path(name), scratch)
            elif is_written:
                local.commit_file(scratch, self.directory.get_path(name))
        stored = self.directory.storage.stat(self.directory.get_path(name)) if is_written else request.existing
        assert stored is not None
        token = self.directory.get_change_token(stored)
        copy = FetchedFile(name, request.copy.listed_by, request.source.identity, size, crc32, token, source.ctime_ns)
        return DownloadResult(copy, is_written)

    def _should_write(self, request: DownloadRequest, download: ShardFile, crc32: int, pool: Executor) -> bool:
        """Return whether `download` differs from the existing file. Raise ShardError if that needs --allow-removed."""
        if request.existing is None:
            return True
        location, path = request.source.location, request.existing.location
        with self.directory.storage.open(request.existing, pool) as existing:
            if _have_equal_bytes(download, existing):
                return False
            is_repair = (download.size, crc32) == (request.copy.size, request.copy.crc32)
            if is_repair or self.allow_removed:
                return True
            if request.predecessor:
                raise ShardError(
                    f"{location} differs from {path}, which was fetched from {request.predecessor}. If that source "
                    "has moved, pass --allow-removed to replace the file. To keep both, name both in one command."
                )
            try:
                previous_count = _count_rows(existing, path)
            except DataError:  # a corrupt file is not worth keeping
                return True
        if has_lost_most_rows(previous_count, row_count := _count_rows(download, location)):
            raise ShardError(
                f"{location} has {format_count(row_count, 'row')}, but its copy {path} has {previous_count:,}. "
                "The copy was kept. To replace it, pass --allow-removed."
            )
        return True

    @contextmanager
    def _open_scratch_file(self, name: str) -> Iterator[IO[bytes]]:
        if self.directory.is_remote:
            with local.translate_write_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
                yield file
        else:
            path = self.directory.get_path(name)
            with local.translate_write_errors(path), local.open_partial_file(os.path.dirname(path)) as file:
                yield file


def _compute_crc32(file: ShardFile) -> int:
    """Return the CRC-32 of `file`. This overlaps with its download, since a read waits only for its own bytes."""
    file.prefetch([(0, file.size)])
    checksum = 0
    while block := file.read(_BLOCK_BYTES):
        checksum = isal_zlib.crc32(block, checksum)
    return checksum


def _have_equal_bytes(first: ShardFile, second: ShardFile) -> bool:
    if first.size != second.size:
        return False
    for file in (first, second):
        file.seek(0)
        file.prefetch([(0, file.size)])
    return all(first.read(_BLOCK_BYTES) == second.read(_BLOCK_BYTES) for _ in range(0, first.size, _BLOCK_BYTES))


def _count_rows(file: ShardFile, location: str) -> int:
    return open_raw_shard(file, location).read_index_entry("").num_rows


def _validate_shard(file: ShardFile, location: str) -> str:
    """Check the start and the end of a download, which is not decoded, and return the suffix that fits it."""
    shard = open_raw_shard(file, location)
    shard.check_complete()
    if shard.name and shard.name.format != shard.info:
        raise DataError(f"{location} is named as {shard.name.format.name} but is {shard.info.name}. Check the source.")
    return f".{shard.info.suffixes[0]}{CODEC_SUFFIXES[shard.codec]}"
