"""Decide which shards to fetch, and run the tasks that do it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from zephon_prep.catalog.fetched import FetchDirectory, FetchedFile, Manifest
from zephon_prep.engines.grouping import group_by_bytes
from zephon_prep.engines.scheduler import Scheduler, SourceTask
from zephon_prep.errors import ShardError
from zephon_prep.operations.fetch.download_task import DownloadRequest, DownloadResult, DownloadTask
from zephon_prep.operations.fetch.reservations import NameReservations, get_sources_digest
from zephon_prep.options.models import FetchOptions
from zephon_prep.pipeline.source_changes import must_read_again
from zephon_prep.sources.shards import Shard

TASK_BYTES = 32 << 20  # smaller shards share a task, and download side by side
MAX_TASK_SHARDS = 64
MIN_TASK_COUNT = 16


def plan_downloads(
    shards: Sequence[Shard],
    reserved: NameReservations,
    previous: Manifest,
    directory: FetchDirectory,
    options: FetchOptions,
) -> Iterator[DownloadRequest]:
    for source in (shard.entry for shard in shards):
        if predecessor := reserved.predecessors.get(source.location):
            copy = replace(previous[predecessor], listed_by=get_sources_digest(options))
            yield DownloadRequest(source, copy, reserved.files.get(copy.name), predecessor=predecessor)
            continue
        copy = reserved.manifest[source.location]
        file = reserved.files.get(copy.name)
        if not copy.matches(source) or must_read_again(source, options) or not file or file.size != copy.size:
            yield DownloadRequest(source, copy, file)
        elif directory.get_change_token(file) != copy.change_token:
            yield DownloadRequest(source, copy, file, verify_first=True)


def run_downloads(
    requests: Sequence[DownloadRequest], directory: FetchDirectory, scheduler: Scheduler, options: FetchOptions
) -> dict[str, DownloadResult | ShardError]:
    """Return the outcome of each request, by location. The manifest is updated as tasks end, to survive a kill."""
    if not requests:
        return {}
    entries = [request.source for request in requests]
    storage, tasks = options.create_source_storage(), []
    max_count = min(MAX_TASK_SHARDS, -(-len(requests) // MIN_TASK_COUNT))
    for batch in group_by_bytes(requests, lambda request: request.source.size or TASK_BYTES, TASK_BYTES, max_count):
        create_work = partial(DownloadTask, batch, directory=directory, allow_removed=options.allow_removed)
        tasks.append(SourceTask(create_work, create_work(storage), sum(request.source.size or 0 for request in batch)))
    results = scheduler.run_source_tasks(tasks, "fetching", storage, entries, directory.url, download_only=True)
    outcomes: dict[str, DownloadResult | ShardError] = {}
    unsaved: list[dict[str, FetchedFile | None]] = []  # the changes of one download are saved together

    def save_changes() -> None:
        if copies := dict(change for _ in range(len(unsaved)) for change in unsaved.pop().items()):
            directory.update_manifest(lambda manifest: copies)

    # Save in a background thread, which batches the changes that accumulate during a slow write.
    with ThreadPoolExecutor(1) as saver, closing(results):
        futures = []
        for task, result in results:
            for index, request in enumerate(task.label.requests):
                outcome = result if isinstance(result, ShardError) else result[index]
                outcomes[request.source.location] = outcome
                if isinstance(outcome, DownloadResult):
                    released = {request.predecessor: None} if request.predecessor else {}
                    unsaved.append({**released, request.source.location: outcome.copy})
            futures.append(saver.submit(save_changes))
    for future in futures:
        future.result()
    if failed := [request for request in requests if isinstance(outcomes[request.source.location], ShardError)]:
        # Release names that have no file, so that a file that the user creates there is not overwritten.
        files = directory.list_copies(request.copy.name for request in failed)
        unused = [source.location for source, copy, *_ in failed if not copy.identity and copy.name not in files]
        directory.update_manifest(lambda manifest: dict.fromkeys(unused))
    return {entry.location: outcomes[entry.location] for entry in entries}
