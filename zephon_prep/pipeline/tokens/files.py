"""The files that --tokenizer names, in storage or on the Hub: tokenizer.json and the configuration beside it."""

import json
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from zephon_prep.errors import NotFoundError, PrepError, RetryableError, ShardError, import_extra
from zephon_prep.options.tokens import HUB_NAME
from zephon_prep.storage import Storage, urls
from zephon_prep.storage.retry import call_with_retries, parse_retry_after

MAIN_FILE = "tokenizer.json"


class TokenizerFiles:
    """Reads each configuration file on first use. `location` is for messages, and `name` for the index."""

    def __init__(self, location: str, storage: Storage) -> None:
        self.location = self.name = urls.redact_url(location)
        self.is_model_directory = True  # whether AutoTokenizer could load these files together
        self._storage = storage
        self._configs: dict[str, dict[str, Any]] = {}
        self._main_url: str | None = None
        if HUB_NAME.fullmatch(location):
            return
        is_directory = os.path.isdir(location) or (
            urls.get_scheme(location) and not urls.get_path(location).endswith(".json")
        )
        self._main_url = urls.join(location, MAIN_FILE) if is_directory else location
        path = PurePosixPath(urls.get_path(urls.redact_url(self._main_url)))
        self.name = (path.name == MAIN_FILE and path.parent.name) or path.name
        is_signed = "?" in location and self.location != location  # a signature grants access to one file only
        self.is_model_directory = path.name == MAIN_FILE and not is_signed

    def read_main_file(self) -> bytes:
        if self._main_url:
            return self._storage.read(self._main_url)
        content = _read_hub_file(self.location, MAIN_FILE, self._storage)
        if content is None:
            raise PrepError(f"--tokenizer {self.location} has no {MAIN_FILE} on the Hugging Face Hub.")
        return content

    def read_config(self, filename: str) -> dict[str, Any]:
        """Return the JSON object in `filename`, which is empty if the file does not exist."""
        if filename not in self._configs:
            content = self.read_optional_file(filename) or b"{}"
            try:
                config = json.loads(content)
            except ValueError:
                config = None
            if not isinstance(config, dict):
                raise PrepError(f"{filename} of {self.location} is not a JSON object. Correct or remove it.")
            self._configs[filename] = config
        return self._configs[filename]

    def read_optional_file(self, filename: str) -> bytes | None:
        if self._main_url is None:
            return _read_hub_file(self.location, filename, self._storage)
        if filename == "config.json" and not self.is_model_directory:
            return None  # it could belong to any program
        try:
            return self._storage.read(urls.resolve_reference(self._main_url, filename))
        except NotFoundError:
            return None


def _read_hub_file(model: str, filename: str, storage: Storage) -> bytes | None:
    """Return a file of `model` (owner/name[@revision]), or None if the Hub has stated that it does not exist.

    Any other failure raises PrepError, since a file that is wrongly skipped would change the ids.
    """
    try:
        path = call_with_retries(lambda: _download_file(model, filename, storage.timeout), storage.retries)
    except ShardError as error:
        raise PrepError(f"--tokenizer {model} is not a local path, and {error}") from None
    return Path(path).read_bytes() if path else None


def _download_file(model: str, filename: str, timeout: float) -> str | None:
    hub = import_extra("huggingface_hub", "tokens")
    errors = import_extra("huggingface_hub.errors", "tokens")
    repository, _, revision = model.partition("@")
    file = {"repo_id": repository, "filename": filename, "revision": revision or None}
    try:
        # hf_hub_download ignores its timeout when it retries, so this request detects an outage first.
        with suppress(errors.RemoteEntryNotFoundError):  # hf_hub_download raises it too, and caches the absence
            hub.get_hf_file_metadata(hub.hf_hub_url(**file), timeout=timeout)
        return str(hub.hf_hub_download(**file, etag_timeout=timeout))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the client also raises the errors of its HTTP library
        response = getattr(error, "response", None)
        if type(error) is errors.HfHubHTTPError and response is not None and response.status_code == 404:
            return None  # a mirror sends the status without the Hub's error code
        if not isinstance(error, errors.HFValidationError) and (cached := hub.try_to_load_from_cache(**file)):
            return cached if isinstance(cached, str) else None  # any other object is the record of its absence
        reason = urls.redact_text(error).strip().partition("\n")[0]
        message = f"the Hugging Face Hub did not return its {filename}: {reason}"
        if response is None and not isinstance(error, errors.OfflineModeIsEnabled | ValueError):
            raise RetryableError(message) from None
        if response is not None and (response.status_code >= 500 or response.status_code in (408, 429)):
            raise RetryableError(message, parse_retry_after(response.headers)) from None
        raise ShardError(message) from None
