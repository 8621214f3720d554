"""An export's output directory, and the order of writes that keeps a partial export from looking complete.

Object stores cannot rename a directory, so no set of files can appear at once. Instead, each split has a marker from
before the first change until after the last. It matches the split's patterns but is not valid in the format, so a
reader that knows nothing of the manifest fails.
"""

import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import msgspec

from zephon_prep.catalog.directory import METADATA_DIRECTORY, Directory
from zephon_prep.errors import PrepError, UsageError
from zephon_prep.operations.export.plan import DATA_DIRECTORY, DATA_FILE_NAME, ExportPlan
from zephon_prep.sources.dataset_card import CARD_NAME
from zephon_prep.storage import Snapshot, local

MANIFEST_NAME = f"{METADATA_DIRECTORY}/export.json"
MARKER_TEXT = b"This export is incomplete. To finish it, run `zephon-prep export` again.\n"
_CARD_TEXT = "The `configs` above name the splits. `zephon-prep export` replaces this file.\n"
_IGNORED_PATH = re.compile(r"(.*/)?(\.zephon-prep[^/]*|\.DS_Store|lost\+found)", re.S)


class ExportedSplit(msgspec.Struct):
    rows: int
    pattern: str
    files: dict[str, int]  # the size of each finished file, by relative path, in order


class ExportManifest(msgspec.Struct):
    id: str
    format: str
    dataset: str
    version: int
    complete: bool
    splits: dict[str, ExportedSplit]
    has_card: bool = False  # whether the export owns README.md

    @property
    def file_sizes(self) -> dict[str, int]:
        return {name: size for split in self.splits.values() for name, size in split.files.items()}


class ExportDirectory(Directory):
    def read_manifest(self) -> tuple[ExportManifest | None, Snapshot | None]:
        if (snapshot := self.storage.read_snapshot(self.get_path(MANIFEST_NAME))) is None:
            return None, None
        try:
            return msgspec.json.decode(snapshot.data, type=ExportManifest), snapshot
        except msgspec.DecodeError:
            raise PrepError(f"{self}/{MANIFEST_NAME} is corrupt. Delete the export, or choose another --out.") from None

    def replace_manifest(self, manifest: ExportManifest, expected: Snapshot | None) -> bool:
        """Return False if another run has written the manifest since `expected` was read."""
        data = msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"
        return self.storage.compare_and_swap(self.get_path(MANIFEST_NAME), data, expected)

    def check_ownership(self, export_id: str) -> Snapshot:
        """Return the stored manifest. Raises PrepError if it is no longer that of `export_id`."""
        manifest, snapshot = self.read_manifest()
        if not (manifest and snapshot and manifest.id == export_id):
            raise SupersededExportError(f"another export to {self} has started, so this one was stopped.")
        return snapshot

    def list_sizes(self) -> dict[str, int]:
        """Return the size of each file by relative path. A directory that no export has is listed with the size 0."""
        if not self.is_remote and os.path.isfile(self.url):
            raise UsageError(f"--out {self} is a file. Name a directory.")
        prefix, sizes = self.url.rstrip("/") + "/", dict[str, int]()

        def should_descend(url: str) -> bool:
            if not (is_own := url.removeprefix(prefix) in (DATA_DIRECTORY, METADATA_DIRECTORY)):
                sizes[url.removeprefix(prefix)] = 0
            return is_own

        entries = self.storage.list_files(self.url, should_descend)
        sizes |= {entry.url.removeprefix(prefix): entry.size or 0 for entry in entries}
        return {name: size for name, size in sizes.items() if not _IGNORED_PATH.fullmatch(name)}

    def check_replaceable(self, previous: ExportManifest | None, new: ExportManifest, names: Collection[str]) -> None:
        """Raise PrepError unless the directory, which has `names`, is empty or holds an earlier form of `new`."""
        foreign = set(names) - {MANIFEST_NAME}
        if previous:
            data_names = (name for name in names if name.startswith(f"{DATA_DIRECTORY}/"))
            foreign = {name for name in data_names if not DATA_FILE_NAME.fullmatch(name)}
            foreign |= {CARD_NAME} if CARD_NAME in names and new.has_card and not previous.has_card else set()
        if foreign:
            raise PrepError(
                f"{self} contains {min(foreign)}, which `zephon-prep export` did not write. "
                "It was left untouched. Choose an empty directory for --out."
            )
        if previous and previous.id != new.id and (previous.dataset, previous.format) != (new.dataset, new.format):
            raise PrepError(
                f"{self} holds the {previous.format} export of {previous.dataset}. "
                "It was left untouched. Delete it, or choose another directory for --out."
            )

    def write_markers(self, plan: ExportPlan, names: Collection[str]) -> list[str]:
        """Mark the splits of `plan` and those among the existing `names` as incomplete. Return the markers' names."""
        stems = {match["stem"] for match in map(DATA_FILE_NAME.fullmatch, names) if match}
        stems |= {split.stem for split in plan.splits}
        markers = [name for stem in sorted(stems) for name in plan.list_marker_names(stem)]
        self.storage.map(lambda name: self.storage.put(self.get_path(name), MARKER_TEXT), markers, self.is_remote)
        return markers

    def write_card(self, plan: ExportPlan) -> None:
        data_files = [{"split": split.name, "path": split.pattern} for split in plan.splits]
        configs = json.dumps([{"config_name": "default", "data_files": data_files}], ensure_ascii=False)
        self.storage.put(self.get_path(CARD_NAME), f"---\nconfigs: {configs}\n---\n{_CARD_TEXT}".encode())

    def delete_files(self, names: Iterable[str]) -> None:
        self.storage.map(self.storage.delete, [self.get_path(name) for name in names], self.is_remote)
        if not self.is_remote:
            local.delete_partial_files(self.get_path(DATA_DIRECTORY))

    @contextmanager
    def create_file(self, name: str, export_id: str) -> Iterator[IO[bytes]]:
        """Yield a file that is stored as `name` once it is complete, unless another export has started meanwhile."""
        url = self.get_path(name)
        if self.is_remote:
            with local.translate_write_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
                yield file
                self.check_ownership(export_id)
                file.flush()
                self.storage.upload(url, file)
        else:
            with local.open_atomic_file(url) as local_file:
                yield local_file
                self.check_ownership(export_id)
        try:
            self.check_ownership(export_id)
        except SupersededExportError:  # the other export may already have made its last listing
            self.storage.delete(url)
            raise


class SupersededExportError(PrepError):
    """The output directory now belongs to an export of another version, or with other options."""
