"""hf://datasets/OWNER/NAME[@REVISION]/PATH. A listing pins the commit, and tasks download without calling the API.

The REST API is called directly: huggingface_hub's listing has no timeout and cannot retry a single page.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from zephon_prep.errors import NotFoundError, PrepError, RetryableError, ShardError, UsageError, import_extra
from zephon_prep.storage import urls
from zephon_prep.storage.backend import AccessDeniedError, Backend, Entry
from zephon_prep.storage.http import HttpBackend
from zephon_prep.storage.retry import call_with_retries

_URL = re.compile(r"(hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?)(?:/(.*))?")


class _PinnedPath(NamedTuple):
    root_url: str
    repository: str
    commit: str
    path: str


class HubBackend(Backend):
    def __init__(self, options: Mapping[str, Any], timeout: float) -> None:
        self._hub = import_extra("huggingface_hub", "hf")
        self._constants = import_extra("huggingface_hub.constants", "hf")
        self._token = False if options.get("anon") else options.get("token", True)
        self._endpoint = (options.get("endpoint") or self._constants.ENDPOINT).rstrip("/")
        self._http = HttpBackend(self._get_headers, timeout)

    def stat(self, url: str) -> Entry | None:
        pinned = self._pin_commit(url)
        if not pinned.path:
            return None
        api_url = f"{self._endpoint}/api/datasets/{pinned.repository}/paths-info/{pinned.commit}"
        items, _ = self._call_api(url, api_url, {"paths": pinned.path})
        if not items:
            raise NotFoundError(f"{url} does not exist.")
        return next(self._iter_entries(items, pinned), None)

    def list_files(self, url: str, descend: Callable[[str], bool] | None, retries: int) -> list[Entry]:
        pinned = call_with_retries(partial(self._pin_commit, url), retries)
        tree_url = f"{self._endpoint}/api/datasets/{pinned.repository}/tree/{pinned.commit}/{quote(pinned.path, '')}"
        page_url: str | None = f"{tree_url.rstrip('/')}?recursive={'true' if descend else 'false'}"
        entries: list[Entry] = []
        while page_url:
            items, page_url = call_with_retries(partial(self._call_api, url, page_url), retries)
            entries += self._iter_entries(items, pinned)
        return entries

    def iter_range(self, entry: Entry, start: int, end: int | None) -> Iterator[bytes]:
        return self._http.iter_range(entry, start, end)

    def read(self, url: str) -> bytes:
        entry = self.stat(url)
        if entry is None or entry.pinned_url is None:
            raise ShardError(f"{url} is a directory.")
        return self._http.read(entry.pinned_url)

    def _get_headers(self) -> dict[str, str]:
        """Return the headers for one request. huggingface_hub renews an expiring token only inside `get_token`."""
        try:
            token = self._hub.get_token() if self._token is True else self._token
        except Exception as error:  # the errors of the client and of its HTTP library
            message = f"cannot renew the Hugging Face token: {urls.redact_text(error)}"
            status = getattr(getattr(error, "response", None), "status_code", 500)
            if type(error).__name__ == "OIDCError" or (status < 500 and status not in (408, 429)):
                raise PrepError(message) from None
            raise RetryableError(message) from None
        return {"Authorization": f"Bearer {token}"} if token else {}

    def _pin_commit(self, url: str) -> _PinnedPath:
        match = _URL.fullmatch(url)
        if not match:
            raise UsageError(f"{url} is not of the form hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        root_url, repository, revision, path = match.groups()
        suffix = f"/revision/{quote(unquote(revision), safe='')}" if revision else ""
        info, _ = self._call_api(url, f"{self._endpoint}/api/datasets/{quote(repository)}{suffix}?expand=sha")
        return _PinnedPath(root_url, info.get("id", repository), info["sha"], path or "")  # a renamed one has a new id

    def _call_api(self, url: str, api_url: str, form: Mapping[str, str] | None = None) -> tuple[Any, str | None]:
        if self._constants.HF_HUB_OFFLINE:
            raise PrepError(f"{url} cannot be read while HF_HUB_OFFLINE is set.")
        is_third_party = urls.get_origin(api_url) != urls.get_origin(self._endpoint)
        try:
            return self._http.request_json(api_url, url, form, is_third_party)
        except NotFoundError:
            raise NotFoundError(f"{url}: HTTP 404. Check the name and the revision.") from None
        except AccessDeniedError as error:
            status = str(error).rpartition(". ")[0]
            raise AccessDeniedError(f"{status}. Check the name; a private or gated dataset needs HF_TOKEN.") from None

    def _iter_entries(self, items: Iterable[Mapping[str, Any]], pinned: _PinnedPath) -> Iterator[Entry]:
        download_root = f"{self._endpoint}/datasets/{pinned.repository}/resolve/{pinned.commit}"
        for item in items:
            if item["type"] == "file":
                yield Entry(
                    f"{pinned.root_url}/{item['path']}",
                    item["size"],
                    item["oid"],
                    pinned_url=f"{download_root}/{quote(item['path'])}",
                    store_sha256=(item.get("lfs") or {}).get("oid"),
                )
