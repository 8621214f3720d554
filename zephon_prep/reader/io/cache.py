"""A node's cache: a directory of content-addressed files, shared by processes through file locks.

The kernel releases a killed process's locks, and a file is renamed only when it is complete, so there is no state to
repair. Files are evicted by mtime, oldest first. A reader leases those that it needs by setting a future mtime.
"""

import fcntl
import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from zephon_prep.errors import DataError, PrepError, SourceChangedError, UsageError, create_corruption_error
from zephon_prep.quantities import SIZE_UNITS, read_quantity
from zephon_prep.reader.io.file_access import compute_crc32, get_file_identity
from zephon_prep.storage import Entry
from zephon_prep.storage.local import (
    PARTIAL_PREFIX,
    DiskFullError,
    LocalFile,
    commit_file,
    delete_partial_files,
    open_atomic_file,
    open_partial_file,
    translate_write_errors,
)

log = logging.getLogger("zephon_prep")

DEFAULT_LIMIT = 20 * 10**9
MAX_ATTEMPTS_WITHOUT_EVICTION = 4  # another thread or process may just have freed the space
LEASE_SECONDS = 24 * 3600
USAGE_FILE_NAME = "zephon-prep.usage"
_SUFFIX = ".cached"
_CHECKSUM_SUFFIX = ".crc32"


def parse_cache_size(size: int | str | None) -> int | None:
    if size is None:
        return None
    if (number := read_quantity(size, SIZE_UNITS)) is None:
        raise UsageError(f'cache_size is {size!r}, but must be a number of bytes or a size such as "50GB".')
    return int(number)


def _get_file_times(is_leased: bool) -> tuple[float, float]:
    timestamp = time.time() + LEASE_SECONDS * is_leased
    return timestamp, timestamp


class Cache:
    """Accesses the disk only once something is stored. Without a `limit`, `min_size` is a lower bound for it."""

    def __init__(self, directory: str | os.PathLike[str] | None, limit: int | None, min_size: int = 0) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "zephon-prep")
        self.directory = Path(os.path.abspath(os.path.expanduser(directory or default)))
        self._limit, self._min_size = limit, min_size
        self.max_file_size = max(DEFAULT_LIMIT, min_size) if limit is None else limit

    @cached_property
    def _capacity(self) -> int:
        """By default half of the space that is free or already in the cache, up to DEFAULT_LIMIT."""
        available = sum(size for _, size, _ in self._list_files()) + shutil.disk_usage(self.directory).free
        return max(self._min_size, min(DEFAULT_LIMIT, available // 2)) if self._limit is None else self._limit

    def open(self, key: str, size: int, produce: Callable[[BinaryIO], None], is_leased: bool) -> LocalFile:
        """Open the file for `key`. If it is missing, one process on the node calls `produce`, while the others wait.

        `size` may be an estimate. The file is not synced to disk, so the caller must verify it.
        """
        attempt_count = 0
        while True:
            try:
                return self._open_existing(key) or self._create_file(key, size, produce, is_leased)
            except DiskFullError:
                files = self._list_files()
            used = sum(size for _, size, _ in files)
            attempt_count += self._evict_files(files, used, used // 2) == used
            if attempt_count == MAX_ATTEMPTS_WITHOUT_EVICTION:
                raise PrepError(
                    f"the disk of the cache {self.directory} has no space for a shard of {size:,} bytes, even after "
                    "eviction. Free some space, or pass a cache_dir on another disk."
                )
            time.sleep(0.1 * attempt_count)

    def _create_file(self, key: str, size: int, produce: Callable[[BinaryIO], None], is_leased: bool) -> LocalFile:
        with translate_write_errors(str(self.directory)):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the data may be private
        path = self.get_path(key)
        with self._lock_file(f"{key}.lock", is_persistent=False):
            while not (file := self._open_existing(key)):
                with translate_write_errors(path), open_partial_file(str(self.directory)) as partial:
                    self._reserve_space(partial, size)
                    produce(partial)
                    partial.flush()
                    if (produced := os.fstat(partial.fileno()).st_size) > size:
                        self._reserve_space(partial, produced)
                    os.utime(partial.fileno(), _get_file_times(is_leased))
                    # A concurrent listing could miss the file under both names, and record too low a usage.
                    with self._lock_file(USAGE_FILE_NAME, is_persistent=True):
                        commit_file(partial, path, durable=False)
        return file

    def set_lease(self, key: str, is_leased: bool) -> None:
        with suppress(OSError):  # evicted, or another user's
            os.utime(self.get_path(key), _get_file_times(is_leased))

    def get_path(self, key: str, suffix: str = _SUFFIX) -> str:
        return f"{self.directory}/{key}{suffix}"

    def _open_existing(self, key: str) -> LocalFile | None:
        try:
            file = LocalFile(Entry(self.get_path(key), None))
        except SourceChangedError:
            return None
        file.size = os.fstat(file.fileno()).st_size
        return file

    def _reserve_space(self, partial: BinaryIO, size: int) -> None:
        """Free space for a partial file, and set its size so that other processes count it.

        The usage file holds an upper bound of the total size, so the directory is listed only when it may be full.
        """
        if size > self.max_file_size:
            raise UsageError(f"cache_size is {self.max_file_size:,} bytes, but one shard takes {size:,}. Raise it.")
        with self._lock_file(USAGE_FILE_NAME, is_persistent=True) as usage_file:
            recorded = os.pread(usage_file, 32, 0).strip()
            used = int(recorded) + size if recorded.isdigit() else math.inf
            if used > self._capacity:
                files = [file for file in self._list_files() if file[2] != str(partial.name)]
                used = self._evict_files(files, size + sum(size for _, size, _ in files), self._capacity)
            os.pwrite(usage_file, b"%-32d" % used, 0)
            os.ftruncate(partial.fileno(), size)

    def _list_files(self) -> list[tuple[float, int, str]]:
        """Delete orphaned partial files, and return the mtime, size and path of the others, in eviction order."""
        delete_partial_files(str(self.directory))
        files = []
        for path in self.directory.glob("*"):
            if path.suffix == _SUFFIX or path.name.startswith(PARTIAL_PREFIX):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, str(path)))
        return sorted(files)

    def _evict_files(self, files: list[tuple[float, int, str]], used: int, limit: int) -> int:
        """Delete `files` until `used` bytes are within `limit`, and return the bytes still used."""
        now = time.time()
        for modified, file_size, path in files if used > limit else ():
            if used <= (limit if modified > now else 0.98 * limit):
                break
            if path.endswith(_SUFFIX):
                Path(path).unlink(missing_ok=True)
                Path(path).with_suffix(_CHECKSUM_SUFFIX).unlink(missing_ok=True)
                used -= file_size
        return used

    @contextmanager
    def _lock_file(self, name: str, is_persistent: bool) -> Iterator[int]:
        path = self.directory / name
        while True:
            with translate_write_errors(str(path)):
                lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if os.fstat(lock).st_nlink:  # else its last holder removed it, and others lock a new one
                    try:
                        yield lock
                    finally:
                        if not is_persistent:
                            path.unlink(missing_ok=True)
                    return
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a forked child shares the descriptor
                os.close(lock)


class CachedFile:
    """One file of the cache. Each copy that another instance produced is verified once, and replaced if corrupt."""

    def __init__(self, cache: Cache, key: str, size: int, is_leased: bool) -> None:
        self._cache, self._key, self._size, self._is_leased = cache, key, size, is_leased
        self._checksum_path = cache.get_path(key, _CHECKSUM_SUFFIX)
        self._verified: tuple[int, int] | None = None

    def open(self, produce: Callable[[BinaryIO], None], verify: Callable[[LocalFile], None] | None = None) -> LocalFile:
        """Open the file. `verify` raises DataError for a corrupt one; without it, a CRC-32 is stored and compared."""

        def produce_with_checksum(destination: BinaryIO) -> None:
            produce(destination)
            destination.flush()
            if verify is None:
                with open_atomic_file(self._checksum_path, durable=False) as file:  # it exists before the cached file
                    file.write(compute_crc32(destination, str(destination.name)).encode())
            self._verified = get_file_identity(destination)

        while True:
            file = self._cache.open(self._key, self._size, produce_with_checksum, self._is_leased)
            try:
                if get_file_identity(file) != self._verified:
                    (verify or self._verify_crc32)(file)
                    self._verified = get_file_identity(file)
                return file
            except DataError as error:
                file.close()
                log.warning("the cached copy is corrupt and will be replaced: %s", error)
                with translate_write_errors(file.entry.url):
                    Path(file.entry.url).unlink(missing_ok=True)

    def _verify_crc32(self, file: LocalFile) -> None:
        expected = "none"
        with suppress(OSError):
            expected = Path(self._checksum_path).read_text("ascii", "replace") or expected
        if (actual := compute_crc32(file, file.entry.url)) != expected:
            raise create_corruption_error(file.entry.url, f"its crc32 is {actual}, but the cache records {expected}")
