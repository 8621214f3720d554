"""The published state of an output directory: one dataset, or a set of splits with versions of its own."""

from dataclasses import dataclass
from typing import Self

from zephon_prep.catalog.directory import DatasetDirectory, Head
from zephon_prep.catalog.records import Version
from zephon_prep.catalog.splits import OutputVersion, Splits, read_splits
from zephon_prep.storage import Snapshot


@dataclass(frozen=True)
class OutputState:
    root: DatasetDirectory
    record: Splits | None
    stored_record: Snapshot | None
    heads: dict[str, Head]  # by split, the main one first and removed ones last; "" is a dataset in `root` itself

    @classmethod
    def read(cls, root: DatasetDirectory) -> Self:
        record, stored_record = read_splits(root)
        names = [*record.splits, *record.removed] if record else [""]
        heads = {name: head for name in names if (head := get_directory(root, name).read_head())}
        return cls(root, record, stored_record, heads)

    @classmethod
    def read_published(cls, root: DatasetDirectory) -> Self:
        """Read the state, and raise PrepError if `root` contains no dataset that `build` published."""
        if not read_splits(root)[0]:
            return cls(root, None, None, {"": root.read_published_head()})
        state = cls.read(root)
        if not state.heads:
            root.read_published_head()
        return state

    @property
    def current(self) -> dict[str, Version]:
        return {name: head.version for name, head in self.heads.items() if not head.version.removed}

    @property
    def number(self) -> int | None:
        """The current version number of the whole output."""
        if self.record:
            return next((version.number for version in reversed(self.list_versions())), None)
        return self.heads[""].version.note.number if self.heads else None

    def list_versions(self) -> list[OutputVersion]:
        """Return every version of a set of splits, oldest first. A split that was updated alone adds one."""
        if self.record is None:
            return []
        versions, current = self.record.versions or self._derive_versions(self.record), self.current
        last = versions[-1].version_ids if versions else {}
        unrecorded = [version for name, version in current.items() if last.get(name) != version.note.id]
        # An interrupted update of all splits is not a version. The next run completes it.
        if not versions or not unrecorded or any(version.with_all_splits for version in unrecorded):
            return versions
        created, version_ids = max(version.note.created for version in unrecorded), get_version_ids(current)
        return [*versions, OutputVersion(versions[-1].number + 1, created, version_ids, self.record.rule)]

    def list_kept_versions(self) -> list[OutputVersion]:
        """Return the versions of a set of splits of which gc has deleted no part."""
        kept = {
            (name, note.id)
            for name, head in self.heads.items()
            for note in get_directory(self.root, name).list_kept_versions(head.version)
        }
        return [version for version in self.list_versions() if version.version_ids.items() <= kept]

    def _derive_versions(self, record: Splits) -> list[OutputVersion]:
        """Derive the versions that format 1 did not record, from the creation times of the main split's versions."""
        notes = {name: [*version.history, version.note] for name, version in self.current.items()}
        versions = []
        for main in notes.get(record.splits[0], ()):
            version_ids = {name: note.id for name in notes for note in notes[name] if note.created <= main.created}
            versions.append(OutputVersion(main.number, main.created, version_ids, record.rule, main.restores))
        return versions


def get_directory(root: DatasetDirectory, split: str) -> DatasetDirectory:
    return DatasetDirectory(root.get_path(split), root.storage) if split else root


def get_version_ids(versions: dict[str, Version]) -> dict[str, str]:
    return {name: version.note.id for name, version in versions.items()}
