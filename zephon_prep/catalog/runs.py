"""The history of the commands that ran on a directory: one small file for each run, which readers never open.

A run rewrites its own file as a heartbeat, so one that stopped without an outcome was killed.
"""

import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

import msgspec

from zephon_prep.catalog.directory import LATEST, METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.catalog.heartbeat import EXPIRY_SECONDS, Heartbeat, create_process_token, is_process_running
from zephon_prep.catalog.splits import SPLITS_NAME
from zephon_prep.errors import NotFoundError, PrepError, escape_control_characters
from zephon_prep.storage.local import DiskFullError

log = logging.getLogger("zephon_prep")

RUNS = (METADATA_DIRECTORY, "runs")
MAX_RECORDS = 200
MAX_RETRIES = 2  # an unreachable store must not delay the command's own error for long
ERASED_ERROR = "(erased by gc)"
RUNNING, SUCCEEDED, UNCHANGED, HELD = "running", "succeeded", "unchanged", "held"
FAILED, INTERRUPTED, KILLED = "failed", "interrupted", "killed"
UPDATES = ("build", "reindex", "fetch")

# The start time in microseconds, and the process token. Without a suffix, no pattern for shards matches it.
_RECORD_NAME = re.compile(r"\d{16}-[0-9a-f]{12}-\d{1,9}-[0-9a-f]{32}")
_BUILT = {LATEST[-1], SPLITS_NAME}
# The files in `_prep/` that show that an operation applies to the directory.
_MARKERS = dict.fromkeys(("build", "rollback", "gc"), _BUILT) | {
    "fetch": {"fetched.json"},
    "reindex": {*_BUILT, "job.json"},
}

_current_recorder: ContextVar[RunRecorder | None] = ContextVar("run_recorder", default=None)


class RunRecord(msgspec.Struct, omit_defaults=True):
    """A stored format: add fields only with defaults."""

    operation: str
    started: float
    updated: float  # the end of the run, or its last heartbeat
    host: str
    outcome: str = RUNNING
    error: str | None = None
    version: int | None = None
    counts: dict[str, int] = {}
    ray_job_id: str | None = None

    @property
    def is_finished_update(self) -> bool:
        return self.operation in UPDATES and self.outcome != RUNNING

    @property
    def is_successful_update(self) -> bool:
        return self.operation in UPDATES and self.outcome in (SUCCEEDED, UNCHANGED)


class RunRecorder:
    """Stores the record of one run. It raises no storage error, and stores nothing before `begin`."""

    def __init__(self, directory: DatasetDirectory, operation: str) -> None:
        storage = replace(directory.storage, retries=min(MAX_RETRIES, directory.storage.retries))
        self._directory, now = replace(directory, storage=storage), time.time()
        self.record = RunRecord(operation, now, now, socket.gethostname())
        self._url = directory.get_path(*RUNS, f"{int(now * 1e6):016d}-{create_process_token()}")
        self._heartbeat, self._lock = Heartbeat(self._store_record), threading.Lock()
        self._has_begun = False

    @contextmanager
    def activate(self) -> Iterator[RunRecord]:
        """Make this the current run. The block sets the outcome in the record that it receives."""
        token = _current_recorder.set(self)
        try:
            with suppress(PrepError):
                if _accepts_record(self._directory, self.record.operation):
                    self.begin()
            yield self.record
        finally:
            _current_recorder.reset(token)
            self._heartbeat.stop()
            if self._has_begun or self.record.outcome in (SUCCEEDED, UNCHANGED):
                self._store_outcome()

    def begin(self) -> None:
        """Store the record from now on. Call it only once the command has accepted the directory as its own."""
        if not self._has_begun:
            self._has_begun = True
            with suppress(PrepError):
                self._store_record()
            self._heartbeat.start()

    def _store_record(self) -> None:
        with self._lock:
            self.record.updated = time.time()
            self._directory.storage.put(self._url, msgspec.json.encode(self.record))

    def _store_outcome(self) -> None:
        try:
            self._store_record()
        except PrepError as error:
            log.warning("this run was not recorded: %s", escape_control_characters(str(error)))
            return
        with suppress(PrepError):  # the next run deletes them
            _delete_old_records(self._directory, self.record)


def get_current_recorder() -> RunRecorder | None:
    return _current_recorder.get()


def begin_current_run() -> None:
    """Begin to record the current run, if there is one: it is about to write to its directory."""
    if recorder := get_current_recorder():
        recorder.begin()


def record_ray_job_id(job_id: str) -> None:
    """Add `job_id` to the current run's record, unless that has the id of a submitted job."""
    if recorder := get_current_recorder():
        recorder.record.ray_job_id = recorder.record.ray_job_id or job_id


def read_runs(directory: DatasetDirectory, max_count: int | None = None) -> list[RunRecord]:
    """Return the last `max_count` runs, or all, in the order of their start. A dead one has the outcome KILLED."""
    records = _read_records(directory, _list_records(directory)[-max_count if max_count else 0 :])
    for name, record in records.items():
        if record.outcome == RUNNING and (
            is_process_running(name) is False or time.time() - record.updated > EXPIRY_SECONDS
        ):
            latest = _read_record(directory, name)  # it may have finished since it was read
            records[name] = latest if latest and latest != record else msgspec.structs.replace(record, outcome=KILLED)
    return list(records.values())


def erase_errors(directory: DatasetDirectory, before: float) -> None:
    """Erase the error messages, which can quote rows, of the runs that started before the time `before`."""
    for name, record in _read_records(directory, _list_records(directory)).items():
        if record.error not in (None, ERASED_ERROR) and record.started < before:
            record.error, url = ERASED_ERROR, directory.get_path(*RUNS, name)
            try:
                directory.storage.put(url, msgspec.json.encode(record))
            except DiskFullError:
                directory.storage.delete(url)


def _accepts_record(directory: DatasetDirectory, operation: str) -> bool:
    """Return whether `directory` is known to be one that `operation` may write to, before the command checks that."""
    if markers := directory.list_files(METADATA_DIRECTORY).keys() & set().union(*_MARKERS.values()):
        return not markers.isdisjoint(_MARKERS[operation])
    if _list_records(directory):  # of a first run that failed
        return True
    with suppress(OSError):
        return operation in ("build", "fetch") and not directory.is_remote and not os.listdir(directory.url)
    return False


def _delete_old_records(directory: DatasetDirectory, current: RunRecord) -> None:
    """Delete all but the last MAX_RECORDS. The last update and the last success are spared, for `runs --max-age`."""
    names, spared = _list_records(directory)[:-MAX_RECORDS], set()
    if not current.is_successful_update:
        records = _read_records(directory, names)
        spared.update([name for name, record in records.items() if record.operation in UPDATES][-1:])
        spared.update([name for name, record in records.items() if record.is_successful_update][-1:])
    for name in set(names) - spared:
        directory.storage.delete(directory.get_path(*RUNS, name))


def _list_records(directory: DatasetDirectory) -> list[str]:
    return sorted(filter(_RECORD_NAME.fullmatch, directory.list_files(*RUNS)))


def _read_records(directory: DatasetDirectory, names: Sequence[str]) -> dict[str, RunRecord]:
    records = directory.storage.map(partial(_read_record, directory), names, directory.is_remote)
    return {name: record for name, record in zip(names, records, strict=True) if record}


def _read_record(directory: DatasetDirectory, name: str) -> RunRecord | None:
    """Return None if the record was deleted after it was listed, or is corrupt."""
    try:
        return msgspec.json.decode(directory.storage.read(directory.get_path(*RUNS, name)), type=RunRecord)
    except NotFoundError, msgspec.DecodeError, UnicodeDecodeError:
        return None
