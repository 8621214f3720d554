"""The job that `reindex` repeats for raw shards. A built dataset stores its job in each version instead."""

from typing import Any, Literal

import msgspec

from zephon_prep.catalog.directory import METADATA_DIRECTORY, Directory
from zephon_prep.errors import PrepError
from zephon_prep.storage import urls

_JOB = (METADATA_DIRECTORY, "job.json")


class Job(msgspec.Struct):
    operation: Literal["fetch", "index"]
    options: dict[str, Any]


def read_job(directory: Directory) -> Job | None:
    url = directory.get_path(*_JOB)
    stored = directory.storage.read_snapshot(url)
    try:
        return msgspec.json.decode(stored.data, type=Job) if stored else None
    except msgspec.DecodeError:
        raise PrepError(f"{urls.redact_url(url)} is corrupt. Delete it, and run fetch or index again.") from None


def record_job(directory: Directory, job: Job) -> None:
    """Store `job`. An `index` job never replaces a `fetch` job, which also updates the index."""
    stored = read_job(directory)
    if stored != job and not (stored and (stored.operation, job.operation) == ("fetch", "index")):
        directory.storage.put(directory.get_path(*_JOB), msgspec.json.encode(job))
