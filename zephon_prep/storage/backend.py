"""The interface of a storage backend, and the types that it returns."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import msgspec

from zephon_prep.errors import PrepError, ShardError, SourceChangedError
from zephon_prep.storage import urls

Bytes = bytes | memoryview
Range = tuple[int, int]


class AccessDeniedError(ShardError):
    """The credentials are missing or do not permit the request."""


class Entry(msgspec.Struct, frozen=True, gc=False):
    """One version of one file. Its identity is `size` with `tag`: an ETag, a generation or a modification time."""

    url: str
    size: int | None
    tag: str = ""
    modified: float | None = None
    ranges: bool = True  # whether byte ranges can be read and validated against this version
    sha256: str | None = None
    pinned_url: str | None = None
    store_sha256: str | None = None  # from the store; unlike `sha256`, it does not force a full download
    ctime_ns: int = 0  # of a local file; unlike the modification time, it cannot be set back
    redirect_url: str | None = None  # the HTTP redirect target that `tag` is valid for

    @property
    def location(self) -> str:
        return urls.redact_url(self.url)

    @property
    def identity(self) -> str:
        """The checksum if there is one, so that a new date or ETag alone is not a change; else size and tag."""
        return f"sha256:{self.sha256}" if self.sha256 else f"{self.size}:{self.tag}"

    @property
    def is_identified(self) -> bool:
        """Whether `identity` includes more than the size."""
        return bool(self.tag or self.sha256)

    @property
    def requires_full_download(self) -> bool:
        return not self.ranges or self.sha256 is not None

    def check_version(self, size: int | None, tag: str) -> None:
        if tag != self.tag or (size is not None and self.size is not None and size != self.size):
            raise SourceChangedError(f"{self.location} changed while it was being read. Run again once it is complete.")


class Snapshot(NamedTuple):
    """A small file's content, and the tag that a compare-and-swap checks."""

    data: bytes
    tag: str


class ShardFile(io.RawIOBase):
    """A readable, seekable view of one `Entry`."""

    size: int

    def prefetch(self, ranges: Iterable[Range]) -> None:
        """Start loading the byte ranges that will be read next."""

    def confirm_unchanged(self) -> None:
        """Raise SourceChangedError unless all that was read belongs to the listed version."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class Backend:
    """A method with a `retries` parameter retries each of its requests. `Storage` retries the others as a whole."""

    def stat(self, url: str) -> Entry | None:
        """Return the file at `url`, or None if it is a directory. Raises NotFoundError."""
        raise NotImplementedError

    def iter_range(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        """Yield bytes of exactly the version `entry`. May stop before `end`."""
        raise NotImplementedError

    def confirm_unchanged(self, entry: Entry) -> None:
        """Raise SourceChangedError if the file was overwritten in place while a response was being sent."""

    def read(self, url: str) -> bytes:
        raise NotImplementedError

    def read_snapshot(self, url: str) -> Snapshot:
        return Snapshot(self.read(url), "")

    def list_files(self, url: str, descend: Callable[[str], bool] | None, retries: int) -> list[Entry]:
        """List a directory, recursively if `descend` is given. May include subdirectories that `descend` rejects."""
        raise PrepError(
            f"{urls.redact_url(url)} cannot be listed. Name its files with a range, such as "
            "shard_{000..127}.parquet, or in a list, as @list.txt."
        )

    def put(self, url: str, parts: Sequence[Bytes], retries: int) -> None:
        raise _make_read_only_error(url)

    def upload(self, url: str, file: IO[bytes], retries: int) -> None:
        raise _make_read_only_error(url)

    def compare_and_swap(self, url: str, data: bytes, expected: Snapshot | None) -> bool:
        """Write only if the file is still `expected` (None: still absent)."""
        raise _make_read_only_error(url)

    def delete(self, url: str) -> None:
        raise _make_read_only_error(url)


def may_be_directory(entry: Entry) -> bool:
    """Return whether an object is empty or has no suffix, so that a bucket may have a directory of the same name."""
    return not entry.size or "." not in entry.url.rpartition("/")[2]


def make_conditional_write_error(url: str, reason: str) -> PrepError:
    return PrepError(
        f"the store {urls.get_origin(url)} does not support conditional writes ({reason}), which publishing requires. "
        "Write to S3, GCS, MinIO or a local directory, and copy the result."
    )


def _make_read_only_error(url: str) -> PrepError:
    return PrepError(f"cannot write to {urls.redact_url(url)}: the output must be a local directory, s3:// or gs://.")
