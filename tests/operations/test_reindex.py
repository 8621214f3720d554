import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.datasets import (
    COMMAND,
    hash_chunks,
    make_documents,
    read_index,
    read_stored_rows,
    run_cli,
    run_json,
    snapshot_data,
    write_shard,
)
from tests.support.servers import wait_until
from zephon_prep import PrepError, build, reindex


def make_shard_rows(number, count=3000):
    return make_documents(count, 10_000 * number)


def backdate(*paths):
    for path in paths:
        os.utime(path, (time.time() - 7200,) * 2)


def test_only_new_work_is_done_and_it_equals_a_build_from_scratch(data, out, tmp_path):
    for number in (1, 2, 4):
        write_shard(data / f"{number}.jsonl", make_shard_rows(number))
    flags = ["--chunk-size", "1MB", "--columns", "text", "--compression", "zstd:2"]
    run_json("build", "data", "--out", "out", *flags, cwd=tmp_path)
    snapshot = snapshot_data(out)
    assert run_json("reindex", out, cwd="/")["published"] is False
    assert snapshot_data(out) == snapshot
    write_shard(data / "3.jsonl", make_shard_rows(3))
    write_shard(data / "4.jsonl", make_shard_rows(5))
    result = run_json("reindex", out, cwd="/")
    assert (result["version"], result["sources_converted"], result["sources_reused"]) == (2, 2, 2)
    run_json("build", data, "--out", tmp_path / "scratch", *flags)
    assert hash_chunks(out) == hash_chunks(tmp_path / "scratch")


@pytest.mark.parametrize(
    "remove_rows", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")], ids=["removed", "empty"]
)
def test_a_removed_or_emptied_source_is_named_in_the_error(data, out, remove_rows):
    write_shard(data / "1.jsonl", make_shard_rows(1, 10))
    path = write_shard(data / "2.jsonl", make_shard_rows(2, 10))
    build(data, out)
    remove_rows(path)
    for update in (lambda: reindex(out), lambda: build(data, out)):
        with pytest.raises(PrepError, match=r"(?s)--allow-removed.*2\.jsonl"):
            update()
    assert reindex(out, allow_removed=True)["rows"] == 10


def test_an_unmounted_disk_never_publishes_an_empty_dataset(data, out):
    path = write_shard(data / "1.jsonl", make_shard_rows(1, 10))
    build(data, out)
    path.unlink()
    with pytest.raises(PrepError, match="no shards found"):
        reindex(out, allow_removed=True)
    assert read_stored_rows(out) == make_shard_rows(1, 10)


def test_min_age_keeps_a_recent_shards_previous_rows(data, out, tmp_path):
    files = {
        "1.jsonl": make_shard_rows(1, 9000),
        "2.jsonl": make_shard_rows(2, 5),
        "3.jsonl": make_shard_rows(3, 5),
        "4.jsonl": make_shard_rows(4),
    }
    backdate(*(write_shard(data / name, rows) for name, rows in files.items()))
    build(data, out, chunk_size="1MB")
    for name in ("1.jsonl", "3.jsonl", "6.jsonl"):
        write_shard(data / name, b'{"id": 1, "text": "still being wri')
    backdate(write_shard(data / "5.jsonl", make_shard_rows(5)))
    result = reindex(out, min_age="1h")
    assert [name.rpartition("/")[2] for name in result["deferred"]] == ["1.jsonl", "3.jsonl", "6.jsonl"]
    assert read_stored_rows(out) == [row for rows in files.values() for row in rows] + make_shard_rows(5)
    assert not reindex(out, min_age="1h")["published"]
    backdate(*(write_shard(data / name, make_shard_rows(7, 20)) for name in ("1.jsonl", "3.jsonl", "6.jsonl")))
    reindex(out, min_age="1h", allow_removed=True)
    build(data, tmp_path / "scratch", chunk_size="1MB")
    assert hash_chunks(out) == hash_chunks(tmp_path / "scratch")


def test_a_schedule_survives_a_failed_round_and_stops_cleanly(data, out, tmp_path):
    write_shard(data / "1.jsonl", make_shard_rows(1, 10))
    build(data, out)
    write_shard(data / "2.jsonl", b"<html>")
    log = tmp_path / "log"
    with log.open("w") as errors:
        command = [*COMMAND, "reindex", out, "--every", "0.2s", "--json"]
        runs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) for _ in range(2)]
    wait_until(lambda: log.read_text().count("round 1 failed") == 2, "failed rounds")
    write_shard(tmp_path / "whole.jsonl", make_shard_rows(2, 10)).rename(data / "2.jsonl")
    wait_until(lambda: "published version 2" in log.read_text(), "a successful round")
    for process in runs:
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.communicate()[0])["rounds_failed"] >= 1
        assert process.returncode == 0
    assert read_index(out)["zephon_prep"]["version"] == 2
    assert read_stored_rows(out) == make_shard_rows(1, 10) + make_shard_rows(2, 10)


def test_a_directory_without_a_dataset_or_job(out):
    result = run_cli("reindex", out)
    assert result.returncode == 1
    assert "Make it with build" in result.stderr
