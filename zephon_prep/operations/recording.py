"""Record each run of a command in its directory's history."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any, Concatenate

from zephon_prep.catalog import runs
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.errors import PrepError
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import GcOptions, ReindexOptions, RollbackOptions
from zephon_prep.options.models import FetchOptions, Options, UpdateOptions
from zephon_prep.storage import urls

MAX_ERROR_LENGTH = 2000
MIN_SECRET_LENGTH = 8  # a shorter value would also match ordinary words
# The keys of the commands' summaries that a record keeps.
_COUNT_NAMES = (
    *("rows", "rows_read", "rows_removed", "rows_rejected", "restores"),
    *("sources", "sources_converted", "sources_fetched", "bytes_fetched", "shards_read"),
    *("chunks_deleted", "bytes_freed", "versions_kept"),
)

type _RecordedOptions = FetchOptions | ReindexOptions | RollbackOptions | GcOptions


class RecordedCommand:
    """Decorates a function from a command's options to its summary.

    A dry run is not recorded, and a command that another one calls is part of that one's record.
    """

    def __init__(self, operation: str, hold_error: type[PrepError] | tuple[()] = ()) -> None:
        self._operation, self._hold_error = operation, hold_error

    def __call__[Model: _RecordedOptions, **Parameters, Result: Summary](
        self, function: Callable[Concatenate[Model, Parameters], Result]
    ) -> Callable[Concatenate[Model, Parameters], Result]:
        @wraps(function)
        def run_command(options: Model, /, *arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            if options.dry_run or runs.get_current_recorder():
                return function(options, *arguments, **keywords)
            with runs.RunRecorder(_get_directory(options), self._operation).activate() as record:
                record.ray_job_id = _get_submission_id()
                try:
                    summary = function(options, *arguments, **keywords)
                except KeyboardInterrupt:
                    record.outcome = runs.INTERRUPTED
                    raise
                except BaseException as error:
                    record.error = _describe_error(error, options)
                    record.outcome = runs.HELD if isinstance(error, self._hold_error) else runs.FAILED
                    raise
                _record_summary(record, summary)
            return summary

        return run_command


def _get_directory(options: _RecordedOptions) -> DatasetDirectory:
    storage = options.create_output_storage() if isinstance(options, UpdateOptions) else options.create_storage()
    return DatasetDirectory(options.out if isinstance(options, FetchOptions) else options.path, storage)


def _get_submission_id() -> str | None:
    """Return the id that `submit` printed, if this process is a Ray job."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    submission_id: str | None = config.get("metadata", {}).get("job_submission_id")
    return submission_id


def _record_summary(record: runs.RunRecord, summary: Summary) -> None:
    counts = {name: getattr(summary, name) for name in _COUNT_NAMES if hasattr(summary, name)}
    # Only the total of `rows_removed`: a reason may be the text of a filter, with values in it.
    record.counts = {name: sum(count.values()) if isinstance(count, dict) else count for name, count in counts.items()}
    record.version = getattr(summary, "version", None)
    is_changed = any(getattr(summary, name, None) for name in ("published", "sources_fetched", "deleted"))
    record.outcome = runs.HELD if getattr(summary, "held", False) else runs.SUCCEEDED if is_changed else runs.UNCHANGED


def _describe_error(error: BaseException, options: Options) -> str:
    """Return the message without secrets. A user's code or a library may have quoted one."""
    message = str(error) if isinstance(error, PrepError) else f"{type(error).__name__}: {error}"
    settings = [getattr(options, name, {}) for name in ("storage_options", "source_options", "out_options")]
    secrets = {secret for values in (os.environ, *settings) for secret in _find_secrets(values)}
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "***")
    message = urls.redact_text(message[: 2 * MAX_ERROR_LENGTH]).encode(errors="backslashreplace").decode()
    return message if len(message) <= MAX_ERROR_LENGTH else message[:MAX_ERROR_LENGTH] + "..."


def _find_secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _find_secrets(value)
        elif isinstance(value, str) and urls.is_secret_name(name) and not os.path.exists(value):  # PWD is a path
            yield from (secret for secret in (value, *value.split()) if len(secret) >= MIN_SECRET_LENGTH)
