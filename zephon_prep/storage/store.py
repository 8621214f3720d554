"""`Storage` selects the backend for a URL and applies the retry policy to every call."""

import json
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any

from zephon_prep.errors import (
    NotFoundError,
    PrepError,
    RetriesExhaustedError,
    ShardError,
    UsageError,
    quote_name,
    suggest_name,
)
from zephon_prep.storage import urls
from zephon_prep.storage.backend import (
    Backend,
    Bytes,
    Entry,
    ShardFile,
    Snapshot,
    make_conditional_write_error,
    may_be_directory,
)
from zephon_prep.storage.download import RangeFile, RemoteFile
from zephon_prep.storage.local import LocalBackend, LocalFile, open_partial_file, translate_write_errors
from zephon_prep.storage.retry import call_with_retries

DEFAULT_RETRIES = 8
DEFAULT_TIMEOUT = 30.0
MIN_FILES_FOR_LISTING = 4  # for this many files in one directory, a listing replaces the stat requests
MAX_HOST_FAILURES = 8  # after this many consecutive failures, a host gets no retries

_backends: dict[tuple[str, str, float, int], Backend] = {}
_backends_lock = threading.Lock()


@dataclass(frozen=True)
class Storage:
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    retries: int = DEFAULT_RETRIES
    timeout: float = DEFAULT_TIMEOUT
    connections: int = 16

    def stat(self, url: str) -> Entry | None:
        """Return the file at `url`, or None if it is a directory. Raises NotFoundError."""
        return self._call(url, lambda backend: backend.stat(url))

    def stat_many(self, locations: Sequence[str]) -> list[Entry | ShardError | None]:
        """Return the result of `stat` for each location, or the ShardError that it raised."""
        urls_by_directory = defaultdict(list)
        for url in locations:
            if urls.get_scheme(url) and not urls.is_http(url):
                urls_by_directory[urls.get_parent(url)].append(url)
        listed: dict[str, Entry] = {}
        for directory, members in urls_by_directory.items():
            if len(members) >= MIN_FILES_FOR_LISTING:
                with suppress(ShardError):  # reading may be allowed where listing is not
                    listed |= {entry.url: entry for entry in self.list_files(directory) if not may_be_directory(entry)}

        failure_counts: Counter[str] = Counter()  # consecutive, by host

        def stat(url: str) -> Entry | ShardError | None:
            host = url.partition("://")[2].partition("/")[0]
            # Exhausting the retries for each of 2,000 URLs on a host that is down would take an hour.
            storage = replace(self, retries=0) if failure_counts[host] >= MAX_HOST_FAILURES else self
            try:
                entry = listed.get(url) or storage.stat(url)
            except ShardError as error:
                failure_counts[host] += isinstance(error, RetriesExhaustedError)
                return error
            failure_counts[host] = 0
            return entry

        return self.map(stat, locations, remote=any(urls.get_scheme(url) and url not in listed for url in locations))

    def list_files(self, url: str, descend: Callable[[str], bool] | None = None) -> list[Entry]:
        """List a directory, and the subdirectories that `descend` accepts. A missing directory is empty."""
        try:
            return self._get_backend(url).list_files(url, descend, self.retries)
        except NotFoundError:
            return []

    def read(self, url: str) -> bytes:
        return self._call(url, lambda backend: backend.read(url))

    def read_snapshot(self, url: str) -> Snapshot | None:
        try:
            return self._call(url, lambda backend: backend.read_snapshot(url))
        except NotFoundError:
            return None

    def open(self, entry: Entry, pool: Executor) -> ShardFile:
        """Read one version of a file. `pool` runs its downloads, and so bounds its connections."""
        return self.download(entry, pool) if urls.get_scheme(entry.url) or entry.sha256 else LocalFile(entry)

    def open_ranges(self, entry: Entry) -> ShardFile:
        """Like `open`, for a few small reads from a file of known size, local or in a bucket."""
        if not urls.get_scheme(entry.url):
            return LocalFile(entry)

        def read_range(start: int, end: int) -> bytes:
            return self._call(entry.url, lambda backend: b"".join(backend.iter_range(entry, start, end)))

        return RangeFile(entry.size or 0, read_range)

    def download(self, entry: Entry, pool: Executor, into: IO[bytes] | None = None) -> RemoteFile:
        retries = self.retries if urls.get_scheme(entry.url) else 0
        return RemoteFile(self._get_backend(entry.url), entry, pool, retries, into)

    def put(self, url: str, *parts: Bytes) -> None:
        """Write a file atomically, replacing any other."""
        self._get_backend(url).put(url, parts, self.retries)

    def upload(self, url: str, file: IO[bytes]) -> None:
        """Write `file`, which may not fit in memory, to a bucket."""
        self._get_backend(url).upload(url, file, self.retries)

    def compare_and_swap(self, url: str, data: bytes, expected: Snapshot | None) -> bool:
        """Write a file only if it is still `expected`; with None, only if there is none."""
        return self._call(url, lambda backend: backend.compare_and_swap(url, data, expected))

    def check_conditional_writes(self, probe_url: str) -> None:
        """Raise PrepError unless `compare_and_swap` is safe at `probe_url`, an unused URL that is deleted again."""
        if not urls.get_scheme(probe_url):
            with translate_write_errors(probe_url), open_partial_file(urls.get_parent(probe_url)):  # locks the file
                return
        try:
            if not self.compare_and_swap(probe_url, b"1", None) or self.compare_and_swap(probe_url, b"2", None):
                raise make_conditional_write_error(probe_url, "it does not enforce If-None-Match")
            snapshot = self.read_snapshot(probe_url)
            if not self.compare_and_swap(probe_url, b"3", snapshot) or self.compare_and_swap(probe_url, b"4", snapshot):
                raise make_conditional_write_error(probe_url, "it does not enforce If-Match")
        finally:
            with suppress(PrepError):
                replace(self, retries=0).delete(probe_url)

    def delete(self, url: str) -> None:
        with suppress(NotFoundError):
            self._call(url, lambda backend: backend.delete(url))

    def map[T, R](self, request: Callable[[T], R], items: Sequence[T], remote: bool) -> list[R]:
        """Call `request` for each item, concurrently if `remote`. Local requests are faster without threads."""
        if not remote:
            return [request(item) for item in items]
        with ThreadPoolExecutor(self.connections) as pool:
            return list(pool.map(request, items))

    def _call[T](self, url: str, request: Callable[[Backend], T]) -> T:
        backend = self._get_backend(url)
        return call_with_retries(lambda: request(backend), self.retries)

    def _get_backend(self, url: str) -> Backend:
        key = (urls.get_scheme(url), self._options_key, self.timeout, os.getpid())  # clients do not survive a fork
        if key not in _backends:
            with _backends_lock:
                _backends[key] = _backends.get(key) or _create_backend(key[0], self.options, self.timeout)
        return _backends[key]

    @cached_property
    def _options_key(self) -> str:
        return json.dumps(dict(self.options), sort_keys=True, default=repr)


def _create_backend(scheme: str, options: Mapping[str, Any], timeout: float) -> Backend:
    options = {name: value for name, value in options.items() if value is not None}
    # Imported here: each client costs 0.1 to 0.6 s, which would slow a local build.
    if not scheme:
        return LocalBackend(timeout)
    if scheme in ("http", "https"):
        from zephon_prep.storage.http import HttpBackend

        _reject_option_typos(options, ["headers"])
        if not isinstance(headers := options.get("headers", {}), dict):
            raise UsageError("give each header by name, as in --storage-option headers.Authorization=VALUE.")
        return HttpBackend(lambda: headers, timeout)
    if not all(urls.is_http(str(options[name])) for name in ("endpoint_url", "endpoint") if options.get(name)):
        raise UsageError("the endpoint in the storage options must start with http:// or https://.")
    if scheme == "hf":
        from zephon_prep.storage.hub import HubBackend

        _reject_option_typos(options, ["token", "endpoint"])
        return HubBackend(options, timeout)
    options = {name: value for name, value in options.items() if name != "headers"}
    if scheme == "s3":
        from zephon_prep.storage.s3 import S3Backend

        return S3Backend(options, timeout)
    if scheme == "gs":
        from zephon_prep.storage.gcs import GcsBackend

        return GcsBackend(options, timeout)
    from zephon_prep.storage.filesystems import FsspecBackend

    return FsspecBackend(options)


def _reject_option_typos(options: Mapping[str, Any], known: list[str]) -> None:
    """Raise UsageError for a name similar to a known one. Other names may be options of the output's bucket."""
    for name in options.keys() - {*known, "endpoint_url"}:
        if suggestion := suggest_name(name, known):
            raise UsageError(f"unknown storage option {quote_name(name)}.{suggestion}")
