"""Local and mounted file systems. A file is written under a temporary name, synced, and then renamed."""

import errno
import fcntl
import io
import os
import stat
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from zephon_prep.errors import NotFoundError, PrepError, RetryableError, ShardError, SourceChangedError
from zephon_prep.storage.backend import Backend, Bytes, Entry, ShardFile, Snapshot

PARTIAL_PREFIX = ".zephon-prep-partial-"
LOCK_NAME = ".zephon-prep.lock"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, 524)  # 524: Cray DVS's ENOTSUPP


class DiskFullError(PrepError):
    """A write failed because the file system or the quota is full."""


class LocalFile(io.FileIO, ShardFile):
    def __init__(self, entry: Entry) -> None:
        try:
            with translate_read_errors(entry.url):
                super().__init__(entry.url)
        except NotFoundError:
            raise SourceChangedError(f"{entry.url} was listed, but no longer exists.") from None
        self.entry = entry
        self.size = entry.size or 0

    def confirm_unchanged(self) -> None:
        current = _make_entry(self.entry.url, os.fstat(self.fileno()))
        self.entry.check_version(current.size, current.tag)


class LocalBackend(Backend):
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def stat(self, url: str) -> Entry | None:
        with translate_read_errors(url):
            status = os.stat(url)
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise ShardError(f"{url} is a pipe or a device, which cannot be read twice. Save its content to a file.")
        return _make_entry(url, status)

    def iter_range(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        with LocalFile(entry) as file, translate_read_errors(entry.url):
            stop = file.size if end is None else end
            for position in range(start, stop, 1 << 20):
                yield os.pread(file.fileno(), min(1 << 20, stop - position), position)
            file.confirm_unchanged()

    def read(self, url: str) -> bytes:
        with translate_read_errors(url):
            return Path(url).read_bytes()

    def read_snapshot(self, url: str) -> Snapshot:
        with translate_read_errors(url):
            return _read_snapshot(url)

    def list_files(self, url: str, descend: Callable[[str], bool] | None, retries: int) -> list[Entry]:
        entries = []
        with translate_read_errors(url), os.scandir(url) as children:
            for child in children:
                if not child.is_dir():
                    with suppress(FileNotFoundError):
                        # A dangling link is listed, so that it causes an error if it is a shard.
                        entries.append(_make_entry(child.path, child.stat(follow_symlinks=child.is_file())))
                elif descend and not _is_link_to_ancestor(child) and descend(child.path):
                    entries += self.list_files(child.path, descend, retries)
        return entries

    def put(self, url: str, parts: Sequence[Bytes], retries: int) -> None:
        with open_atomic_file(url) as file:
            file.writelines(parts)

    def compare_and_swap(self, url: str, data: bytes, expected: Snapshot | None) -> bool:
        path = Path(url)
        with translate_write_errors(url):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path.parent / LOCK_NAME, "ab") as lock:
                self._acquire_lock(lock)
                if (_read_snapshot(url) if path.exists() else None) != expected:
                    return False
                if expected and data == expected.data:
                    # A new tag invalidates other snapshots and needs no disk space. Some file systems count seconds.
                    modified_ns = max(time.time_ns(), int(expected.tag) + 10**9)
                    os.utime(path, ns=(modified_ns, modified_ns))
                else:
                    self.put(url, [data], retries=0)
        return True

    def delete(self, url: str) -> None:
        with translate_write_errors(url):
            Path(url).unlink(missing_ok=True)

    def _acquire_lock(self, lock: IO[bytes]) -> None:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return _lock_file(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.002)
        raise RetryableError(f"another process has held {lock.name} for {self._timeout:g} s")


@contextmanager
def open_atomic_file(path: str, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` if the block raises no exception."""
    with translate_write_errors(path), open_partial_file(os.path.dirname(path)) as file:
        yield file
        commit_file(file, path, durable)


@contextmanager
def open_partial_file(directory: str) -> Iterator[BinaryIO]:
    """Yield a new file that is deleted at the end of the block, unless `commit_file` was called."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    while True:
        partial = Path(directory, PARTIAL_PREFIX + uuid.uuid4().hex)
        try:
            with open(partial, "x+b") as file:
                _lock_file(file, fcntl.LOCK_EX)  # tells `delete_partial_files` that the writer is alive
                if partial.exists():  # `delete_partial_files` may have deleted it before it was locked
                    yield file
                    return
        finally:
            partial.unlink(missing_ok=True)


def commit_file(file: IO[bytes], path: str, durable: bool = True) -> None:
    file.flush()
    if durable:
        os.fsync(file.fileno())
    os.replace(file.name, path)


def delete_partial_files(directory: str) -> None:
    """Delete the partial files that killed writers left in a directory."""
    for partial in Path(directory).glob(PARTIAL_PREFIX + "*"):
        with suppress(OSError), open(partial, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError, NotADirectoryError:
        raise NotFoundError(f"{path} does not exist.") from None
    except OSError as error:
        raise ShardError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeEncodeError:
        raise ShardError(f"cannot read {path}: this locale cannot encode the name. Set PYTHONUTF8=1.") from None


@contextmanager
def translate_write_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}."
        if error.errno in _DISK_FULL_ERRNOS:
            raise DiskFullError(
                f"{message} The disk is full: free some space and run again; finished work is kept."
            ) from None
        raise PrepError(message) from None


def _lock_file(file: IO[bytes], operation: int) -> None:
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in _NO_FLOCK_ERRNOS:
            raise
        raise PrepError(
            f"the file system of {os.path.dirname(file.name)} does not support flock ({error.strerror}), which "
            "concurrent writers require. Mount it with locking (Lustre: -o flock), or write to another file system."
        ) from None


def _read_snapshot(path: str) -> Snapshot:
    with open(path, "rb") as file:
        return Snapshot(file.read(), str(os.fstat(file.fileno()).st_mtime_ns))


def _make_entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, str(status.st_mtime_ns), status.st_mtime, ctime_ns=status.st_ctime_ns)


def _is_link_to_ancestor(directory: os.DirEntry[Any]) -> bool:
    return directory.is_symlink() and any(os.path.samefile(directory, ancestor) for ancestor in Path(directory).parents)
