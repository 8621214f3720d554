"""The driver's work and the exchange's requests for --dedup near, up to 100,000 units: [UNIT_COUNT...]

The driver plans every stage, serializes every task and publishes. The tasks are stubs, which return receipts of the
usual size and touch no data.
"""

import math
import resource
import sys
import time
from collections import Counter
from unittest import mock

import cloudpickle
import msgspec

import zephon_prep
from tests.benchmarks.harness import create_empty_output, print_table_header, print_table_row
from zephon_prep.catalog.directory import SCRATCH, DatasetDirectory
from zephon_prep.catalog.records import PartRecord, Receipt, Spill, StoredFile, compute_digest
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.pipeline.stages import runner
from zephon_prep.storage import Entry

UNIT_ROWS = 14_000  # of the corpus, in 64 MB
OBSERVATIONS = msgspec.Raw(msgspec.json.encode([[[name], "string"] for name in ("text", *"abcdefgh")]))


def prepare():
    return


class StubRunner:
    """Replaces the step that runs a stage's tasks."""

    def __init__(self):
        self.task_counts, self.read_count, self.task_bytes, self.spills = Counter(), 0, 0, {}

    def run_tasks(self, stage, splits, pending, sources):
        tasks = stage.create_tasks(pending)
        storage = stage.context.options.create_source_storage()
        self.task_bytes += sum(len(cloudpickle.dumps(task.create_work(storage))) for task in tasks)
        self.task_counts[stage.name] += len(tasks)
        for split, output, task_input in pending:
            receipt = Receipt(output.key, stage=stage.name)
            self.fill_receipt(receipt, stage, task_input)
            split.aggregator.add(receipt)
        return []

    def fill_receipt(self, receipt, stage, task_input):
        key = receipt.key
        match stage.name:
            case "convert":
                entry = task_input.parts[0].shard.entry
                receipt.parts = [PartRecord(entry.location, entry.identity, rows=UNIT_ROWS)]
                receipt.type_observations, receipt.first_seen = OBSERVATIONS, [0, 1] * 9
                receipt.files = [StoredFile(f"{key}.signatures", 129 * UNIT_ROWS, UNIT_ROWS)]
                receipt.input_key = receipt.key_digest = key
            case "candidates":
                self.add_spill(receipt, 1_000_000)
            case "merge":
                source, buckets = task_input
                self.read_count += 2 * len(source.spills)
                self.add_spill(
                    receipt, sum(spill.rows for spill in source.spills) * len(buckets) // len(source.buckets)
                )
            case "match":
                segments = stage._groups[task_input][1].segments
                receipt.files = [StoredFile(f"{key}.drops", 10_000)]
                receipt.drop_digests = [compute_digest(key, index) for index in range(len(segments))]
            case "deduplicate":
                receipt.input_key = task_input.signed.unit.key
                receipt.chunks = [Chunk(f"chunk-{key}.bin", UNIT_ROWS, 0, 60_000_000, {"sha256": key * 2})]

    def add_spill(self, receipt, row_count):
        name = f"{receipt.key}.spill"
        receipt.spills = [Spill(name, 24 * row_count, row_count, 16 * row_count, 1024, "")]
        self.spills[name] = Entry(name, 24 * row_count, name)


def run_stub_build(unit_count):
    from zephon_prep.pipeline.stages.dedup import candidates

    sources, stub = create_empty_output("sparse"), StubRunner()
    for number in range(unit_count):
        with (sources / f"shard_{number:06d}.jsonl").open("wb") as file:
            file.write(b'{"text": "a"}\n' * 300)
            file.truncate(60_000_000)
    list_files, create_readers = DatasetDirectory.list_files, candidates.create_bucket_readers

    def list_stub_files(directory, *names):
        return stub.spills if names == SCRATCH else list_files(directory, *names)

    def count_bucket_reads(*arguments):
        readers = create_readers(*arguments)
        spill_counts = {reader: len(msgspec.msgpack.decode(reader._encoded)[1]) for reader in set(readers.values())}
        stub.read_count += sum(2 * spill_counts[reader] for reader in readers.values())
        return readers

    start_time = time.process_time()
    with (
        mock.patch.object(runner, "_run_tasks", stub.run_tasks),
        mock.patch.object(DatasetDirectory, "list_files", list_stub_files),
        mock.patch.object(candidates, "create_bucket_readers", count_bucket_reads),
        mock.patch("zephon_prep.catalog.publisher.check_chunks_exist"),
        mock.patch("zephon_prep.operations.build.delete_scratch"),
    ):
        assert (
            zephon_prep.build(sources, create_empty_output("dataset"), dedup="near", quiet=True).rows
            == unit_count * UNIT_ROWS
        )
    print_table_row(
        f"{unit_count:,}",
        f"{stub.task_counts.total():,}",
        math.ceil(stub.read_count / unit_count),
        f"{stub.task_bytes / stub.task_counts.total() / 1e3:.0f} kB",
        f"{time.process_time() - start_time:.1f} s",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB",
    )


if __name__ == "__main__":
    print_table_header(
        "Units", "Tasks", "Range requests a unit", "Mean task size", "Driver's CPU time", "Driver's memory"
    )
    for count in map(int, sys.argv[1:] or [1000, 10_000, 100_000]):
        run_stub_build(count)
