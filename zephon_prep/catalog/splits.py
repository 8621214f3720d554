"""The record of an output directory with splits: their names, their versions, and the rule that assigns rows."""

import msgspec

from zephon_prep.catalog.directory import METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.errors import PrepError
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.storage import Snapshot, urls

SPLITS_NAME = "splits.json"
TRAIN, VAL = "train", "val"


class OutputVersion(msgspec.Struct, omit_defaults=True):
    """One state of all the splits."""

    number: int
    created: float
    version_ids: dict[str, str]  # by split
    rule: str = ""
    restores: int | None = None


class Splits(msgspec.Struct, omit_defaults=True):
    splits: list[str]  # the main one first
    rule: str = ""  # the flags that hold out `val`
    val_shards: dict[str, str] = {}  # location: name
    removed: list[str] = []
    versions: list[OutputVersion] = []  # oldest first


def read_splits(root: DatasetDirectory) -> tuple[Splits | None, Snapshot | None]:
    url = root.get_path(METADATA_DIRECTORY, SPLITS_NAME)
    stored = root.storage.read_snapshot(url)
    if stored is None:
        return None, None
    try:
        record = msgspec.json.decode(stored.data, type=Splits)
    except msgspec.DecodeError:
        record = None
    if record is None or not all(map(is_valid_split_name, record.splits + record.removed)):
        raise PrepError(f"{urls.redact_url(url)} is corrupt. Restore it from a copy, or build into a new directory.")
    return record, stored


def store_splits(root: DatasetDirectory, record: Splits, expected: Snapshot | None) -> Snapshot | None:
    """Return the stored record, or None if another run has changed it since `expected` was read."""
    url, data = root.get_path(METADATA_DIRECTORY, SPLITS_NAME), msgspec.json.encode(record)
    if expected is not None and expected.data == data:
        return expected
    stored = root.storage.read_snapshot(url) if root.storage.compare_and_swap(url, data, expected) else None
    return stored if stored and stored.data == data else None


def is_valid_split_name(name: str) -> bool:
    return name not in ("", INDEX_NAME) and "/" not in name and not name.startswith(("_", "."))


def list_splits(root: DatasetDirectory) -> list[str]:
    """Return the names of the splits, the main one first. A dataset without splits has the one name ""."""
    record, _ = read_splits(root)
    return record.splits if record else [""]
