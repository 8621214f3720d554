"""`gc`: delete the chunks and records that no kept version needs."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from zephon_prep.catalog.directory import (
    CHUNK_NAME,
    FILES,
    HELD_OUT,
    METADATA_DIRECTORY,
    SCRATCH,
    DatasetDirectory,
)
from zephon_prep.catalog.lease import Lease
from zephon_prep.catalog.output import OutputState, get_directory
from zephon_prep.catalog.records import Receipt, VersionNote
from zephon_prep.catalog.runs import erase_errors
from zephon_prep.catalog.versions import get_rejects_path
from zephon_prep.operations.recording import RecordedCommand
from zephon_prep.operations.summary import Summary
from zephon_prep.options.maintenance import GcOptions
from zephon_prep.options.parsing import parse_options
from zephon_prep.storage import Entry, local

_RECORD_NAME = re.compile(r"[0-9a-f]{32}\.([a-z]+|json\.zst)")


class GcSummary(Summary, kw_only=True):
    operation = "gc"
    dry_run: bool
    versions_kept: int = 0
    chunks_deleted: int = 0
    bytes_freed: int = 0
    deleted: list[str] = []  # in a dry run, the files that would be deleted


def gc(path: str | os.PathLike[str] | None = None, **options: Any) -> GcSummary:
    """Delete unreferenced files, and all but the last `keep` versions if given. Raise PrepError while a build runs."""
    return _run_gc(parse_options(GcOptions, options, path=path))


@RecordedCommand("gc")
def _run_gc(options: GcOptions) -> GcSummary:
    summary = GcSummary(dry_run=options.dry_run)
    root = DatasetDirectory(options.path, options.create_storage())
    state = OutputState.read_published(root)  # rejects a foreign directory before a lease is stored in it
    with ExitStack() as stack:
        leases = {name: stack.enter_context(Lease(get_directory(root, name), "gc")) for name in state.heads}
        if not options.dry_run:
            for lease in leases.values():
                lease.acquire()
            for lease in leases.values():
                lease.fence_expired_writers()
            state = OutputState.read_published(root)  # no writer can change it from here on
        kept = {name: _select_kept_versions(state, name, options.keep) for name in leases}
        for name, lease in leases.items():
            directory = get_directory(root, name)
            for entries in _find_garbage(directory, kept[name], summary):
                summary.deleted += [entry.location for entry in entries]
                summary.bytes_freed += sum(entry.size or 0 for entry in entries)
                if not options.dry_run:
                    _delete_files(directory, lease, [entry.url for entry in entries])
            if not options.dry_run and not directory.is_remote:
                local.delete_partial_files(directory.url)
                for subdirectory, _, _ in os.walk(directory.get_path(METADATA_DIRECTORY)):
                    local.delete_partial_files(subdirectory)
        if options.keep and not options.dry_run:
            _erase_run_errors(state, kept, options.keep)
    return summary


def _erase_run_errors(state: OutputState, kept: dict[str, list[VersionNote]], keep: int) -> None:
    """Erase the messages that may quote a row that no kept version has."""
    cutoff = max((notes[0].created for notes in kept.values() if notes), default=0.0)
    if keep == 1 and any(version.job.get("drop") for version in state.current.values()):
        cutoff = math.inf  # dropped rows are still in the sources, so a later run may have quoted one too
    for name in {"", *kept}:
        erase_errors(get_directory(state.root, name), cutoff)


def _select_kept_versions(state: OutputState, split: str, keep: int | None) -> list[VersionNote]:
    current = state.heads[split].version
    notes = get_directory(state.root, split).list_kept_versions(current)
    if keep is None or state.record is None:
        return notes[-keep if keep else 0 :]
    version_ids = {current.note.id, *(version.version_ids.get(split) for version in state.list_versions()[-keep:])}
    return [note for note in notes if note.id in version_ids]


def _find_garbage(directory: DatasetDirectory, kept: list[VersionNote], summary: GcSummary) -> Iterator[list[Entry]]:
    """Yield records before the files that they name, so that a kill leaves no version with chunks missing."""
    summary.versions_kept += len(kept)
    needed: set[str | None] = set()
    for note in kept:
        version = directory.read_version(note.id)
        needed |= {directory.get_version_path(note.id), directory.get_held_out_path(version.generation)}
        needed.add(get_rejects_path(directory, version))
        needed |= {directory.get_path(*FILES, file.filename) for file in version.files}
        for receipt in version.receipts:
            needed |= {directory.get_receipt_path(receipt.key), *_list_outputs(directory, receipt)}

    def list_unneeded(pattern: re.Pattern[str], *subdirectory: str) -> list[Entry]:
        files = directory.list_files(*subdirectory)
        return [entry for name, entry in files.items() if entry.url not in needed and pattern.fullmatch(name)]

    # A source that was only touched has receipts that are in no version, although their outputs are.
    unlisted = list_unneeded(_RECORD_NAME, METADATA_DIRECTORY, "receipts")
    recent = [entry for entry in unlisted if kept and (entry.modified or 0) > kept[-1].created]
    keys = [entry.url.rpartition("/")[2].removesuffix(".json") for entry in recent]
    for key, receipt in directory.read_receipts(keys).items():
        is_exchange_pass = receipt.spills and not (receipt.parts or receipt.input_key)
        if not is_exchange_pass and needed.issuperset(_list_outputs(directory, receipt)):
            needed.add(directory.get_receipt_path(key))
    record_directories = [(METADATA_DIRECTORY, name) for name in ("versions", "receipts", "rejects")]
    for subdirectory in (*record_directories, SCRATCH, FILES):
        yield list_unneeded(_RECORD_NAME, *subdirectory)
    yield list_unneeded(re.compile(r"\d+\.msgpack"), *HELD_OUT)
    chunks = list_unneeded(CHUNK_NAME)
    summary.chunks_deleted += len(chunks)
    yield chunks


def _list_outputs(directory: DatasetDirectory, receipt: Receipt) -> list[str]:
    files = [directory.get_path(*FILES, file.filename) for file in receipt.files]
    return files + [directory.get_path(name) for chunk in receipt.chunks for name in chunk.get_file_sizes()]


def _delete_files(directory: DatasetDirectory, lease: Lease, locations: list[str]) -> None:
    def delete(url: str) -> None:
        lease.check()
        directory.storage.delete(url)

    directory.storage.map(delete, locations, directory.is_remote)
