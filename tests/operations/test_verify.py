import base64
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.datasets import hash_chunks, make_documents, read_index, run_cli, write_shard
from zephon_prep import PrepError, build, reindex, verify
from zephon_prep.reader import Dataset


@pytest.fixture
def chunks(data, out):
    write_shard(data / "1.jsonl", make_documents(12_000))
    write_shard(data / "2.parquet", make_documents(12_000, 12_000))
    write_shard(data / "3.jsonl", make_documents(10, 24_000))
    build(data, out, chunk_size="500kB")
    return [out / chunk["filename"] for chunk in read_index(out)["chunks"]]


def test_all_corrupt_chunks_are_listed_and_only_they_are_repaired(chunks, data, out):
    expected_hashes, index = hash_chunks(out), (out / "index.json").read_bytes()
    assert run_cli("verify", out).returncode == 0
    chunks[2].unlink()
    os.truncate(chunks[-2], 100)
    chunks[-1].write_bytes(chunks[-1].read_bytes()[:-1] + b"!")
    os.utime(data / "2.parquet")
    result = run_cli("verify", out, "--json")
    assert result.returncode == 1
    actual = [
        (problem["chunk"], problem["problem"].partition(":")[0]) for problem in json.loads(result.stdout)["damage"]
    ]
    assert actual == [(chunks[2].name, "missing"), (chunks[-2].name, "wrong size"), (chunks[-1].name, "wrong checksum")]
    intact_mtime = chunks[0].stat().st_mtime_ns
    repair = run_cli("verify", out, "--repair")
    assert (repair.returncode, repair.stdout.count("repaired")) == (0, 3)
    assert (hash_chunks(out), (out / "index.json").read_bytes()) == (expected_hashes, index)
    assert chunks[0].stat().st_mtime_ns == intact_mtime


def test_a_wrong_row_count_in_the_index(chunks, out):
    index = read_index(out)
    index["chunks"][0]["chunk_size"] += 1
    (out / "index.json").write_text(json.dumps(index))
    assert [problem.problem.partition(":")[0] for problem in verify(out).damage][1:] == ["wrong row count"]


def test_reindex_repairs_an_index_that_repeats_chunks(chunks, out):
    index = read_index(out)
    (out / "index.json").write_text(json.dumps(index | {"chunks": index["chunks"] * 2}))
    assert [problem.chunk for problem in verify(out).damage] == ["index.json"]
    assert reindex(out)["published"]
    assert read_index(out)["chunks"] == index["chunks"]


@pytest.mark.parametrize(
    ("change", "reason"), [(make_documents(5), "no longer gives the recorded chunks"), (None, "3.jsonl is")]
)
def test_repair_fails_if_the_source_changed_or_was_removed(chunks, data, out, change, reason):
    chunks[-1].unlink()
    write_shard(data / "3.jsonl", change) if change else (data / "3.jsonl").unlink()
    result = verify(out, repair=True)
    assert (result.ok, result.repaired) == (False, [])
    assert reason in result.warnings[0]


def test_no_flipped_bit_in_the_index_passes_the_reader_or_verify(data, out):
    build(write_shard(data / "a.jsonl", make_documents(3)), out)
    index = (out / "index.json").read_bytes()
    for offset in range(len(index)):
        (out / "index.json").write_bytes(index[:offset] + bytes([index[offset] ^ 1]) + index[offset + 1 :])
        with pytest.raises(PrepError):
            Dataset.from_path("corrupt", out)
    (out / "index.json").write_bytes(index.replace(b'"updated_at":"1', b'"updated_at":"2'))
    assert [problem.chunk for problem in verify(out).damage] == ["index.json"]
    assert reindex(out)["published"] and verify(out).ok
    (out / "index.json").write_text(json.dumps(read_index(out), indent=2))
    assert len(Dataset.from_path("indented", out)) == 3 and verify(out).ok


def test_verify_compares_a_format_1_index_with_its_version_record(out):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "arrow", out)
    index = read_index(out)
    schema = base64.b64decode(index["zephon_prep"]["schema"]).replace(b"text", b"texu")
    index["zephon_prep"]["schema"] = base64.b64encode(schema).decode()
    (out / "index.json").write_text(json.dumps(index))
    assert [problem.chunk for problem in verify(out).damage] == ["index.json"]


def test_an_unparsable_index_names_the_command_that_restores_it(data, out):
    build(write_shard(data / "a.jsonl", make_documents(3)), out)
    (out / "index.json").write_bytes(b"{")
    with pytest.raises(PrepError, match="zephon-prep index .* --force"):
        reindex(out)
    assert run_cli("index", out, "--force").returncode == 0 and verify(out).ok
