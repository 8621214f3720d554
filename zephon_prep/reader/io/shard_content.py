"""A shard's verified bytes: read in place if they are local and uncompressed, else through the cache or by range."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter
from typing import BinaryIO, NamedTuple

import msgspec

from zephon_prep.errors import DataError, NotFoundError, PrepError, SourceChangedError, create_corruption_error
from zephon_prep.formats.checksums import find_mismatch, list_checkable_algorithms
from zephon_prep.formats.decoding import ByteSource
from zephon_prep.formats.jsonl.text import TextLayout, open_text
from zephon_prep.formats.listing import ShardInfo
from zephon_prep.reader.io import file_access
from zephon_prep.reader.io.cache import Cache, CachedFile
from zephon_prep.reader.io.file_access import make_byte_source, require_unmodified
from zephon_prep.reader.io.snapshot import DatasetSnapshot, read_index
from zephon_prep.storage import Entry, ShardFile, urls
from zephon_prep.storage.local import LocalFile, translate_write_errors

log = logging.getLogger("zephon_prep")

# What changes when a local file is written or replaced. Unlike mtime, ctime cannot be set back.
_get_file_version = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
DOWNLOAD_ATTEMPTS = 3
LARGE_ROW_BYTES = 32 << 10  # such rows cost more to copy than to handle individually


class ReadOptions(NamedTuple):
    """How shards are read. No option changes the order."""

    cache: Cache
    connections: Executor
    columns: tuple[str, ...] | None = None
    verify: bool = True
    use_leases: bool = False  # keep shards in the cache until they are released
    by_range: bool = False  # fetch only the requested part of a remote chunk, if that skips no checksum
    threads: int = 1  # for decoding


class ShardContent:
    """Holds no descriptor between reads, so any number can be open, and eviction at worst costs a download.

    A file that changes after it was listed is verified again if it has a checksum, and is an error otherwise.
    """

    def __init__(self, dataset: DatasetSnapshot, shard: ShardInfo, options: ReadOptions) -> None:
        self._dataset, self.shard, self.options = dataset, shard, options
        self.location = urls.redact_url(urls.join(dataset.url, shard.name))
        self._hashes, self._is_remote = shard.hashes or {}, dataset.is_remote
        self._algorithms = list_checkable_algorithms(self._hashes)
        self._remedy = "Restore it, or run `zephon-prep index` if the change was intended."
        if dataset.version:
            self._remedy = "Run `zephon-prep verify --repair`."
        self._verified_version: tuple[int, ...] | None = None
        self._mapping: ByteSource | None = None
        self.check_mapping: Callable[[], None] = lambda: None  # to be called directly before mapped rows are read
        self._entry = dataset.pinned.get(shard.name)
        self.by_range = self._is_remote and options.by_range and self.entry.ranges
        self._is_cached = not self.by_range and (self._is_remote or self._needs_decompression())
        self._enabled_algorithms = self._algorithms[:1] if options.verify and not self.by_range else []
        self.is_verified = bool(self._enabled_algorithms)
        self.key = hashlib.sha256(msgspec.json.encode([self._identify_content(), dataset.format])).hexdigest()
        self._cached_file = CachedFile(options.cache, self.key, self._get_cached_size(), options.use_leases)
        self.set_lease(options.use_leases)

    @property
    def entry(self) -> Entry:
        self._entry = self._entry or self._find_entry()
        return self._entry

    @contextmanager
    def open(self) -> Iterator[ShardFile]:
        try:
            with self._open_cached() if self._is_cached else self._open_in_place() as file:
                yield file
                if not (self._algorithms or self._is_cached or self._is_remote or file.closed):
                    require_unmodified(file)
            return
        except (NotFoundError, SourceChangedError) as error:
            failure = error
        self._find_entry()  # explains a deletion; outside the handler, since retries inspect an error's context
        raise failure

    @contextmanager
    def open_source(self) -> Iterator[ByteSource]:
        if self._mapping:
            self._mapping.check_mapping()
            yield self._mapping
            return
        with self.open() as file:
            self._mapping = self._mapping or self._map_tokens(file)
            source = self._mapping or make_byte_source(file, self.location)
            # Mapped again for each read, so that the pages are unmapped when the rows are freed.
            if not self._mapping and self.shard.row_size >= LARGE_ROW_BYTES and (mapped := self._map_file(file)):
                source, self.check_mapping = mapped._replace(fill=source.fill), mapped.check_mapping
            yield source

    def set_lease(self, is_leased: bool) -> None:
        if self._is_cached:
            self.options.cache.set_lease(self.key, is_leased)

    def _get_stored_names(self) -> list[str]:
        return [self.shard.name]

    def _get_cached_size(self) -> int:
        return self.shard.size

    def _needs_decompression(self) -> bool:
        return False

    def _find_entry(self) -> Entry:
        dataset, latest = self._dataset, None
        for name in self._get_stored_names():
            with suppress(NotFoundError):
                if entry := dataset.storage.stat(urls.join(dataset.url, name)):
                    return msgspec.structs.replace(entry, sha256=None)  # this class verifies, and may read only a part
        with suppress(PrepError):  # the index of a removed split raises
            latest = read_index(dataset.url, dataset.storage, None) if dataset.version else None
        if dataset.version and not (latest and any(shard.name == self.shard.name for shard in latest.shards)):
            raise NotFoundError(
                f"version {dataset.version} of {dataset.path} was removed by `zephon-prep gc` after it was opened: "
                f"{self.shard.name} no longer exists. Open the latest version, and raise gc's --keep so that it "
                "retains the versions in use."
            )
        raise NotFoundError(f"{self.location} is in the index but does not exist. {self._remedy}")

    def _identify_content(self) -> object:
        """A SHA-256 identifies the content at any location, and saves a request for each chunk that is cached."""
        if sha256 := self._hashes.get("sha256"):
            return sha256
        entry, dataset = self.entry, self._dataset
        # A size alone does not identify content, so such a copy serves only the Dataset that downloaded it.
        scope = dataset.fingerprint if entry.is_identified or self._algorithms else dataset.instance_id
        return [self.location, entry.identity, entry.ctime_ns, self._hashes, scope]

    def _map_file(self, file: ShardFile | BinaryIO) -> ByteSource | None:
        # A bound method would form a cycle with `_mapping`, and keep the file mapped until garbage collection.
        verify = None if self._is_cached else partial(_verify_again, self.location, self._hashes, self._remedy)
        return file_access.make_mapped_source(file, verify) if isinstance(file, LocalFile) else None

    def _map_tokens(self, file: ShardFile | BinaryIO) -> ByteSource | None:
        """Tokens need no decoding, so they are mapped instead of read."""
        return self._map_file(file) if self._dataset.block_size else None

    def _open_stored(self) -> ShardFile:
        return self._dataset.storage.open(self.entry, self.options.connections)

    def _open_in_place(self) -> ShardFile:
        file = self._open_stored()
        try:
            version = _get_file_version(os.fstat(file.fileno())) if isinstance(file, LocalFile) else ()
            if version != self._verified_version:
                self._verify(file, self._algorithms[:1] if self._is_replaced(file) else self._enabled_algorithms)
                self._verified_version = version
        except BaseException:
            file.close()
            raise
        return file

    def _is_replaced(self, file: ShardFile) -> bool:
        """Return whether a local file changed after it was listed. Raises if no checksum can match."""
        if isinstance(file, LocalFile):
            try:
                require_unmodified(file)
            except SourceChangedError:
                if not self._algorithms or os.fstat(file.fileno()).st_size != file.size:
                    raise
                return True
        return False

    def _open_cached(self) -> ShardFile:
        verify = partial(self._verify, algorithms=self._enabled_algorithms) if self._algorithms else None
        return self._cached_file.open(self._produce, verify)

    def _produce(self, destination: BinaryIO) -> None:
        for attempts_left in reversed(range(DOWNLOAD_ATTEMPTS if self._is_remote else 1)):
            try:
                self._fetch(destination)
                break
            except SourceChangedError:
                if not (attempts_left and self._algorithms):
                    raise
                self._entry = None  # the new version is acceptable if it has the recorded checksum
            except DataError as error:
                if not attempts_left:
                    raise
                log.warning("downloading again, in case the transfer caused the corruption: %s", error)

    def _fetch(self, destination: BinaryIO) -> None:
        """Write the cache's copy. It is verified even with verify=False, because other readers share it."""
        self._check_size(self.entry.size)
        with self._dataset.storage.download(self.entry, self.options.connections, destination) as download:
            download.wait_for_download()
            destination.truncate(download.size)
            if not self._algorithms:
                require_unmodified(download)
        self._verify(destination, self._algorithms)

    def _decompress(self, file: ShardFile, layout: TextLayout, destination: BinaryIO, max_size: int) -> None:
        """Stop soon after `max_size` bytes, which leaves a file that is rejected as too large."""
        destination.seek(0)
        with open_text(file, layout, self.location) as stream:
            while destination.tell() <= max_size and (data := stream.read(1 << 20)):
                with translate_write_errors(str(destination.name)):
                    destination.write(data)
                    destination.flush()
        destination.truncate()
        if not self._algorithms:
            require_unmodified(file)

    def _verify(self, file: ShardFile | BinaryIO, algorithms: list[str]) -> None:
        source = make_byte_source(file, self.location)
        self._check_size(source.size)
        source = self._map_tokens(file) or source
        if algorithms and (reason := find_mismatch(source.iter_parts(), self._hashes, algorithms)):
            raise create_corruption_error(self.location, reason, self._remedy)
        self._mapping = None if source.mapped is None else source

    def _check_size(self, size: int | None) -> None:
        if size is not None and size - self.shard.size not in (0, self.shard.header_size):
            reason = f"it has {size:,} bytes, but the index records {self.shard.size:,}"
            raise create_corruption_error(self.location, reason, self._remedy)


def _verify_again(location: str, hashes: Mapping[str, str], remedy: str, source: ByteSource) -> None:
    if not (algorithms := list_checkable_algorithms(hashes)):
        raise file_access.make_changed_error(location)
    if reason := find_mismatch(source.iter_parts(), hashes, algorithms[:1]):
        raise create_corruption_error(location, reason, remedy)
