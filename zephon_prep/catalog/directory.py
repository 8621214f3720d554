"""A built dataset's directory. Everything in it is immutable except index.json, which is swapped conditionally."""

import hashlib
import re
import time
import uuid
from collections.abc import Collection, Sequence
from compression import zstd
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from zephon_prep.catalog.accounting import count_rows
from zephon_prep.catalog.records import Receipt, Version, VersionNote, compute_digest
from zephon_prep.errors import NotFoundError, PrepError
from zephon_prep.formats.litdata.index import (
    CHECKSUM_KEY,
    FORMAT_VERSION,
    INDEX_NAME,
    IndexMetadata,
    encode_index,
    has_valid_checksum,
    read_index_metadata,
)
from zephon_prep.formats.registry import parse_shard_name
from zephon_prep.storage import Entry, Snapshot, Storage, urls

METADATA_DIRECTORY = "_prep"
LATEST = (METADATA_DIRECTORY, "latest")
SCRATCH = (METADATA_DIRECTORY, "shuffle")
HELD_OUT = (METADATA_DIRECTORY, "held-out")
FILES = (METADATA_DIRECTORY, "files")
CHUNK_NAME = re.compile(r"chunk-[0-9a-f]{32}(\.zstd)?\.bin")
_FOREIGN_FILE_NAME = re.compile(r".*\.(bin|mds|arrow|tar|index\.json)(\.zstd?)?", re.I | re.S)


class ForeignDatasetError(PrepError):
    """The directory contains raw shards, or another tool's dataset."""


@dataclass(frozen=True)
class Head:
    """The published index, as it was read, and the version that it names."""

    index: Snapshot
    version: Version

    def is_intact(self) -> bool:
        """Return whether the index matches its version record. A format 1 index may lack a checksum."""
        actual, expected = map(msgspec.json.decode, (self.index.data, encode_version_index(self.version, 0)))
        needs_checksum = self.version.format > 1 or CHECKSUM_KEY in actual
        actual["zephon_prep"].pop("fence", None)
        is_equal = all(actual.get(key) == expected.get(key) for key in ("zephon_prep", "config", "chunks"))
        return is_equal and (not needs_checksum or has_valid_checksum(self.index.data))


@dataclass(frozen=True)
class Directory:
    url: str
    storage: Storage

    def __str__(self) -> str:
        return urls.redact_url(self.url)

    @property
    def is_remote(self) -> bool:
        return bool(urls.get_scheme(self.url))

    def get_path(self, *names: str) -> str:
        return urls.join(self.url, *names)


class DatasetDirectory(Directory):
    def list_sizes(self, *names: str) -> dict[str, int | None]:
        """Return the size of each file of `list_files`, by name."""
        return {name: entry.size for name, entry in self.list_files(*names).items()}

    def list_files(self, *names: str) -> dict[str, Entry]:
        """Return the files directly in the directory, or in a subdirectory, by name."""
        return {entry.url.rpartition("/")[2]: entry for entry in self.storage.list_files(self.get_path(*names))}

    def read_head(self) -> Head | None:
        """Return the head, or None if nothing is published. Raise PrepError if `build` did not write the index."""
        index = self.storage.read_snapshot(self.get_path(INDEX_NAME))
        if index is None:
            return None
        metadata = read_index_metadata(index.data)
        if metadata is None:
            if self.storage.read_snapshot(self.get_path(*LATEST)):
                raise PrepError(f"{self}/{INDEX_NAME} is corrupt. Restore it with `zephon-prep index {self} --force`.")
            raise self._create_foreign_error(INDEX_NAME)
        if metadata.format > FORMAT_VERSION:
            raise PrepError(f"{self} has format {metadata.format}, from a later zephon-prep. Upgrade to work on it.")
        return Head(index, self.read_version(metadata.version_id))

    def read_published_head(self) -> Head:
        """Return the head. Raise PrepError unless the directory contains a dataset that `build` published."""
        try:
            head = self.read_head()
        except ForeignDatasetError:
            raise ForeignDatasetError(
                f"this command needs a dataset that `zephon-prep build` wrote, and {self} is not one. Try `inspect`."
            ) from None
        if head is None:
            raise PrepError(
                f"{self} has no published dataset. Check the path, and that its `build` succeeded. "
                "If its index.json was lost, run `zephon-prep index` on it."
            )
        return head

    def reject_foreign_files(self, names: Collection[str]) -> None:
        """Raise ForeignDatasetError if `names`, in a directory without an index, include another tool's data."""
        for name in names:
            is_own = name == INDEX_NAME or CHUNK_NAME.fullmatch(name)
            if not is_own and (parse_shard_name(name) or _FOREIGN_FILE_NAME.fullmatch(name)):
                raise self._create_foreign_error(name)

    def get_version_path(self, version_id: str) -> str:
        return self.get_path(METADATA_DIRECTORY, "versions", f"{version_id}.json.zst")

    def list_kept_versions(self, current: Version) -> list[VersionNote]:
        """Return `current` and those of its ancestors that gc has not deleted, oldest first."""
        stored = {entry.url for entry in self.storage.list_files(self.get_path(METADATA_DIRECTORY, "versions"))}
        return [note for note in [*current.history, current.note] if self.get_version_path(note.id) in stored]

    def read_version(self, version_id: str) -> Version:
        url = self.get_version_path(version_id)
        try:
            data = self.storage.read(url)
        except NotFoundError:
            data = None
        if data is None or _compute_version_id(data) != version_id:
            raise PrepError(
                f"{urls.redact_url(url)} is {'missing' if data is None else 'corrupt'}. "
                f"Restore {METADATA_DIRECTORY}/ from a copy of the dataset, or build into a new directory."
            )
        version = msgspec.json.decode(zstd.decompress(data), type=Version)
        version.note.id = version_id
        return version

    def publish(self, version: Version, expected: Head | None) -> bool:
        """Publish `version`. Return False if another version was published since `expected` was read."""
        version.note.id, version.note.totals = "", count_rows([version])
        version.note.settings_digest = compute_digest(version.recipe, version.job, version.generation)
        data = zstd.compress(msgspec.json.encode(version))
        version.note.id = _compute_version_id(data)
        self.storage.put(self.get_version_path(version.note.id), data)
        index = encode_version_index(version, time.time())
        if self.storage.compare_and_swap(self.get_path(INDEX_NAME), index, expected.index if expected else None):
            self.record_latest_version(version)
            return True
        # A write whose response was lost may have succeeded, and a later version may already follow it.
        head = self.read_head()
        return head is not None and version.note.id in {note.id for note in [*head.version.history, head.version.note]}

    def fence_writers(self) -> bool:
        """Change index.json, but not its version, so that no earlier `Head` can be published over.

        Returns False if a writer published first.
        """
        head = self.read_head()
        assert head is not None
        updated_at = msgspec.json.decode(head.index.data).get("updated_at", time.time())
        index = encode_version_index(head.version, updated_at, uuid.uuid4().hex)
        return self.storage.compare_and_swap(self.get_path(INDEX_NAME), index, head.index)

    def record_latest_version(self, version: Version) -> None:
        """Record that `version` was published and not only prepared, for recovery of a lost index.json."""
        with suppress(PrepError):  # the version is published either way
            self.storage.put(self.get_path(*LATEST), version.note.id.encode())

    def read_receipts(self, keys: Sequence[str]) -> dict[str, Receipt]:
        """Return the receipts of `keys` that are stored and readable, by key."""
        receipts = self.storage.map(self._read_receipt, keys, self.is_remote)
        return {receipt.key: receipt for receipt in receipts if receipt}

    def store_receipt(self, receipt: Receipt) -> None:
        """Store a receipt after its chunks. Every attempt's receipt is valid, so the last write may win."""
        self.storage.put(self.get_receipt_path(receipt.key), msgspec.json.encode(receipt))

    def get_held_out_path(self, generation: int) -> str:
        return self.get_path(*HELD_OUT, f"{generation}.msgpack")

    def get_receipt_path(self, key: str) -> str:
        return self.get_path(METADATA_DIRECTORY, "receipts", f"{key}.json")

    def _read_receipt(self, key: str) -> Receipt | None:
        try:
            return msgspec.json.decode(self.storage.read(self.get_receipt_path(key)), type=Receipt)
        except NotFoundError, msgspec.DecodeError:
            return None

    def _create_foreign_error(self, name: str) -> ForeignDatasetError:
        return ForeignDatasetError(
            f"{self} contains a dataset that `zephon-prep build` did not write ({name}). "
            "It was left untouched. Choose another directory."
        )


def encode_version_index(version: Version, updated_at: float | str, fence: str = "") -> bytes:
    note = version.note
    metadata = IndexMetadata(version.format, note.number, note.id, note.rows, version.schema, version.removed, fence)
    return encode_index(version.chunks, version.config, metadata, updated_at)


def _compute_version_id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
