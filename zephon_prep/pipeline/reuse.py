"""Find the receipts of earlier runs whose files are still intact."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property

from zephon_prep.catalog.directory import FILES, METADATA_DIRECTORY, DatasetDirectory
from zephon_prep.catalog.integrity import ChecksumTask, ChunkProblem
from zephon_prep.catalog.records import PartRecord, Receipt, StoredFile
from zephon_prep.catalog.versions import find_missing_chunks
from zephon_prep.engines.engine import Task
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.errors import PrepError, ShardError
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.storage import Entry, urls

CHECK_TASK_BYTES = 64_000_000
CHECK_TASK_MEMORY = 200_000_000


class ReceiptFinder:
    """A directory's chunks and receipts, as listed at one moment."""

    def __init__(
        self, directory: DatasetDirectory, published: Collection[Receipt], scheduler: Scheduler, read_only: bool
    ) -> None:
        self._directory, self._scheduler, self._read_only = directory, scheduler, read_only
        self._published = {receipt.key: receipt for receipt in published}
        self._files = directory.list_files()
        self._sizes = {name: entry.size for name, entry in self._files.items()}
        receipts = directory.list_files(METADATA_DIRECTORY, "receipts")
        self._stored_times = {name.removesuffix(".json"): entry.modified or 0 for name, entry in receipts.items()}
        self.is_intact: dict[str, bool] = {}  # by name, for the chunks that were checksummed
        self._stored: dict[str, Receipt] = {}
        self.read_stored_receipts(receipt for receipt in published if any(map(_lacks_ctime, receipt.parts)))

    def read_stored_receipts(self, receipts: Iterable[Receipt]) -> None:
        """Read the files of `receipts`, so that `get_stored_time` knows those that a later run has replaced."""
        self._stored |= self._directory.read_receipts([receipt.key for receipt in receipts])

    def get_stored_time(self, receipt: Receipt) -> float:
        """Return when `receipt` was stored, or 0 if that is unknown."""
        return self._stored_times.get(receipt.key, 0) if self._stored.get(receipt.key, receipt) == receipt else 0

    def find_reusable(self, keys: Sequence[str], is_valid: Callable[[Receipt], bool]) -> dict[str, Receipt]:
        """Return the valid receipts whose files are intact. A published one costs no request."""

        def select_valid(receipts: Mapping[str, Receipt]) -> dict[str, Receipt]:
            candidates = (receipts[key] for key in keys if key in receipts)
            return {receipt.key: receipt for receipt in candidates if is_valid(receipt) and self.has_files(receipt)}

        reusable = select_valid(self._published)
        stored_keys = [key for key in keys if key in self._stored_times and key not in reusable]
        reusable |= select_valid(self._directory.read_receipts(stored_keys))
        self.find_corrupt_chunks(reusable.values())
        return {key: receipt for key, receipt in reusable.items() if self.has_files(receipt)}

    def has_file(self, file: StoredFile) -> bool:
        return self._file_sizes.get(file.filename) == file.size

    def has_files(self, receipt: Receipt) -> bool:
        """Return whether the chunks and the other files of `receipt` exist, and none is known to be corrupt."""
        if not all(map(self.has_file, receipt.files)):
            return False
        is_intact = all(self.is_intact.get(chunk.filename, True) for chunk in receipt.chunks)
        return is_intact and not find_missing_chunks([receipt], self._sizes)

    def find_corrupt_chunks(self, receipts: Iterable[Receipt]) -> set[str]:
        """Checksum the chunks that were modified after their receipt was stored, and return the corrupt ones."""
        modified = [(receipt, chunks) for receipt in receipts if (chunks := self._find_modified_chunks(receipt))]
        if unchecked := [chunk for _, chunks in modified for chunk in chunks if chunk.filename not in self.is_intact]:
            problems = check_chunks(self._directory, unchecked, self._files, self._scheduler)
            self.is_intact |= {chunk.filename: True for chunk in unchecked}
            self.is_intact |= {problem.chunk: False for problem in problems}
            if not self._read_only:  # a newer receipt spares the next run this check
                intact = [receipt for receipt, _ in modified if self.has_files(receipt)]
                self._directory.storage.map(self._directory.store_receipt, intact, self._directory.is_remote)
        return {name for name, is_intact in self.is_intact.items() if not is_intact}

    @cached_property
    def _file_sizes(self) -> dict[str, int | None]:
        return self._directory.list_sizes(*FILES)

    def _find_modified_chunks(self, receipt: Receipt) -> list[Chunk]:
        stored_time, files = self.get_stored_time(receipt), self._files
        return [
            chunk
            for chunk in receipt.chunks
            if any(_get_change_time(files[name]) > stored_time for name in chunk.get_file_sizes() if name in files)
        ]


def check_chunks(
    directory: DatasetDirectory, chunks: Sequence[Chunk], files: Mapping[str, Entry], scheduler: Scheduler
) -> list[ChunkProblem]:
    """Compare `chunks` with the `files` that hold them, and return the problems in the order of `chunks`."""
    tasks = []
    for group in group_by_bytes(chunks, lambda chunk: chunk.chunk_bytes, CHECK_TASK_BYTES):
        pairs = [(chunk, [files[name] for name in chunk.get_file_sizes() if name in files]) for chunk in group]
        label, size = f"the check of {group[0].filename}", sum(chunk.chunk_bytes for chunk in group)
        tasks.append(Task(ChecksumTask(directory, pairs), label, size, CHECK_TASK_MEMORY))
    problems: list[ChunkProblem] = []
    for _, outcome in scheduler.run(tasks, "verifying"):
        if isinstance(outcome, ShardError):
            raise PrepError(str(outcome))
        problems += outcome
    indices = {chunk.filename: index for index, chunk in enumerate(chunks)}
    return sorted(problems, key=lambda problem: indices[problem.chunk])


def _lacks_ctime(part: PartRecord) -> bool:
    return not (part.ctime_ns or urls.get_scheme(part.location))


def _get_change_time(file: Entry) -> float:
    return file.ctime_ns / 1e9 - 1e-6 if file.ctime_ns else file.modified or 0  # less the rounding error of a float
