"""Mutual exclusion of writers and gc: each stores a lease with a heartbeat, and then looks for the other's.

A grace period alone would not do, since a build may reuse an old chunk just as gc deletes it. The holder of an expired
lease may only be paused, so gc fences it first: it changes index.json, which makes the holder's conditional write fail.
"""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Literal, Self

from zephon_prep.catalog.directory import METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.catalog.heartbeat import EXPIRY_SECONDS, Heartbeat, create_process_token, is_process_running
from zephon_prep.catalog.runs import begin_current_run
from zephon_prep.errors import PrepError, ShardError
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.storage import Entry
from zephon_prep.storage.local import DiskFullError

log = logging.getLogger("zephon_prep")

LEASES = (METADATA_DIRECTORY, "active")
FENCE_TIMEOUT_SECONDS = 5.0  # for a local index.json, whose lock a paused writer may hold

type Role = Literal["writer", "gc"]


class WriterActiveError(PrepError):
    def __init__(self, directory: DatasetDirectory) -> None:
        super().__init__(f"a build is running in {directory}, so nothing was deleted. Run gc again when it is done.")


class Lease:
    """A lease on a directory. Nothing is stored before the first `acquire`, so a run without changes takes none."""

    def __init__(self, directory: DatasetDirectory, role: Role) -> None:
        self._directory, self._role = directory, role
        self._url: str | None = None
        self._lock, self._heartbeat = threading.Lock(), Heartbeat(self._renew)
        self._last_renewal: float | None = None
        self._longest_gap = 0.0
        self._expired: list[Entry] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._heartbeat.stop()
        self._delete(self._url)

    def acquire(self) -> None:
        """As a writer, wait for gc to finish. As gc, raise WriterActiveError if a writer is active.

        A writer's first call raises PrepError if the output does not support the conditional write that publishes.
        """
        if self._role == "writer" and self._url is None:
            self._directory.storage.check_conditional_writes(self._create_url("probe"))  # gc deletes one left by a kill
        with self._lock:
            # Always a new name: gc may be about to delete the previous lease as expired.
            previous, self._url = self._url, self._create_url(self._role)
        self._renew()
        self._delete(previous)
        self._heartbeat.start()
        begin_current_run()
        if not (conflicts := self._find_conflicting_leases()):
            return
        if self._role == "gc":
            raise WriterActiveError(self._directory)
        log.warning("waiting for gc to finish; its lease is %s", conflicts[0].location)
        while self._find_conflicting_leases():
            time.sleep(0.25)

    def fence_expired_writers(self) -> None:
        """Ensure that no writer whose lease has expired can still publish, and delete the expired leases. For gc."""
        directory = self._directory
        if any(_get_role(lease) == "writer" and is_process_running(lease.url) is not False for lease in self._expired):
            if not directory.is_remote:
                storage = replace(directory.storage, retries=0, timeout=FENCE_TIMEOUT_SECONDS)
                directory = replace(directory, storage=storage)
            try:
                is_fenced = _fence_writers(directory)
            except ShardError as error:
                raise PrepError(f"{WriterActiveError(directory)} ({error})") from None
            if not is_fenced:
                raise WriterActiveError(directory)
        for lease in self._expired:
            directory.storage.delete(lease.url)

    def check(self) -> None:
        """Raise PrepError if others may have treated this lease as expired. For gc, before each deletion."""
        gap, limit = max(self._longest_gap, time.time() - (self._last_renewal or 0)), EXPIRY_SECONDS / 2
        if gap > limit:
            raise PrepError(f"gc's lease expired: no heartbeat for {gap:.0f} s (limit {limit:.0f} s). Run gc again.")

    def _create_url(self, prefix: str) -> str:
        return self._directory.get_path(*LEASES, f"{prefix}-{create_process_token()}")

    def _renew(self) -> None:
        with self._lock:
            assert self._url
            started = time.time()
            self._directory.storage.put(self._url, b"")  # empty, so that gc can run on a full disk
            self._longest_gap = max(self._longest_gap, time.time() - (self._last_renewal or started))
            self._last_renewal = started

    def _delete(self, url: str | None) -> None:
        if url:
            with suppress(PrepError):  # a lease that remains will expire
                self._directory.storage.delete(url)

    def _find_conflicting_leases(self) -> list[Entry]:
        leases = self._directory.storage.list_files(self._directory.get_path(*LEASES))
        now = max((lease.modified or 0 for lease in leases), default=0)  # the store's clock, through our own lease
        self._expired = [lease for lease in leases if _is_expired(lease, now)]
        opposite_role = "gc" if self._role == "writer" else "writer"
        return [lease for lease in leases if _get_role(lease) == opposite_role and lease not in self._expired]


def _fence_writers(directory: DatasetDirectory) -> bool:
    try:
        return directory.fence_writers()
    except DiskFullError:  # a local swap of equal content changes only the file's tag, which needs no space
        url = directory.get_path(INDEX_NAME)
        index = directory.storage.read_snapshot(url)
        return index is not None and directory.storage.compare_and_swap(url, index.data, index)


def _get_role(lease: Entry) -> str:
    return lease.url.rpartition("/")[2].partition("-")[0]


def _is_expired(lease: Entry, now: float) -> bool:
    is_running = is_process_running(lease.url)
    if is_running and _get_role(lease) == "gc":
        return False  # a deletion cannot be fenced
    return is_running is False or (lease.modified is not None and now - lease.modified > EXPIRY_SECONDS)
