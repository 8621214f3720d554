"""The output directory of `fetch`. Its manifest maps each source to a file name and the expected content.

A name is reserved before its file is written, so `fetch` did not write a file that the manifest lacks.
"""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from zephon_prep.catalog.directory import CHUNK_NAME, METADATA_DIRECTORY, Directory
from zephon_prep.catalog.splits import SPLITS_NAME
from zephon_prep.errors import PrepError
from zephon_prep.formats.litdata.index import INDEX_NAME
from zephon_prep.storage import Entry, Snapshot, urls


class FetchedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    listed_by: str = ""  # a digest of the sources that last named it
    identity: str = ""  # of the source; empty until the file is written
    size: int = 0
    crc32: int = 0
    change_token: str = msgspec.field(default="", name="stamp")  # while it matches, the checksum is not verified
    source_ctime_ns: int = 0  # of a local source

    def matches(self, source: Entry) -> bool:
        """Return whether `source` is unchanged since it was copied. A checksum takes precedence over the ctime."""
        return self.identity == source.identity and (bool(source.sha256) or self.source_ctime_ns == source.ctime_ns)


Manifest = dict[str, FetchedFile]  # by source location


class _LitdataIndexProbe(msgspec.Struct):
    chunks: msgspec.Raw = msgspec.Raw()


class FetchDirectory(Directory):
    def list_copies(self, names: Iterable[str]) -> dict[str, Entry]:
        """List the directories of `names`. Raise PrepError if they contain a complete or partial litData dataset."""
        prefix_length = len(self.url.rstrip("/")) + 1
        parents = {urls.get_parent(self.get_path(name)) for name in names}
        directories = list({self.url, self.get_path(METADATA_DIRECTORY), *parents})
        listings = self.storage.map(self.storage.list_files, directories, self.is_remote)
        files = {entry.url[prefix_length:]: entry for listing in listings for entry in listing}
        for name, entry in files.items():
            basename = name.rpartition("/")[2]
            is_built = CHUNK_NAME.fullmatch(basename) or name == f"{METADATA_DIRECTORY}/{SPLITS_NAME}"
            if is_built or (basename == INDEX_NAME and self._lists_chunks(entry)):
                raise PrepError(f"{self} has a built dataset ({name}). It was left untouched. Use another directory.")
        return files

    def get_change_token(self, file: Entry) -> str:
        """Return a value that changes with `file`. It uses the ctime, which unlike the mtime cannot be set back."""
        return file.tag if self.is_remote else f"{file.tag}:{file.ctime_ns}"

    def read_manifest(self) -> Manifest:
        return self._decode_manifest(self.storage.read_snapshot(self._manifest_url))

    def update_manifest(self, get_changes: Callable[[Manifest], Mapping[str, FetchedFile | None]]) -> Manifest:
        """Apply changes to the latest manifest by compare-and-swap. A value of None removes the entry."""
        while True:
            snapshot = self.storage.read_snapshot(self._manifest_url)
            previous = self._decode_manifest(snapshot)
            updated = {location: copy for location, copy in {**previous, **get_changes(previous)}.items() if copy}
            if updated == previous or self.storage.compare_and_swap(
                self._manifest_url, msgspec.json.encode(updated), snapshot
            ):
                return updated

    @property
    def _manifest_url(self) -> str:
        return self.get_path(METADATA_DIRECTORY, "fetched.json")

    def _decode_manifest(self, stored: Snapshot | None) -> Manifest:
        try:
            manifest = msgspec.json.decode(stored.data, type=Manifest) if stored else {}
            if not any(segment in ("", "..") for copy in manifest.values() for segment in copy.name.split("/")):
                return manifest
        except msgspec.DecodeError:
            pass
        raise PrepError(f"{urls.redact_url(self._manifest_url)} is corrupt. Restore it, or fetch into a new directory.")

    def _lists_chunks(self, index: Entry) -> bool:
        try:
            return bool(msgspec.json.decode(self.storage.read(index.url), type=_LitdataIndexProbe).chunks)
        except msgspec.DecodeError:
            return False
