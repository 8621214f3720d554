"""Merge passes bound the shuffle's requests, and never change its output."""

import json
from collections import defaultdict

import pyarrow as pa
import pytest

from tests.support.datasets import hash_chunks, make_documents, read_stored_batches, read_stored_rows, write_shard
from tests.support.object_stores import FakeS3Server
from zephon_prep import build, gc, verify
from zephon_prep.catalog.records import Spill
from zephon_prep.pipeline import plan
from zephon_prep.pipeline.stages import exchange
from zephon_prep.pipeline.stages.exchange import Partition, count_merge_passes, plan_merges

UNIT_BYTES = 64_000_000
REQUESTS_PER_READ, REQUESTS_PER_TASK = 2, 3  # the offsets and the rows; a stat, an output and a receipt


def make_spill(size):
    return Spill("stub", size, 0, size, 1, "")


def force_passes(monkeypatch, pass_count):
    monkeypatch.setattr(exchange, "count_merge_passes", lambda *counts: pass_count)


@pytest.mark.parametrize("unit_count", [200, 1000, 20_000])
@pytest.mark.parametrize("spills_per_unit", [1, 3])
def test_requests_per_unit_and_task_sizes_are_bounded(unit_count, spills_per_unit):
    spills = [make_spill(UNIT_BYTES)] * (unit_count * spills_per_unit)
    bucket_bytes = UNIT_BYTES * (0.95 if len(spills) <= 256 else 1.9)
    bucket_count = int(len(spills) * UNIT_BYTES / bucket_bytes) + 1
    partitions, request_count = [Partition(range(bucket_count), spills)], len(spills) + unit_count
    for pass_count in range(count_merge_passes(len(spills), bucket_count, unit_count), 0, -1):
        merged = defaultdict(list)
        for source, buckets in (merge for partition in partitions for merge in plan_merges(partition, pass_count)):
            size = sum(spill.size for spill in source.spills) * len(buckets) // len(source.buckets)
            assert size <= 1.01 * bucket_bytes
            merged[buckets].append(make_spill(size))
            request_count += REQUESTS_PER_READ * len(source.spills) + REQUESTS_PER_TASK
        partitions = [Partition(*item) for item in merged.items()]
    assert [bucket for partition in partitions for bucket in partition.buckets] == list(range(bucket_count))
    for partition in partitions:
        request_count += len(partition.buckets) * (REQUESTS_PER_READ * len(partition.spills) + REQUESTS_PER_TASK)
    assert request_count < 300 * unit_count


@pytest.mark.timeout(900)
def test_200_units_on_an_object_store(data, monkeypatch):
    """All requests are counted. The units are tiny, which only the driver's plan needs to know."""
    monkeypatch.setattr(plan, "MIN_UNIT_BYTES", 1)
    for index in range(200):
        write_shard(data / f"{index}.jsonl", make_documents(40, 40 * index))
    with FakeS3Server() as server:
        server.page_size = 1000
        result = build(data, "s3://bucket/out", shuffle=1, chunk_size="10kB", storage_options=server.options)
    assert (result.units, result.rows) == (200, 8000) and result.chunks > 190
    assert len(server.requests) < 300 * 200


def test_the_passes_do_not_change_the_chunks(data, tmp_path, monkeypatch):
    for index in range(6):
        write_shard(
            data / f"{index}.jsonl", [row | {f"only_{index % 2}": index} for row in make_documents(4000, 4000 * index)]
        )
    write_shard(data / "wide.jsonl", [{"id": -1} | {f"field_{index}": 1.0 for index in range(60)}])
    outputs = [tmp_path / f"passes-{pass_count}" for pass_count in range(3)]
    for pass_count, out in enumerate(outputs):
        force_passes(monkeypatch, pass_count)
        build(data, out, shuffle=5, chunk_size="300kB")
        assert not list(out.rglob("*.spill"))
    assert hash_chunks(outputs[0]) == hash_chunks(outputs[1]) == hash_chunks(outputs[2])
    assert sorted(row["id"] for row in read_stored_rows(outputs[2])) == list(range(-1, 24_000))


def test_a_merge_does_not_pad_rows_to_a_very_wide_field(data, out, monkeypatch):
    write_shard(data / "a.parquet", pa.table({"id": range(20_000)}))
    write_shard(
        data / "b.parquet", pa.table({"id": [-1], "vector": pa.array([[1.0] * 1024], pa.list_(pa.float64(), 1024))})
    )
    force_passes(monkeypatch, 1)
    build(data, out, shuffle=5)
    assert sorted(id for batch in read_stored_batches(out) for id in batch["id"].to_pylist()) == list(range(-1, 20_000))
    spills = [
        spill for path in out.glob("_prep/receipts/*") for spill in json.loads(path.read_bytes()).get("spills", ())
    ]
    assert len(spills) > 2 and sum(spill["inflated_bytes"] for spill in spills) < 1_000_000


def test_a_merged_shuffle_is_reused_collected_and_repaired(data, out, monkeypatch):
    force_passes(monkeypatch, 1)
    for index in range(4):
        write_shard(data / f"{index}.jsonl", make_documents(4000, 4000 * index))
    build(data, out, shuffle=5, chunk_size="300kB")
    expected = hash_chunks(out)
    assert gc(out).chunks_deleted == 0
    assert not any(b'"merge"' in path.read_bytes() for path in out.glob("_prep/receipts/*"))
    assert build(data, out, shuffle=5, chunk_size="300kB").units_converted == 0
    (out / expected[3][0]).unlink()
    assert verify(out, repair=True).ok and hash_chunks(out) == expected and not list(out.rglob("*.spill"))
