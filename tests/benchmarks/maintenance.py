"""What a scheduled round costs, and how many units the Ray driver can handle."""

import os
import resource
import sys
import time
from unittest import mock

import msgspec

import zephon_prep
from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    OURS,
    Timing,
    create_empty_output,
    get_output_path,
    print_table_header,
    print_table_row,
    time_process,
)
from tests.support.servers import RayHead, S3Server
from zephon_prep.catalog.records import PartRecord, Receipt
from zephon_prep.formats.litdata.index import Chunk
from zephon_prep.pipeline.plan import plan_units
from zephon_prep.pipeline.recipe import Recipe
from zephon_prep.pipeline.task import TaskResult
from zephon_prep.sources.listing import list_shards
from zephon_prep.storage import Storage

SOURCES, UNITS = 10_000, int(os.environ.get("BENCH_UNITS", "100000"))


def prepare():
    inputs.get_prose("parquet")


def time_command(*arguments):
    timing = Timing()
    time_process([*OURS, *arguments], timing)
    return timing.seconds


def time_unchanged_reindex():
    print_table_header("No-change reindex", "Seconds (target: under 2)", "Storage calls")
    sources = create_empty_output("many")
    for number in range(SOURCES):
        (sources / f"{number}.jsonl").write_text(f'{{"id": {number}}}\n')
    with S3Server(create_empty_output("s3")) as server:
        os.environ.update(server.environment)
        bucket = server.new_bucket()
        Storage().map(
            lambda path: Storage().put(f"{bucket}/raw/{path.name}", path.read_bytes()),
            list(sources.iterdir()),
            remote=True,
        )
        for name, source, out in [
            ("local", sources, create_empty_output("dataset")),
            ("S3", f"{bucket}/raw", f"{bucket}/dataset"),
        ]:
            zephon_prep.build(source, out, quiet=True)
            seconds = sorted(time_command("reindex", out) for _ in range(3))[1]
            with mock.patch.object(Storage, "_call", autospec=True, side_effect=Storage._call) as calls:
                assert not zephon_prep.reindex(out)["published"]
            print_table_row(f"{SOURCES:,} sources, {name}", f"{seconds:.2f}", calls.call_count)


def time_new_shard():
    print_table_header("Build of 100 shards", "Reindex with one more", "Start-up", "Share (target: under 5%)")
    sources, out, shards = (
        create_empty_output("hundred"),
        create_empty_output("dataset"),
        sorted(inputs.get_prose("parquet").iterdir()),
    )
    for number in range(100):
        (sources / f"{number}.parquet").symlink_to(shards[number % len(shards)])
    full, idle = time_command("build", sources, "--out", out), time_command("reindex", out)
    (sources / "100.parquet").symlink_to(shards[0])
    more = time_command("reindex", out)
    print_table_row(f"{full:.1f} s", f"{more:.2f} s", f"{idle:.2f} s", f"{(more - idle) / (full - idle):.1%}")


def create_stub_conversion(unit, *arguments):
    """In place of the real task: a receipt of the usual size, and no reading or writing."""
    key, (part,) = unit.key, unit.parts
    location, identity = part.shard.entry.location, part.shard.entry.identity

    def work(report):
        chunk = Chunk(f"chunk-{key}.bin", 30_000, 0, 60_000_000, {"sha256": key * 2})
        facts = msgspec.json.encode([[[f"column_{number}"], "string"] for number in range(9)])
        receipt = Receipt(key, [PartRecord(location, identity, rows=30_000)], [chunk], msgspec.Raw(facts), [0, 1] * 9)
        return TaskResult({"": receipt}, receipt.rows)

    return work


def run_stub_build(address):
    sources, out = get_output_path("sparse"), create_empty_output("dataset")
    for unit in plan_units(list_shards([str(sources)], Storage()).shards, Recipe(64_000_000, 1)):
        (out / f"chunk-{unit.key}.bin").touch()
    started = time.perf_counter()
    with mock.patch("zephon_prep.pipeline.stages.convert.ScanningConversionTask", create_stub_conversion):
        result = zephon_prep.build(sources, out, ray_address=address, quiet=True)
    seconds = time.perf_counter() - started
    assert (result.units, result.published) == (UNITS, True)
    peak = resource.getrusage(resource.RUSAGE_SELF)
    print_table_header(
        "Units", "Seconds", "Units a second", "Driver's CPU seconds", "Driver's memory (target: under 1 GB)"
    )
    print_table_row(
        f"{UNITS:,}",
        f"{seconds:.0f}",
        f"{UNITS / seconds:.0f}",
        f"{peak.ru_utime + peak.ru_stime:.0f}",
        f"{peak.ru_maxrss / 1e3:.0f} MB",
    )


def time_ray_driver():
    sources = create_empty_output("sparse")
    for number in range(UNITS):
        with (sources / f"shard_{number:06d}.jsonl").open("wb") as file:
            file.write(b'{"a": 1}\n' * 500)
            file.truncate(60_000_000)
    os.environ.setdefault("RAY_AUTH_TOKEN", "token-of-the-benchmark-cluster")
    with RayHead(dashboard=False) as head:
        run_stub_build(head.address)


def main(names=()):
    for part in (time_unchanged_reindex, time_new_shard, time_ray_driver):
        if not names or part.__name__ in names:
            part()


if __name__ == "__main__":
    main(sys.argv[1:])
