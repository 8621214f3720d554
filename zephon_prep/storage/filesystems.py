"""Read any fsspec URL, and translate the errors of fsspec's clients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import fsspec

from zephon_prep.errors import NotFoundError, PrepError, RetryableError, SourceChangedError
from zephon_prep.storage import urls
from zephon_prep.storage.backend import AccessDeniedError, Backend, Entry
from zephon_prep.storage.retry import call_with_retries

_TAG_KEYS = ("generation", "ETag", "etag", "CRC", "mtime", "last_modified", "LastModified", "modify", "created")
_TIME_KEYS = ("LastModified", "mtime", "updated", "last_modified")
_USAGE_ERRORS = (ImportError, TypeError, ValueError, AttributeError, NotImplementedError)
_USAGE_ERROR_NAMES = ("ParamValidationError", "ProfileNotFound", "InvalidRegionError", "BadZipFile")


class FsspecBackend(Backend):
    """Uses only the fsspec methods that take a path literally: most treat ? and [ as a glob."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {**options, "use_listings_cache": False}

    def stat(self, url: str) -> Entry | None:
        with self._open_filesystem(url) as (fs, path):
            info = fs.info(path)
        return None if info["type"] == "directory" else _make_entry(url, info)

    def iter_range(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        if start == end:
            return
        with expect_existing(entry), self._open_filesystem(entry.url) as (fs, path):
            data = fs.cat_file(path, start=start, end=end)
            current = _make_entry(entry.url, fs.info(path))
        entry.check_version(current.size, current.tag)
        yield data

    def read(self, url: str) -> bytes:
        with self._open_filesystem(url) as (fs, path):
            return bytes(fs.cat_file(path))

    def list_files(self, url: str, descend: Callable[[str], bool] | None, retries: int) -> list[Entry]:
        if "::" in url:
            raise PrepError(f"{urls.redact_url(url)} cannot be listed. Give the archive as --source-option fo=ARCHIVE.")
        return call_with_retries(lambda: self._list_once(url, is_recursive=descend is not None), retries)

    def _list_once(self, url: str, is_recursive: bool) -> list[Entry]:
        with self._open_filesystem(url) as (fs, path):
            infos = fs.find(path, detail=True).values() if is_recursive else fs.ls(path, detail=True)
        prefix = path.strip("/") + "/"
        files = [(info["name"].lstrip("/"), info) for info in infos if info["type"] != "directory"]
        return [
            _make_entry(urls.join(url, name.removeprefix(prefix)), info)
            for name, info in files
            if (name.startswith(prefix) or prefix == "/") and not name.endswith("/")
        ]

    @contextmanager
    def _open_filesystem(self, url: str) -> Iterator[tuple[Any, str]]:
        with translate_errors(url, self._options):
            yield fsspec.core.url_to_fs(url, **self._options)


@contextmanager
def expect_existing(entry: Entry) -> Iterator[None]:
    """Turn NotFoundError into SourceChangedError while a listed file is read."""
    try:
        yield
    except NotFoundError:
        raise SourceChangedError(f"{entry.location} was replaced or removed after it was listed. Run again.") from None


@contextmanager
def translate_errors(url: str, options: Mapping[str, Any]) -> Iterator[None]:
    """Raise a client's exception as a PrepError whose message contains none of the secrets in `options`."""
    try:
        yield
    except PrepError:
        raise
    except Exception as error:  # each client has its own exception classes
        location, name = urls.redact_url(url), type(error).__name__
        message = f"{location}: {redact_message(error, options) or name}"
        if isinstance(error, FileNotFoundError):
            raise NotFoundError(f"{location} does not exist.") from None
        if isinstance(error, PermissionError) or name in ("error_perm", "AuthenticationException"):
            raise AccessDeniedError(f"{message}. Check the credentials and their permissions.") from None
        if isinstance(error, _USAGE_ERRORS) or name in _USAGE_ERROR_NAMES:
            raise PrepError(f"{message}. Check the URL and the storage options.") from None
        raise RetryableError(message) from None


def redact_message(error: object, options: Mapping[str, Any]) -> str:
    message = urls.redact_text(error)
    for secret in _iter_secrets(options):
        message = message.replace(secret, "***")
    return " ".join(message.split()).rstrip(".")


def _iter_secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _iter_secrets(value)
        elif urls.is_secret_name(name) and isinstance(value, str) and len(value) > len("anon"):
            yield value.strip()


def _make_entry(url: str, info: Mapping[str, Any]) -> Entry:
    tag = next((str(info[key]).strip('"') for key in _TAG_KEYS if info.get(key)), "")
    modified = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    if isinstance(modified, datetime):
        modified = modified.timestamp()
    size = info["size"]
    return Entry(url, size, tag, modified if isinstance(modified, int | float) else None, ranges=size is not None)
