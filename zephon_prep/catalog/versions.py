"""Derive and compare version records."""

import time
from collections.abc import Iterable, Mapping, Sequence

from zephon_prep.catalog.directory import METADATA_DIRECTORY, DatasetDirectory, Head
from zephon_prep.catalog.records import Receipt, Version, VersionNote, compute_digest
from zephon_prep.errors import StalePlanError, format_list


def get_history(head: Head | None) -> list[VersionNote]:
    """Return the history of the version that follows `head`."""
    return [*head.version.history, head.version.note] if head else []


def create_note(head: Head | None, receipts: Sequence[Receipt]) -> VersionNote:
    """Return the note of the version that follows `head` and consists of `receipts`."""
    sources = {part.location: part.identity for receipt in receipts for part in receipt.parts}
    previous_sources = head.version.sources if head else {}
    previous_outputs = {receipt.key: _get_outputs(receipt) for receipt in (head.version.receipts if head else ())}
    changed = {
        location for location, identity in sources.items() if previous_sources.get(location, identity) != identity
    }
    for receipt in receipts:  # a source can change and keep its identity
        if previous_outputs.get(receipt.key) not in (None, _get_outputs(receipt)):
            changed.update(part.location for part in receipt.parts)
    return VersionNote(
        number=head.version.note.number + 1 if head else 1,
        id="",
        created=time.time(),
        rows=sum(receipt.rows for receipt in receipts),
        chunks=sum(len(receipt.chunks) for receipt in receipts),
        sources=len(sources),
        sources_added=len(sources.keys() - previous_sources.keys()),
        sources_changed=len(changed),
        sources_removed=len(previous_sources.keys() - sources.keys()),
    )


def is_same_dataset(first: Version, second: Version) -> bool:
    """Compare two versions, ignoring identities: a source that was only touched makes no new version."""

    def get_contents(version: Version) -> object:
        settings = (version.recipe, version.job, version.held, version.val_shards, version.generation, version.removed)
        receipts = version.receipts
        parts = [
            (part.location, part.rows, part.rejects, part.removed) for receipt in receipts for part in receipt.parts
        ]
        files = [chunk.filename for chunk in version.chunks], [file for receipt in receipts for file in receipt.files]
        return settings, version.schema, version.config.get("tokens"), files, parts

    return get_contents(first) == get_contents(second)


def get_rejects_path(directory: DatasetDirectory, version: Version) -> str | None:
    parts = (part for receipt in version.receipts for part in receipt.parts)
    rejects = [(part.location, part.start, part.rejects) for part in parts if part.rejects]
    return directory.get_path(METADATA_DIRECTORY, "rejects", f"{compute_digest(rejects)}.jsonl") if rejects else None


def find_missing_chunks(receipts: Iterable[Receipt], sizes: Mapping[str, int | None]) -> list[str]:
    """Return the names of the chunks that are absent from `sizes`, or have another size there."""
    chunks = (chunk for receipt in receipts for chunk in receipt.chunks)
    return [
        chunk.filename
        for chunk in chunks
        if all(sizes.get(name) != size for name, size in chunk.get_file_sizes().items())
    ]


def check_chunks_exist(directory: DatasetDirectory, version: Version) -> None:
    if missing := find_missing_chunks(version.receipts, directory.list_sizes()):
        raise StalePlanError(f"chunks are missing from {directory}, or have the wrong size:{format_list(missing)}")


def _get_outputs(receipt: Receipt) -> object:
    return receipt.chunks, receipt.spills, receipt.files
