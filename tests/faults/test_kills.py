"""Signals to worker and driver processes, and a full disk."""

import gzip
import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.datasets import COMMAND, encode_jsonl, make_documents, read_stored_rows, run_json, write_shard
from tests.support.servers import wait_until
from zephon_prep import build

SHARD_COUNT = 12
SLOW_FLAGS = ["--chunk-size", "1MB", "--compression", "zstd:19"]  # so that the build is still running at the signal


@pytest.fixture
def rows(data):
    shards = [make_documents(3000, 3000 * number) for number in range(SHARD_COUNT)]
    for number, shard in enumerate(shards):
        write_shard(data / f"{number}.jsonl", shard)
    return [row for shard in shards for row in shard]


def start_build(data, out, *flags):
    command = [*COMMAND, "build", data, "--out", out, "--json", *SLOW_FLAGS, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)


def count_receipts(out):
    return len(list(out.glob("_prep/receipts/*.json")))


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def find_busy_workers(parent, data):
    workers = []
    for process in psutil.Process(parent.pid).children(recursive=True):
        with suppress(psutil.Error):
            workers += [(process, file.path) for file in process.open_files() if file.path.startswith(str(data))]
    return workers


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_killed_workers_unit_is_retried(data, out, request, engine):
    rows = make_documents(15_000)
    write_shard(data / "a.jsonl.gz", gzip.compress(encode_jsonl(rows), 1))
    head = request.getfixturevalue("ray_head") if engine == "ray" else None
    driver = start_build(data, out, *(["--ray-address", head.address] if head else []))
    [(worker, _)] = wait_until(lambda: find_busy_workers(head.process if head else driver, data), "a busy worker")
    worker.kill()
    _, errors = driver.communicate()
    assert driver.returncode == 0, errors
    assert "retrying" in errors
    assert read_stored_rows(out) == rows


def test_a_unit_that_exhausts_its_retries_is_reported_and_other_receipts_are_kept(data, out):
    write_shard(data / "failing.jsonl.gz", gzip.compress(encode_jsonl(make_documents(15_000)), 1))
    write_shard(data / "valid.jsonl", make_documents(3000))
    driver = start_build(data, out, "--retries", "1")
    while driver.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for worker, path in find_busy_workers(driver, data):
                if "failing" in path:
                    worker.kill()
    assert driver.returncode == 1
    assert "failing.jsonl.gz failed in 2 attempts" in driver.communicate()[1]
    assert not (out / "index.json").exists()
    assert run_json("build", data, "--out", out, *SLOW_FLAGS)["sources_reused"] == 1


@pytest.mark.parametrize(
    ("signal_number", "engine"),
    [(signal.SIGKILL, "local"), (signal.SIGINT, "local"), (signal.SIGTERM, "local"), (signal.SIGKILL, "ray")],
)
def test_a_killed_driver_keeps_the_previous_version_and_receipts_and_its_workers_exit(
    data, out, rows, signal_number, engine
):
    build(data / "0.jsonl", out)
    driver = start_build(data, out, "--engine", engine)
    wait_until(lambda: count_receipts(out) >= 3, "finished units", 120)
    descendants = psutil.Process(driver.pid).children(recursive=True)
    (os.killpg if signal_number == signal.SIGINT else os.kill)(driver.pid, signal_number)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            if "Agent" in "".join(process.cmdline()[:1]):  # Ray's two idle agents exit only after a minute
                process.kill()
    wait_until(lambda: all(map(has_exited, descendants)), "the workers to end")
    assert "Traceback" not in driver.communicate()[1]
    assert driver.returncode == (-signal_number if signal_number == signal.SIGKILL else 130)
    assert read_stored_rows(out) == rows[:3000]
    assert run_json("build", data, "--out", out, *SLOW_FLAGS)["sources_reused"] >= 2
    assert read_stored_rows(out) == rows
    assert not any(partial.stat().st_size for partial in out.glob(".zephon-prep-partial-*"))


def test_a_deduplicating_build_that_is_killed_while_it_writes_resumes(data, out, rows):
    write_shard(data / "copies.jsonl", rows[::100])
    flags = ["--dedup", "near", "--where", "id >= 0"]  # a filter makes it store the rows between its stages
    driver = start_build(data, out, *flags)
    wait_until(lambda: list(out.glob("chunk-*")), "the first chunk", 120)
    os.killpg(driver.pid, signal.SIGKILL)
    driver.communicate()
    assert not (out / "index.json").exists()
    summary = run_json("build", data, "--out", out, *SLOW_FLAGS, *flags)
    assert (summary["sources_converted"], summary["rows_removed"]["near_duplicate"]) == (0, len(rows) // 100)
    assert sorted(read_stored_rows(out), key=lambda row: row["id"]) == rows


def test_a_full_disk_is_reported_without_a_traceback(data, out, rows):
    out.mkdir()
    command = " ".join(map(str, [*COMMAND, "build", data, "--out", out]))
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = f"mount -t tmpfs -o size=1m tmpfs {out}"
    if subprocess.run(["sh", "-c", '"$@"', "sh", *small_disk, mount], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk here")
    result = subprocess.run([*small_disk, f"{mount}; {command}; echo $?; ls -A {out}"], capture_output=True, text=True)
    assert "The disk is full" in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout.split() == ["1", "_prep"]
