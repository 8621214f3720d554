"""Recreate a lost litData index: a built dataset's from `_prep/`, and litdata's from its chunks' metadata."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from zephon_prep.catalog.directory import LATEST, METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.catalog.records import Version, VersionNote
from zephon_prep.catalog.versions import find_missing_chunks
from zephon_prep.errors import (
    NotFoundError,
    PrepError,
    ShardError,
    UsageError,
    format_count,
    format_list,
    quote_name,
    raise_failures,
)
from zephon_prep.formats.litdata.arrow_format import read_chunk_metadata
from zephon_prep.formats.litdata.index import create_arrow_config
from zephon_prep.operations.index.metadata_tasks import read_metadata
from zephon_prep.options.maintenance import IndexOptions
from zephon_prep.storage import Entry

ANY_CHUNK_NAME = re.compile(r"chunk-.*\.bin")
_LITDATA_CHUNK = re.compile(r"chunk-(\d+)-(\d+)(?:\.[^.]+)?\.bin")


def find_last_published(directory: DatasetDirectory, options: IndexOptions) -> tuple[Version, list[str]]:
    """Return the version to restore, and warnings.

    A version's record is stored before the swap, so one that lost a race or was killed leaves a record too. Only
    two things show that a version was published: a later one names it as its parent, or `_prep/latest` names it.
    """
    names = directory.list_files(METADATA_DIRECTORY, "versions")
    version_ids = {name.removesuffix(".json.zst") for name in names if name.endswith(".json.zst")}
    if options.restore:
        if options.restore not in version_ids:
            raise UsageError(f"{directory} has no version with the id {quote_name(options.restore)}.")
        return directory.read_version(options.restore), []
    published: set[str] = set()
    with suppress(NotFoundError):
        published = {directory.storage.read(directory.get_path(*LATEST)).decode(errors="replace")} & version_ids
    notes: dict[str, VersionNote] = {}
    for version_id in [*published, *sorted(version_ids)]:
        if version_id not in notes:
            version = directory.read_version(version_id)
            notes |= {note.id: note for note in [*version.history, version.note]}
            published.update(note.id for note in version.history)
    last = max((notes[version_id] for version_id in published), key=lambda note: note.number, default=None)
    unconfirmed = [
        f"{note.id}: version {note.number}, {format_count(note.rows, 'row')}, {time.ctime(note.created)}"
        for note in sorted(notes.values(), key=lambda note: note.created)
        if note.number > (last.number if last else 0)
    ]
    advice = "these versions were prepared, but may not have been published. To restore one, pass --restore ID:"
    if last is None:
        raise PrepError(
            f"{directory} has chunks, but {METADATA_DIRECTORY}/versions/ has no published version to give their order. "
            f"Restore {METADATA_DIRECTORY}/ from a copy, or run the build again."
            + (f" Or: {advice}{format_list(unconfirmed)}" if unconfirmed else "")
        )
    return directory.read_version(last.id), [advice + format_list(unconfirmed)] if unconfirmed else []


def check_chunks_present(version: Version, files: Mapping[str, Entry], directory: DatasetDirectory) -> None:
    if missing := find_missing_chunks(version.receipts, {name: entry.size for name, entry in files.items()}):
        raise PrepError(
            f"version {version.note.number} of {directory} needs chunks that are missing or have the wrong size. "
            "Restore them, or pass --allow-removed and then run `zephon-prep verify --repair`:" + format_list(missing)
        )


def sort_litdata_chunks(files: Mapping[str, Entry], options: IndexOptions) -> list[str]:
    """Return the chunk names in litdata's order: by writer, then by each writer's chunk number from 0."""
    positions = {}
    for name in filter(ANY_CHUNK_NAME.fullmatch, files):
        if not (match := _LITDATA_CHUNK.fullmatch(name)):
            raise PrepError(f"the name of {files[name].location} does not give its position in the dataset.")
        positions[name] = (int(match[1]), int(match[2]))
    present = set(positions.values())
    if len(present) < len(positions):
        raise PrepError("these chunks come from more than one write: some share a number. Remove the stale ones.")
    missing = [
        f"chunk-{writer}-{index - 1}"
        for writer, index in sorted(present)
        if index and (writer, index - 1) not in present
    ]
    if missing and not options.allow_removed:
        raise PrepError("chunks are missing. Restore them, or pass --allow-removed:" + format_list(missing))
    return sorted(positions, key=positions.__getitem__)


def create_index_from_chunks(entries: Mapping[str, Entry], options: IndexOptions) -> tuple[bytes, int]:
    """Return the encoded index and its row count."""
    outcomes = dict(read_metadata(read_chunk_metadata, list(entries.values()), options, reads_whole_file=False))
    raise_failures([error for entry in entries.values() if isinstance(error := outcomes[entry], ShardError)])
    chunks = {name: chunk for name, entry in entries.items() if not isinstance(chunk := outcomes[entry], ShardError)}
    fields = list(dict.fromkeys(field for chunk in chunks.values() for field in chunk.field_names))
    max_size = max(entry.size or 0 for entry in entries.values())
    index = {
        "chunks": [
            {"chunk_bytes": entries[name].size, "chunk_size": chunk.row_count, "dim": None, "filename": name}
            for name, chunk in chunks.items()
        ],
        "config": create_arrow_config(fields, max_size, any(chunk.is_compressed for chunk in chunks.values())),
        "updated_at": str(time.time()),
    }
    return msgspec.json.encode(index), sum(chunk.row_count for chunk in chunks.values())
