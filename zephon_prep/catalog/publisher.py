"""Publish new versions of the datasets in an output directory, and record the resulting state of its splits."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from zephon_prep.catalog.directory import DatasetDirectory, Directory, Head
from zephon_prep.catalog.lease import Lease
from zephon_prep.catalog.output import OutputState, get_directory, get_version_ids
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.splits import OutputVersion, Splits, store_splits
from zephon_prep.catalog.versions import check_chunks_exist, create_note, get_history, is_same_dataset
from zephon_prep.errors import PrepError, StalePlanError, escape_control_characters
from zephon_prep.formats.litdata.index import FORMAT_VERSION
from zephon_prep.storage import local

log = logging.getLogger("zephon_prep")

MAX_PUBLISH_ATTEMPTS = 12  # each failed one means that another run has published
MAX_REPLANS = 2


def retry_until_published[Result](directory: Directory, attempt: Callable[[], Result | None]) -> Result:
    """Repeat `attempt` while it loses the conditional write, and so returns None, or raises StalePlanError.

    An attempt must read the published state before it lists the sources, so that a listing never replaces a later one.
    """
    replan_count = 0
    for _ in range(MAX_PUBLISH_ATTEMPTS):
        try:
            if (result := attempt()) is not None:
                return result
        except StalePlanError as error:
            replan_count += 1
            if replan_count > MAX_REPLANS:
                raise
            log.warning("%s Planning again.", escape_control_characters(str(error).partition(" Run again")[0]))
    raise PrepError(f"other runs keep publishing to {directory}. Run again when they are done.")


class Publisher(ExitStack):
    """Holds the leases of one command until the end of its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.published: list[str] = []  # splits
        self._leases: dict[str, Lease] = {}

    def acquire_lease(self, directory: DatasetDirectory) -> None:
        is_first = directory.url not in self._leases
        if is_first:
            self._leases[directory.url] = self.enter_context(Lease(directory, "writer"))
        self._leases[directory.url].acquire()
        if is_first and not directory.is_remote:
            local.delete_partial_files(directory.url)

    def publish(
        self,
        state: OutputState,
        versions: dict[str, Version],
        record: Splits | None,
        *,
        prepare: Callable[[str], None] = lambda split: None,
        restores: int | None = None,
    ) -> int | None:
        """Publish `versions` over `state`. Return the output's version number, or None if another run published first.

        An unchanged entry of `versions` is replaced by the current version, and a split that `versions` lacks is
        removed. `prepare` stores the further files of a split, under its lease.
        """
        changed = select_changed(state, versions)
        versions |= {name: state.heads[name].version for name in versions.keys() - changed.keys()}
        changed |= {name: _create_tombstone(state.heads[name]) for name in state.current.keys() - versions.keys()}
        stored_record = state.stored_record
        if record:
            # The rule and the names are stored first, so that an interrupted run cannot be continued under others.
            record = replace(
                record, removed=sorted(state.heads.keys() - versions.keys()), versions=state.list_versions()
            )
            if changed and not (stored_record := store_splits(state.root, record, stored_record)):
                return None
        for name, version in reversed(changed.items()):  # the main split last
            directory = get_directory(state.root, name)
            self.acquire_lease(directory)
            check_chunks_exist(directory, version)
            if not version.removed:
                prepare(name)
            version.format, version.with_all_splits = FORMAT_VERSION, record is not None
            if not directory.publish(version, state.heads.get(name)):
                return None
            self.published.append(name)
        if record is None:
            return versions[""].note.number
        last, version_ids = record.versions[-1] if record.versions else None, get_version_ids(versions)
        if last and last.version_ids == version_ids:
            return last.number
        latest = OutputVersion(last.number + 1 if last else 1, time.time(), version_ids, record.rule, restores)
        is_stored = store_splits(state.root, replace(record, versions=[*record.versions, latest]), stored_record)
        return latest.number if is_stored else None


def select_changed(state: OutputState, versions: dict[str, Version]) -> dict[str, Version]:
    return {
        name: version
        for name, version in versions.items()
        if not ((head := state.heads.get(name)) and is_same_dataset(head.version, version) and head.is_intact())
    }


def _create_tombstone(head: Head) -> Version:
    note, history = create_note(head, []), get_history(head)
    return replace(head.version, note=note, history=history, receipts=[], held=False, removed=True)
