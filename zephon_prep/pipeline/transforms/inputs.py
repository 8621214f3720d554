"""List and hash the files that --transform-input declares."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from zephon_prep.catalog.records import compute_digest
from zephon_prep.errors import PrepError, UsageError
from zephon_prep.storage import urls

IGNORED_DIRECTORIES = ("__pycache__", ".git")  # they change without an edit


@dataclass(frozen=True)
class TransformInput:
    path: str  # as the user declared it
    content_digest: str
    stat_digest: str  # a worker that sees the same one need not read the content
    shipped: bool = False  # `submit` has put a copy in the bundle


def hash_input(path: str) -> TransformInput:
    if urls.get_scheme(path):
        raise UsageError(
            f"--transform-input {urls.redact_url(path)} is not a local file or directory. Download it first."
        )
    stat_digest, checksums = compute_stat_digest(path), {}
    with _report_os_errors(path):
        for file_path in list_files(path):
            with open(file_path, "rb") as file:
                name = os.fsencode(file_path.removeprefix(path)).hex()
                checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
    require_unchanged(path, stat_digest)
    return TransformInput(path, compute_digest(checksums), stat_digest)


def compute_stat_digest(path: str) -> str:
    """Return a digest that changes with any write under `path`: unlike mtime, ctime cannot be set back."""
    with _report_os_errors(path):
        stats = [os.stat(file_path) for file_path in list_files(path)]
    return compute_digest([(entry.st_ino, entry.st_size, entry.st_mtime_ns, entry.st_ctime_ns) for entry in stats])


def require_unchanged(path: str, stat_digest: str) -> None:
    if compute_stat_digest(path) != stat_digest:
        raise PrepError(f"--transform-input {path} changed while it was in use. Run again when it no longer changes.")


def list_files(path: str) -> Iterator[str]:
    """Yield the files at or under `path` in sorted order, following symbolic links."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        names = set(os.listdir(path))
        for name in sorted(names):
            is_sqlite_sidecar = name.endswith(("-wal", "-shm")) and name[:-4] in names
            if name not in IGNORED_DIRECTORIES and not is_sqlite_sidecar:
                yield from list_files(os.path.join(path, name))
    elif stat.S_ISREG(mode):
        yield path
        # SQLite keeps recent commits in a write-ahead log. A mere reader creates an empty one, and a -shm file.
        if os.path.isfile(log_path := f"{path}-wal") and os.path.getsize(log_path):
            yield log_path
    else:
        raise PrepError(f"--transform-input {path} is not a regular file or a directory.")


@contextmanager
def _report_os_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PrepError(
            f"--transform-input {path}: cannot read {error.filename or path}: {error.strerror}. "
            "Every node needs it at that path, unless `submit` ships it, which needs the flag each time."
        ) from None
