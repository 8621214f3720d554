"""Read the metadata of many files on an engine. Small files share a task, which reads remote ones concurrently."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from zephon_prep.engines.engine import ProgressCallback
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import Scheduler, SourceTask
from zephon_prep.errors import ShardError
from zephon_prep.options.models import EngineOptions
from zephon_prep.storage import Entry, ShardFile, Storage, urls

TASK_BYTES = 64_000_000
OPEN_COST_BYTES = 250_000  # opening a file costs about as much as reading this
MAX_FOOTERS_WITHOUT_WORKERS = 4000  # starting workers costs more than they would save
TASK_MEMORY = 300_000_000


@dataclass(frozen=True)
class _MetadataTask[Metadata]:
    read_file: Callable[[ShardFile, str], Metadata]
    entries: Sequence[Entry]
    reads_whole_file: bool
    storage: Storage

    def __str__(self) -> str:
        return self.entries[0].location + (f" and {len(self.entries) - 1:,} more" if self.entries[1:] else "")

    def __call__(self, report_progress: ProgressCallback) -> list[Metadata | ShardError]:
        storage = self.storage
        with ThreadPoolExecutor(storage.connections) as pool:

            def read_entry(entry: Entry) -> Metadata | ShardError:
                try:
                    with storage.open(entry, pool) if self.reads_whole_file else storage.open_ranges(entry) as file:
                        try:
                            return self.read_file(file, entry.location)
                        finally:
                            file.confirm_unchanged()
                except ShardError as error:
                    return error

            return storage.map(read_entry, self.entries, remote=bool(urls.get_scheme(self.entries[0].url)))


def read_metadata[Metadata](
    read_file: Callable[[ShardFile, str], Metadata],
    entries: Sequence[Entry],
    options: EngineOptions,
    reads_whole_file: bool,
) -> Iterator[tuple[Entry, Metadata | ShardError]]:
    """Yield each entry with the result of `read_file(file, location)` or its error, in completion order."""

    def estimate_cost(entry: Entry) -> int:
        return OPEN_COST_BYTES + (entry.size or 0) * reads_whole_file

    with Scheduler(options) as scheduler:
        if scheduler.engine_name == "local" and not reads_whole_file and len(entries) <= MAX_FOOTERS_WITHOUT_WORKERS:
            storage = options.create_storage(connections=options.max_connections or 32)
            work = _MetadataTask(read_file, entries, False, storage)
            yield from zip(entries, work(lambda row_count, byte_count: None), strict=True)
            return
        storage, tasks = options.create_storage(), []
        for group in group_by_bytes(entries, estimate_cost, TASK_BYTES):
            create_work = partial(_MetadataTask, read_file, group, reads_whole_file)
            tasks.append(SourceTask(create_work, create_work(storage), sum(map(estimate_cost, group)), TASK_MEMORY))
        directory_url = urls.get_parent(entries[0].url)
        for task, outcome in scheduler.run_source_tasks(tasks, "indexing", storage, entries, directory_url):
            for index, entry in enumerate(task.label.entries):
                yield entry, outcome if isinstance(outcome, ShardError) else outcome[index]
