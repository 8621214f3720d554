"""The logic that S3 and GCS share: directories over flat keys, paged listings, uploads and conditional writes.

The clients' own retries are disabled. They would multiply ours and log nothing.
"""

import asyncio
import inspect
import io
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from zephon_prep.errors import (
    NotFoundError,
    PrepError,
    RetryableError,
    ShardError,
    UsageError,
    quote_name,
    suggest_name,
)
from zephon_prep.storage.backend import (
    AccessDeniedError,
    Backend,
    Bytes,
    Entry,
    Snapshot,
    make_conditional_write_error,
    may_be_directory,
)
from zephon_prep.storage.filesystems import expect_existing, redact_message, translate_errors
from zephon_prep.storage.retry import call_with_retries

MAX_SINGLE_UPLOAD_BYTES = 96 << 20
PART_BYTES = 32 << 20
CREDENTIALS_HINT = "Set credentials, or for public data --storage-option anon=true."
_POLLS_PER_TIMEOUT = 4
_PAGE_KEYS = 1000

type RangeReader = Callable[[int, int], bytes]


class StatusError(Exception):
    """An error response, in the same form for both clients."""

    def __init__(self, status: int, message: str, is_transient: bool = False, is_token_expired: bool = False) -> None:
        super().__init__(message)
        self.status, self.is_token_expired = status, is_token_expired
        self.is_transient = is_transient or status in (408, 409, 429) or (status >= 500 and status != 501)


class PreconditionFailedError(ShardError):
    """HTTP 412."""


class UnsupportedRequestError(ShardError):
    """HTTP 501."""


class ListingPage(NamedTuple):
    entries: list[Entry]
    directory_urls: list[str]
    next_token: str | None


class BucketBackend(Backend):
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        self._options = {**options, "use_listings_cache": False, "skip_instance_cache": True}
        self._timeout = timeout
        self._filesystem: Any = None
        self._filesystem_lock = threading.Lock()

    def stat(self, url: str) -> Entry | None:
        if "/" not in url.partition("://")[2]:
            self._has_children(url)  # raises if the bucket is absent or inaccessible
            return None
        try:
            entry = self._stat_object(url)
        except (NotFoundError, AccessDeniedError) as error:  # a policy for `team/*` denies access to the key `team`
            with suppress(AccessDeniedError):
                if self._has_children(url):
                    return None
            raise self._resolve_denial(url, error) from None
        with suppress(AccessDeniedError):  # reading may be permitted where listing is not
            if may_be_directory(entry) and self._has_children(url):
                if not entry.size:
                    return None
                raise ShardError(
                    f"{url} is both an object of {entry.size:,} bytes and a directory. Rename the object, or select "
                    f"the directory with '{url}/**'."
                )
        return entry

    def iter_range(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        if start != end:
            with expect_existing(entry):
                data = self._read_range(entry, f"bytes={start}-{'' if end is None else end - 1}")
            yield data

    def list_files(self, url: str, descend: Callable[[str], bool] | None, retries: int) -> list[Entry]:
        entries: list[Entry] = []
        directory_urls: set[str] = set()
        token = None
        while True:
            page = call_with_retries(partial(self._list_page, f"{url}/", bool(descend), token, _PAGE_KEYS), retries)
            entries += page.entries
            directory_urls.update(page.directory_urls)
            if not (token := page.next_token):
                break
        for directory in {entry.url.rpartition("/")[0] for entry in entries}:
            while len(directory) > len(url):
                directory_urls.add(directory)
                directory = directory.rpartition("/")[0]
        # Consoles and Hadoop mark a directory with an empty object, named with or without a final slash.
        return [
            entry
            for entry in entries
            if not entry.url.endswith("/") and (entry.size or entry.url not in directory_urls)
        ]

    def put(self, url: str, parts: Sequence[Bytes], retries: int) -> None:
        data = b"".join(parts)
        self._upload(url, len(data), lambda start, end: data[start:end], retries)

    def upload(self, url: str, file: IO[bytes], retries: int) -> None:
        size = os.fstat(file.fileno()).st_size
        self._upload(url, size, lambda start, end: os.pread(file.fileno(), end - start, start), retries)

    def compare_and_swap(self, url: str, data: bytes, expected: Snapshot | None) -> bool:
        for condition in self._get_conditions(expected):
            try:
                self._put_object(url, data, **condition)
                return True
            except UnsupportedRequestError:
                raise make_conditional_write_error(url, "it responds with HTTP 501") from None
            except NotFoundError:
                if expected is None:
                    raise
            except PreconditionFailedError:
                pass
            try:
                actual = self.read_snapshot(url)
            except NotFoundError:
                return False
            if actual != expected or actual.data == data:
                return actual.data == data  # an earlier attempt may have succeeded, with its response lost
        return False

    def _upload(self, url: str, size: int, read_range: RangeReader, retries: int) -> None:
        if size <= MAX_SINGLE_UPLOAD_BYTES:
            call_with_retries(partial(self._put_object, url, read_range(0, size)), retries)
        else:
            call_with_retries(partial(self._upload_parts, url, size, read_range, retries), retries)

    def _has_children(self, url: str) -> bool:
        page = self._list_page(f"{url}/", is_recursive=True, token=None, limit=1)
        return bool(page.entries or page.next_token)

    def _resolve_denial(self, url: str, error: ShardError) -> ShardError:
        """Return NotFoundError if a listing lacks `url`: a policy scoped to a prefix reports its absence as 403."""
        if isinstance(error, AccessDeniedError):
            with suppress(AccessDeniedError):
                if all(
                    entry.url != url for entry in self._list_page(url, is_recursive=True, token=None, limit=1).entries
                ):
                    return NotFoundError(f"{url} does not exist.")
        return error

    def _send[T](self, url: str, request: Callable[[Any], T]) -> T:
        """Call `request` with the fsspec file system. After an expired token, reload the credentials once."""
        with translate_errors(url, self._options):
            try:
                filesystem = self._get_filesystem()
                try:
                    return request(filesystem)
                except StatusError as error:
                    if not error.is_token_expired:
                        raise
                return request(self._get_filesystem(expired=filesystem))
            except StatusError as error:
                raise self._translate_status(url, error) from None

    def _get_filesystem(self, expired: Any = None) -> Any:
        with self._filesystem_lock:
            if self._filesystem is None or self._filesystem is expired:
                self._filesystem = self._create_filesystem()
            return self._filesystem

    def _translate_status(self, url: str, error: StatusError) -> PrepError:
        message = f"{url}: HTTP {error.status}, {redact_message(error, self._options)}".rstrip(", ")
        if error.is_transient:
            return RetryableError(message)
        if error.status == 404:
            return NotFoundError(f"{url} does not exist{' (no such bucket)' if 'bucket does not' in message else ''}.")
        if error.status in (401, 403):
            return AccessDeniedError(f"{message}. Check the credentials and their permissions.")
        if error.status == 416:
            return NotFoundError(f"{message}.")  # the listed version had this range, so it was replaced
        return {412: PreconditionFailedError, 501: UnsupportedRequestError}.get(error.status, ShardError)(f"{message}.")

    def _create_filesystem(self) -> Any:
        raise NotImplementedError

    def _stat_object(self, url: str) -> Entry:
        raise NotImplementedError

    def _read_range(self, entry: Entry, byte_range: str) -> bytes:
        raise NotImplementedError

    def _list_page(self, prefix_url: str, is_recursive: bool, token: str | None, limit: int) -> ListingPage:
        raise NotImplementedError

    def _put_object(self, url: str, data: bytes, **condition: Any) -> None:
        raise NotImplementedError

    def _upload_parts(self, url: str, size: int, read_range: RangeReader, retries: int) -> None:
        """Upload in parts, retrying each request. Raises RetryableError if the whole upload must be restarted."""
        raise NotImplementedError

    def _get_conditions(self, expected: Snapshot | None) -> list[dict[str, Any]]:
        """Return the equivalent arguments for `_put_object` that require `expected`, in the order to try them."""
        raise NotImplementedError


async def wait_for_upload[T](request: Awaitable[T], body: io.BytesIO, timeout: float) -> T:
    """Await `request`, and cancel it when `body` has not been read for `timeout` seconds.

    aiohttp's read timeout starts after the body is sent, so it misses a server that stops reading.
    """
    task = asyncio.ensure_future(request)
    position, idle_poll_count = 0, 0
    while idle_poll_count < _POLLS_PER_TIMEOUT:
        await asyncio.wait([task], timeout=timeout / _POLLS_PER_TIMEOUT)
        if task.done():
            return task.result()
        idle_poll_count = idle_poll_count + 1 if body.tell() == position else 0
        position = body.tell()
    task.cancel()
    raise TimeoutError(f"the upload made no progress for {timeout:g} s")


def reject_unknown_options(options: Iterable[str], client: Any, other_names: list[str], store_name: str) -> None:
    """Raise UsageError for an unknown option. gcsfs would ignore a misspelled endpoint and connect to Google."""
    known_names = [*inspect.signature(client.__init__).parameters, *other_names]
    for name in options:
        if name not in known_names:
            raise UsageError(
                f"{store_name} has no storage option {quote_name(name)}.{suggest_name(name, known_names)} "
                "Pass an option for the sources alone as --source-option, and for the output alone as --out-option."
            )
