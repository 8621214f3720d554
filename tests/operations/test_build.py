import json
import os
import random
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

from tests.support.datasets import (
    COMMAND,
    assert_both_read,
    hash_chunks,
    make_documents,
    read_index,
    read_stored_rows,
    run_json,
    snapshot_data,
    snapshot_files,
    write_shard,
)
from zephon_prep import PrepError, build


def write_mixed_sources(data):
    """Write large files, which are split, and small ones, which are grouped. Return their rows."""
    files = {"0.jsonl": make_documents(12_000), "1.parquet": make_documents(12_000, 12_000)}
    files |= {f"2/{number}.jsonl": make_documents(100, 24_000 + 100 * number) for number in range(60)}
    for name, rows in files.items():
        write_shard(data / name, rows)
    return [row for rows in files.values() for row in rows]


def test_chunks_are_the_same_for_any_engine_worker_count_or_location(data, tmp_path, ray_head):
    rows = write_mixed_sources(data)
    first = build(data, tmp_path / "one", chunk_size="500kB", workers=1)
    assert first.units >= 7
    assert_both_read(tmp_path / "one", rows)
    expected = hash_chunks(tmp_path / "one")
    assert [checksum for _, checksum in expected] == [
        chunk["hashes"]["sha256"] for chunk in read_index(tmp_path / "one")["chunks"]
    ]
    assert max(chunk["inflated_bytes"] for chunk in read_index(tmp_path / "one")["chunks"]) <= 500_000
    moved = shutil.copytree(data, tmp_path / "moved")
    # Newly allocated memory is filled with nonzero bytes, which would show if padding bytes reached a chunk.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_PERTURB_": "77"}
    for engine, flags in {"local": ["--workers", 3], "ray": ["--ray-address", ray_head.address]}.items():
        result = run_json("build", moved, "--out", tmp_path / engine, "--chunk-size", "500kB", *flags, env=environment)
        assert result["engine"] == engine
        assert hash_chunks(tmp_path / engine) == expected


@pytest.mark.ray
def test_embedded_ray(data, out):
    write_shard(data / "a.jsonl", make_documents(100))
    assert run_json("build", data, "--out", out, "--engine", "ray")["engine"] == "ray"
    assert read_stored_rows(out) == make_documents(100)


def test_thousands_of_small_files_give_a_few_chunks(data, out):
    for number in range(3000):
        write_shard(data / f"{number}.jsonl", [{"id": number}])
    assert build(data, out).chunks <= 4
    assert read_stored_rows(out) == [{"id": number} for number in range(3000)]


def test_a_repeated_build_does_nothing(data, out):
    write_mixed_sources(data)
    build(data, out, chunk_size="1MB")
    snapshot = snapshot_data(out)
    repeated = build(data, out, chunk_size=1_000_000, compression="zstd:1")
    assert (repeated.version, repeated.published, repeated.sources_converted, repeated.sources_reused) == (
        1,
        False,
        0,
        62,
    )
    assert snapshot_data(out) == snapshot
    os.utime(data / "0.jsonl")
    touched = build(data, out, chunk_size="1MB")
    assert (touched.published, touched.sources_converted) == (False, 1)
    assert build(data, out, chunk_size="1MB").sources_converted == 0


def test_a_missing_chunk_or_truncated_receipt_is_recreated(data, out):
    rows = write_mixed_sources(data)
    build(data, out, chunk_size="1MB")
    (out / read_index(out)["chunks"][0]["filename"]).unlink()
    assert build(data, out, chunk_size="1MB").units_converted == 1
    (out / "index.json").unlink()
    next((out / "_prep" / "receipts").glob("*.json")).write_bytes(b'{"key"')
    assert build(data, out, chunk_size="1MB").units_converted == 1
    assert read_stored_rows(out) == rows


def test_equal_files_stay_separate_chunks(tmp_path, out):
    paths = [write_shard(tmp_path / directory / "a.jsonl", make_documents(3000)) for directory in "xy"]
    build(paths, out, chunk_size="1MB")
    assert len({name for name, _ in hash_chunks(out)}) == 2
    assert_both_read(out, make_documents(3000) * 2)


@pytest.mark.parametrize("wide_name", ["a.parquet", "c.parquet"])
def test_nulls_for_absent_columns_count_towards_the_chunk_size(data, out, wide_name):
    write_shard(data / wide_name, pa.table({"embedding": pa.array([[0.5] * 1024], pa.list_(pa.float32(), 1024))}))
    write_shard(data / "b.parquet", [{"id": number} for number in range(5000)])
    assert build(data, out, chunk_size="4MB", compression="none").units == 1
    assert max(chunk["chunk_bytes"] for chunk in read_index(out)["chunks"]) < 4_100_000


def test_only_data_that_compresses_is_compressed(data, out):
    rng = random.Random(0)
    noise = [{"blob": rng.randbytes(10_000)} for _ in range(1000)]
    write_shard(data / "a.parquet", noise)
    write_shard(data / "b.parquet", noise[:700] + [{"blob": bytes(10_000)}] * 300)
    build(data, out, chunk_size="12MB")
    plain, compressed = ((out / chunk["filename"]).read_bytes() for chunk in read_index(out)["chunks"])
    assert b"\x28\xb5\x2f\xfd" not in plain[:20_000]
    assert len(compressed) < 7_100_000
    assert_both_read(out, noise + noise[:700] + [{"blob": bytes(10_000)}] * 300)


@pytest.mark.parametrize(
    "files",
    [
        {"index.json": b'{"chunks": [], "config": {}}'},
        {"index.json": b"<html>"},
        {"chunk-0-0.bin": b"x"},
        {"a.parquet": b"x"},
    ],
)
def test_a_foreign_dataset_is_rejected_and_not_modified(data, out, files):
    write_shard(data / "a.jsonl", make_documents(10))
    for name, content in files.items():
        write_shard(out / name, content)
    snapshot = snapshot_files(out), sorted(out.iterdir())
    with pytest.raises(PrepError, match="left untouched"):
        build(data, out)
    assert (snapshot_files(out), sorted(out.iterdir())) == snapshot


def test_sources_without_rows_publish_nothing(data, out):
    write_shard(data / "a.jsonl", b"\n")
    with pytest.raises(PrepError, match="no rows"):
        build(data, out)


def test_concurrent_builds_publish_one_version(data, out):
    rows = write_mixed_sources(data)
    command = [*COMMAND, "build", data, "--out", out, "--chunk-size", "1MB", "--json", "--workers", "1"]
    builds = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    results = [json.loads(process.communicate()[0]) for process in builds]
    assert [result["version"] for result in results] == [1, 1, 1]
    assert sum(result["published"] for result in results) == 1
    assert read_stored_rows(out) == rows


def test_a_plain_script_needs_no_guard_and_no_heavy_import(data, out, tmp_path):
    write_shard(data / "a.jsonl", make_documents(10))
    write_shard(data / "b.parquet", make_documents(10, 10))
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, zephon_prep\n"
        f"print(zephon_prep.build({str(data)!r}, out={str(out)!r})['rows'])\n"
        "print({'ray', 'torch', 'pandas', 'litdata', 'botocore', 'requests'} & set(sys.modules))\n"
    )
    # Workers report their imports too.
    result = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert result.stdout == "20\nset()\n"
    assert "zephon_prep.engines.engine" in result.stderr
    assert " pandas" not in result.stderr
