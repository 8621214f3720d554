"""HTTP sources. Every response is checked against the listed identity, so that two versions are never mixed."""

import json
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import requests
import urllib3
from requests.structures import CaseInsensitiveDict

from zephon_prep.errors import NotFoundError, RetryableError, ShardError, SourceChangedError, UsageError
from zephon_prep.storage import urls
from zephon_prep.storage.backend import AccessDeniedError, Backend, Entry
from zephon_prep.storage.retry import parse_date, parse_retry_after

_ATOMIC_READ_BYTES = 64 << 10  # a server reads this much of a file in one system call
_MAX_CACHED_REDIRECTS = 1024
MAX_REDIRECTS = 30
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(\d+)")
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_OR_ZLIB_WBITS = 47
_READ_BYTES = 1 << 20


class ThirdPartyEntry(Entry, frozen=True, gc=False):
    """A file at an origin that the user did not name. Its requests carry no custom headers."""


class _Resource(NamedTuple):
    url: str
    is_third_party: bool = False
    redirect_url: str | None = None  # requested instead of `url` until it responds with 4xx


class HttpBackend(Backend):
    """Sends the custom headers to the origin of the requested URL, and to no other origin that it redirects to."""

    def __init__(self, get_headers: Callable[[], Mapping[str, Any]], timeout: float) -> None:
        self._get_headers, self._timeout = get_headers, timeout
        self._session = requests.Session()
        self._session.headers["Accept-Encoding"] = "identity"
        for prefix in ("http://", "https://"):
            self._session.mount(prefix, requests.adapters.HTTPAdapter(pool_maxsize=64))
        # Hubs rate-limit their redirects, so the target is reused for all ranges of a file.
        self._redirects: dict[_Resource, str] = {}

    def stat(self, url: str) -> Entry:
        entry, server_time = self._probe(url)
        if entry.modified and parse_date(entry.tag) and 0 <= server_time - entry.modified <= 1:
            time.sleep(1.1)  # Last-Modified has a resolution of 1 s, so the next version could have the same value
            entry, _ = self._probe(url)
        return entry

    def iter_range(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        is_whole_file = start == 0 and end == entry.size
        with self._open_version(entry, None if is_whole_file else f"bytes={start}-{(end or 0) - 1}") as response:
            content_range = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
            position = int(content_range[1] or 0) if content_range and response.status_code == 206 else 0
            if position > start:
                raise RetryableError(f"{entry.location}: the response starts at byte {position}, expected {start}")
            for data in _iter_body(response, entry.url):
                yield data[max(0, start - position) : None if is_whole_file else max(0, (end or 0) - position)]
                position += len(data)
                if not is_whole_file and response.status_code != 206 and position >= (end or 0):
                    break

    def confirm_unchanged(self, entry: Entry) -> None:
        if entry.tag and (entry.size is None or entry.size > _ATOMIC_READ_BYTES):
            with self._open_version(entry, "bytes=0-0") as response:
                if response.status_code == 206:
                    response.raw.drain_conn()

    def read(self, url: str) -> bytes:
        self._redirects.pop(_Resource(url), None)
        with self._open(_Resource(url)) as response:
            return b"".join(_iter_body(response, url))

    def request_json(
        self, url: str, location: str, form: Mapping[str, str] | None, is_third_party: bool
    ) -> tuple[Any, str | None]:
        """GET `url`, or POST `form` to it. Return the JSON body and the next page's URL. Errors name `location`."""
        with self._open(_Resource(url, is_third_party), form=form, location=location) as response:
            body = b"".join(_iter_body(response, url))
            return json.loads(body), response.links.get("next", {}).get("url")

    def _probe(self, url: str, byte_range: str | None = "bytes=0-0") -> tuple[Entry, float]:
        """Return the file's entry and the server's time."""
        # GET and not HEAD: a signed URL is valid for one method, and the response shows whether ranges work.
        resource = _Resource(url)
        self._redirects.pop(resource, None)
        with self._open(resource, byte_range) as response:
            if byte_range and response.status_code == 416:  # an empty file, whose validators this response may lack
                return self._probe(url, None)
            _reject_html(response, url)
            size, tag = _get_file_size(response), _get_validator(response)
            is_partial = response.status_code == 206
            if is_partial:
                response.raw.drain_conn()
            modified = parse_date(response.headers.get("Last-Modified", ""))
            server_time = parse_date(response.headers.get("Date", "")) or time.time()
            detects_truncation = size is not None or bool(
                byte_range and tag and (response.raw.chunked or _is_encoded(response))
            )
            has_ranges = is_partial and size is not None and bool(tag) and not tag.startswith("W/")
        if not detects_truncation:  # measure the file now, so that the download can be checked against its size
            with self._open(resource) as response:
                size, tag = sum(map(len, _iter_body(response, url))), _get_validator(response)
        redirect_url = response.url if response.url != requests.Request("GET", url).prepare().url else None
        return Entry(url, size, tag, modified, has_ranges, redirect_url=redirect_url), server_time

    @contextmanager
    def _open_version(self, entry: Entry, byte_range: str | None) -> Iterator[requests.Response]:
        """Yield a response for the version `entry`, or raise SourceChangedError.

        A validator is valid for one URL only, so the request goes to the mirror that was listed. With a checksum or a
        pinned commit, any mirror is acceptable.
        """
        needs_validator = not (entry.sha256 or entry.pinned_url)
        redirect_url = entry.redirect_url if needs_validator else None
        resource = _Resource(entry.pinned_url or entry.url, isinstance(entry, ThirdPartyEntry), redirect_url)
        with self._open(resource, byte_range) as response:
            if response.status_code == 416:
                raise SourceChangedError(f"{entry.location} is shorter than when it was listed. Run again.")
            tag = _get_validator(response) if needs_validator else entry.tag
            entry.check_version(_get_file_size(response), tag)
            yield response

    @contextmanager
    def _open(
        self,
        resource: _Resource,
        byte_range: str | None = None,
        form: Mapping[str, str] | None = None,
        location: str | None = None,
    ) -> Iterator[requests.Response]:
        location = location or urls.redact_url(resource.url)
        try:
            with self._follow_redirects(resource, byte_range, form) as response:
                origin = urls.get_origin(response.url)
                is_other_origin = origin != urls.get_origin(resource.url)
                if response.status_code in (401, 403) and is_other_origin and self._get_headers():
                    raise ShardError(
                        f"{location}: HTTP {response.status_code} after a redirect. The custom headers were not sent "
                        f"to {origin}, which is another origin. If it needs them, name its URL as the source."
                    )
                if response.status_code == 416 and not byte_range:
                    raise ShardError(f"{location}: HTTP 416 for a request without a range.")
                _check_status(response, location)
                yield response
        except requests.exceptions.InvalidHeader:  # its message quotes the value
            raise UsageError("a header in the storage options has a line break or a leading space.") from None
        except (requests.exceptions.SSLError, requests.TooManyRedirects, ValueError) as error:
            if isinstance(error, ValueError) or "EOF" not in str(error):
                raise ShardError(f"{location}: {urls.redact_text(_get_root_cause(error))}") from None
            raise RetryableError(f"{location}: the connection was closed early") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError, OSError, zlib.error) as error:
            self._redirects.pop(resource, None)
            raise RetryableError(f"{location}: {urls.redact_text(_get_root_cause(error))}") from None

    def _follow_redirects(
        self, resource: _Resource, byte_range: str | None, form: Mapping[str, str] | None
    ) -> requests.Response:
        """Send a request and follow its redirects. requests would forward all headers but Authorization to any host."""
        if known_target := self._redirects.get(resource, resource.redirect_url):
            response = self._send(resource, known_target, byte_range, form)
            if response.next is None and not 400 <= response.status_code < 429:
                return response
            response.close()  # the target's signature may have expired
            self._redirects.pop(resource, None)
        target = resource.url
        for _ in range(MAX_REDIRECTS + 1):
            response = self._send(resource, target, byte_range, form)
            if response.next is None or response.next.url is None:
                break
            target = response.next.url
            response.close()
        else:
            raise requests.TooManyRedirects(f"more than {MAX_REDIRECTS} redirects.")
        if response.ok and target != resource.url:
            if len(self._redirects) > _MAX_CACHED_REDIRECTS:
                self._redirects.clear()
            self._redirects[resource] = target
        return response

    def _send(
        self, resource: _Resource, target: str, byte_range: str | None, form: Mapping[str, str] | None
    ) -> requests.Response:
        """Request `target`, which is the resource's URL or one that it redirects to."""
        is_same_origin = urls.get_origin(target) == urls.get_origin(resource.url)
        custom_headers = self._get_headers() if is_same_origin and not resource.is_third_party else {}
        headers = CaseInsensitiveDict({name: str(value) for name, value in custom_headers.items()})
        if byte_range:
            headers["Range"] = byte_range
        # Without `auth`, requests lets ~/.netrc override both an Authorization header and a password in the URL.
        credentials = requests.utils.get_auth_from_url(resource.url if is_same_origin else target)
        auth = (lambda request: request) if "Authorization" in headers else credentials if any(credentials) else None
        return self._session.request(
            "POST" if form else "GET",
            target,
            data=form,
            headers=headers,
            auth=auth,
            stream=True,
            timeout=self._timeout,
            allow_redirects=False,
        )


def _check_status(response: requests.Response, location: str) -> None:
    """Raise the error that corresponds to the status. The caller handles 416, whose meaning depends on the range."""
    status = response.status_code
    if status in (200, 206, 416):
        return
    message = f"{location}: HTTP {status} {response.reason}".rstrip()
    if status in (408, 425, 429) or (status >= 500 and status != 501):
        raise RetryableError(message, parse_retry_after(response.headers))
    if status in (404, 410):
        raise NotFoundError(f"{message}. Check the URL.")
    if status in (401, 403):
        raise AccessDeniedError(f"{message}. Check the credentials, or sign the URL again.")
    raise ShardError(f"{message}.")


def _reject_html(response: requests.Response, url: str) -> None:
    """Raise ShardError for an HTML page. Content-Type is not sufficient: scripts send data as text/html by default."""
    has_html_type = "html" in response.headers.get("Content-Type", "")
    if has_html_type and next(_iter_body(response, url), b"").lstrip().startswith(b"<"):
        raise ShardError(
            f"{urls.redact_url(url)}: HTTP {response.status_code}, but an HTML page, such as a login form or a "
            "directory index. Pass the URL of the file itself."
        )


def _iter_body(response: requests.Response, url: str) -> Iterator[bytes]:
    """Yield the body with its Content-Encoding decoded. Raises RetryableError if the encoded stream is truncated."""
    blocks: Iterator[bytes] = iter(lambda: response.raw.read1(_READ_BYTES, decode_content=False), b"")
    if not _is_encoded(response):
        yield from blocks
        return
    head = response.raw.read(4096, decode_content=False)
    blocks = chain([head], blocks)
    # Buckets often serve a stored .gz file with Content-Encoding: gzip. Those bytes are the file itself.
    is_gzip_file = urls.get_path(url).lower().endswith(".gz")
    if is_gzip_file and zlib.decompressobj(_GZIP_OR_ZLIB_WBITS).decompress(head, 2) != _GZIP_MAGIC:
        yield from blocks
        return
    decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
    for block in blocks:
        while block:
            if decompressor.eof:
                decompressor = zlib.decompressobj(_GZIP_OR_ZLIB_WBITS)
            yield decompressor.decompress(block, _READ_BYTES)
            block = decompressor.unused_data or decompressor.unconsumed_tail
    yield decompressor.flush()
    if not decompressor.eof:
        raise RetryableError(f"{urls.redact_url(url)}: the compressed body is truncated")


def _is_encoded(response: requests.Response) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "x-gzip", "deflate")


def _get_file_size(response: requests.Response) -> int | None:
    if _is_encoded(response):
        return None
    if response.status_code == 200:
        length = response.headers.get("Content-Length", "")
        return int(length) if length.isdecimal() else None
    content_range = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
    return int(content_range[2]) if content_range else None


def _get_validator(response: requests.Response) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")


def _get_root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error) or type(error).__name__
