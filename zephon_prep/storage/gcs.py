"""Google Cloud Storage, through gcsfs. Objects are downloaded as stored, whatever their Content-Encoding."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any

from zephon_prep.errors import NotFoundError, PrepError, RetryableError, ShardError, import_extra
from zephon_prep.storage import buckets
from zephon_prep.storage.backend import Entry, Snapshot
from zephon_prep.storage.buckets import CREDENTIALS_HINT, BucketBackend, ListingPage, RangeReader, StatusError
from zephon_prep.storage.filesystems import redact_message
from zephon_prep.storage.retry import call_with_retries

_CACHE_CONTROL = "no-store"  # by default, a public object is served from a cache for an hour after it is replaced


class TransportError(Exception):
    """A network error, as a class that gcsfs does not retry."""


class GcsBackend(BucketBackend):
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        # Not the default class, which queries a gRPC service for every bucket; emulators and proxies lack that.
        self._filesystem_class = import_extra("gcsfs.core", "gcs").GCSFileSystem
        self._aiohttp = import_extra("aiohttp", "gcs")
        self._auth_errors = import_extra("google.auth.exceptions", "gcs")
        buckets.reject_unknown_options(options, self._filesystem_class, ["anon"], "GCS")
        request_timeout = self._aiohttp.ClientTimeout(None, sock_connect=timeout, sock_read=timeout)
        super().__init__({"requests_timeout": request_timeout, **options}, timeout)
        if self._options.pop("anon", False):
            self._options["token"] = "anon"
        if self._options.get("token") in (None, "google_default"):
            # gcsfs becomes anonymous if `project` differs from that of the credentials, or if their file is invalid.
            if options.get("requester_pays") is True and options.get("project"):
                self._options["requester_pays"] = options["project"]
            self._options["project"] = ""
            if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                self._options["token"] = "google_default"

    def read(self, url: str) -> bytes:
        headers, data = self._download(url)
        may_be_stale = "public" in headers.get("Cache-Control", "")
        return self.read_snapshot(url).data if may_be_stale else _decode(url, headers, data)

    def read_snapshot(self, url: str) -> Snapshot:
        """Read by generation, which no cache serves stale."""
        generation = self._stat_object(url).tag
        while True:
            with suppress(NotFoundError):
                return Snapshot(_decode(url, *self._download(url, generation)), generation)
            previous, generation = generation, self._stat_object(url).tag
            if generation == previous:
                raise RetryableError(f"{url}: generation {generation} exists, but its download returned HTTP 404")

    def delete(self, url: str) -> None:
        self._call(url, "DELETE", "b/{}/o/{}", *_split_url(url))

    def _create_filesystem(self) -> Any:
        session_options = {"auto_decompress": False, "middlewares": (self._intercept_request,)}
        try:
            return self._filesystem_class(
                **self._options | {"session_kwargs": self._options.get("session_kwargs", {}) | session_options}
            )
        except self._auth_errors.DefaultCredentialsError as error:
            raise PrepError(f"{redact_message(error.args[0], self._options)}. {CREDENTIALS_HINT}") from None

    def _stat_object(self, url: str) -> Entry:
        return _make_entry(url, self._call(url, "GET", "b/{}/o/{}", *_split_url(url), json_out=True))

    def _read_range(self, entry: Entry, byte_range: str) -> bytes:
        return self._download(entry.url, entry.tag, Range=byte_range)[1]

    def _list_page(self, prefix_url: str, is_recursive: bool, token: str | None, limit: int) -> ListingPage:
        bucket, prefix = _split_url(prefix_url)
        query = {"prefix": prefix or None, "delimiter": None if is_recursive else "/", "pageToken": token}
        page = self._call(prefix_url, "GET", "b/{}/o", bucket, json_out=True, maxResults=limit, **query)
        return ListingPage(
            [_make_entry(f"gs://{bucket}/{item['name']}", item) for item in page.get("items", [])],
            [f"gs://{bucket}/{name.removesuffix('/')}" for name in page.get("prefixes", [])],
            page.get("nextPageToken"),
        )

    def _put_object(self, url: str, data: bytes, **condition: Any) -> None:
        if data.endswith(b"\r"):
            # gcsfs ends a multipart body with a bare LF, so a server may parse a final CR as part of that line break.
            self._upload_parts(url, len(data), lambda start, end: data[start:end], None, **condition)
            return
        options = {"chunksize": len(data) + 1, "consistency": "size", **condition}
        metadata = {"cache_control": _CACHE_CONTROL}
        self._send(url, lambda fs: self._authorize(fs).pipe_file(url, data, fixed_key_metadata=metadata, **options))

    def _upload_parts(
        self, url: str, size: int, read_range: RangeReader, retries: int | None, if_generation_match: int | None = None
    ) -> None:
        bucket, key = _split_url(url)
        endpoint = self._send(url, lambda fs: fs.base).removesuffix("/storage/v1/") + "/upload/storage/v1/b/{}/o"
        query = {"uploadType": "resumable", "ifGenerationMatch": if_generation_match}
        metadata = {"name": key, "cacheControl": _CACHE_CONTROL}
        session_url = self._call(url, "POST", endpoint, bucket, json=metadata, **query)[0]["Location"]

        def upload_part(start: int) -> int:
            """Return the number of bytes that GCS has persisted, which may be fewer than were sent."""
            end = min(size, start + buckets.PART_BYTES)
            headers = {"Content-Range": f"bytes {start}-{end - 1}/{size}"}
            response_headers, body = self._call(url, "PUT", session_url, headers=headers, data=read_range(start, end))
            if "Range" in response_headers:
                persisted = int(response_headers["Range"].rpartition("-")[2]) + 1
            else:
                persisted = int(json.loads(body or "{}").get("size", 0))
            if persisted <= start:
                raise RetryableError(f"{url}: the upload did not advance past byte {start} of {size}")
            return persisted

        offset = 0
        try:
            while offset < size:
                attempt = partial(upload_part, offset)
                offset = attempt() if retries is None else call_with_retries(attempt, retries)
        except NotFoundError:
            raise RetryableError(f"{url}: the resumable upload no longer exists (HTTP 404 or 410)") from None

    def _get_conditions(self, expected: Snapshot | None) -> list[dict[str, Any]]:
        return [{"if_generation_match": int(expected.tag) if expected else 0}]

    def _download(self, url: str, generation: str | None = None, **headers: str) -> tuple[Mapping[str, str], bytes]:
        headers["Accept-Encoding"] = "gzip"  # otherwise GCS decompresses a gzip-encoded object and ignores Range
        media_url = self._send(url, lambda fs: fs.url(url, generation=generation))
        return self._call(url, "GET", media_url, headers=headers)  # type: ignore[no-any-return]

    def _call(self, url: str, method: str, path: str, *path_arguments: str, **options: Any) -> Any:
        return self._send(url, lambda fs: self._authorize(fs).call(method, path, *path_arguments, **options))

    def _authorize(self, fs: Any) -> Any:
        """Refresh the access token if needed, and return `fs`. gcsfs would report every failure as HTTP 401."""
        try:
            fs.credentials.maybe_refresh()
        except Exception as error:
            cause = error.__cause__ if isinstance(error.__cause__, self._auth_errors.RefreshError) else error
            message = f"cannot refresh the GCS access token: {redact_message(cause, self._options)}"
            # A failed request to the metadata server is a RefreshError caused by a TransportError.
            is_transport_error = any(isinstance(e, self._auth_errors.TransportError) for e in (cause, cause.__cause__))
            if is_transport_error or getattr(cause, "retryable", False):
                raise RetryableError(message) from None
            raise PrepError(f"{message}. {CREDENTIALS_HINT}") from None
        return fs

    async def _intercept_request(self, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
        """An aiohttp middleware that times out stalled uploads, and raises errors that bypass gcsfs's retries."""
        if request.url.query.get("alt") != "media":
            request.headers["Accept-Encoding"] = "identity"  # the session does not decompress
        try:
            if request.body:
                body = io.BytesIO(await request.body.as_bytes())
                await request.update_body(body)
                response = await buckets.wait_for_upload(send(request), body, self._timeout)
            else:
                response = await send(request)
            content = await response.read()
        except (self._aiohttp.ClientError, OSError) as error:
            raise TransportError(str(error) or type(error).__name__) from None
        if (status := response.status) < 400:
            return response
        message = content[:500].decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            message = json.loads(content)["error"]["message"]
        if status == 410 and "upload_id" in request.url.query:
            status = 404  # both mean that the upload must be restarted
        raise StatusError(status, message, status == 410, status == 401 and "Authorization" in request.headers)


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _make_entry(url: str, resource: Mapping[str, Any]) -> Entry:
    modified = datetime.fromisoformat(resource["updated"]).timestamp() if "updated" in resource else None
    return Entry(url, int(resource["size"]), str(resource["generation"]), modified)


def _decode(url: str, headers: Mapping[str, str], data: bytes) -> bytes:
    """Decompress a list or an index that was uploaded with Content-Encoding: gzip under its uncompressed name."""
    if headers.get("Content-Encoding") != "gzip" or url.endswith(".gz"):
        return data
    try:
        return gzip.decompress(data)
    except (EOFError, OSError, zlib.error) as error:
        raise ShardError(f"{url} has Content-Encoding: gzip, but is not valid gzip: {error}.") from None
