"""versions, rollback and gc."""

import os
import shutil
import subprocess
import threading

import pytest

from tests.support.datasets import (
    COMMAND,
    assert_both_read,
    make_documents,
    read_stored_rows,
    run_cli,
    run_json,
    snapshot_files,
    write_shard,
)
from zephon_prep import PrepError, build, gc, reindex, rollback, verify, versions
from zephon_prep.catalog import lease
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.catalog.lease import Lease
from zephon_prep.storage import Storage

A, B, C = (make_documents(10, start) for start in (0, 100, 200))


@pytest.fixture
def three_versions(data, out):
    """Publish three versions, with the rows A; A and B; C."""
    write_shard(data / "a.jsonl", A)
    build(data, out)
    write_shard(data / "b.jsonl", B)
    reindex(out)
    (data / "a.jsonl").unlink()
    write_shard(data / "b.jsonl", C)
    reindex(out, allow_removed=True)


def test_versions_show_what_changed(three_versions, out):
    fields = ["version", "rows", "sources_added", "sources_changed", "sources_removed", "current"]
    listed = [[entry[name] for name in fields] for entry in run_json("versions", out)["versions"]]
    assert listed == [[1, 10, 1, 0, 0, False], [2, 20, 1, 0, 0, False], [3, 10, 0, 1, 1, True]]
    assert run_cli("versions", out).stdout.splitlines()[-1].endswith("current")


def test_a_rollback_holds_until_it_is_released(three_versions, data, out):
    assert "Version 4 restores version 2" in run_cli("rollback", out, 2).stdout
    assert not rollback(out, 2).published
    assert_both_read(out, A + B)
    held = run_cli("reindex", out, "--allow-removed")
    assert held.returncode == 0
    assert "--release" in held.stderr
    with pytest.raises(PrepError, match="held"):
        build(data, out, allow_removed=True)
    assert read_stored_rows(out) == A + B
    released = reindex(out, release=True, allow_removed=True)
    assert (released["version"], released["sources_converted"]) == (5, 0)
    assert read_stored_rows(out) == C


def test_rollback_rejects_an_unknown_or_incomplete_version(three_versions, out):
    with pytest.raises(PrepError, match="no version 9; it keeps versions 1 to 3"):
        rollback(out, 9)
    directory = DatasetDirectory(str(out), Storage())
    (out / directory.read_version(directory.read_head().version.history[0].id).chunks[0].filename).unlink()
    with pytest.raises(PrepError, match="chunks are missing"):
        rollback(out, 1)
    assert read_stored_rows(out) == C


def test_gc_deletes_only_unreferenced_chunks_and_records(three_versions, out):
    foreign_files = [
        write_shard(out / name, b"x") for name in ("notes.txt", "chunk-0-0.bin", "_prep/receipts/mine.json")
    ]
    orphan = write_shard(out / f"chunk-{'0' * 32}.bin", b"left by a killed build")
    snapshot = snapshot_files(out)
    planned = run_json("gc", out, "--keep", 2, "--dry-run")
    assert (planned["chunks_deleted"], snapshot_files(out)) == (2, snapshot)
    assert gc(out).deleted == [str(orphan)]
    assert set(gc(out, keep=2).deleted) == set(planned["deleted"]) - {str(orphan)}
    assert [entry.version for entry in versions(out).versions] == [2, 3]
    assert all(path.exists() for path in foreign_files)
    assert reindex(out)["sources_converted"] == 0
    rollback(out, 2)
    assert read_stored_rows(out) == A + B


def test_gc_rejects_a_directory_without_a_dataset(out):
    write_shard(out / f"chunk-{'0' * 32}.bin", b"x")
    snapshot = snapshot_files(out)
    with pytest.raises(PrepError, match="no published dataset"):
        gc(out)
    assert snapshot_files(out) == snapshot


def test_gc_fails_while_a_writer_is_active_and_a_writer_waits_for_gc(three_versions, data, out):
    directory = DatasetDirectory(str(out), Storage())
    with Lease(directory, "writer") as writer:
        writer.acquire()
        with pytest.raises(PrepError, match="a build is running"):
            gc(out, keep=1)
    assert len(versions(out).versions) == 3
    with Lease(directory, "gc") as collector:
        collector.acquire()
        process = subprocess.Popen([*COMMAND, "rollback", out, "1"], stderr=subprocess.PIPE, text=True)
        assert "waiting for gc" in process.stderr.readline()
        for chunk in directory.read_version(directory.read_head().version.history[0].id).chunks:
            (out / chunk.filename).unlink()
    assert "chunks are missing" in process.communicate()[1]
    assert read_stored_rows(out) == C


def test_gc_stops_if_its_lease_may_have_expired(three_versions, out, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.0)
    with pytest.raises(PrepError, match="lease expired"):
        gc(out, keep=1)
    assert len(versions(out).versions) == 3


def test_gc_racing_builds_that_reuse_old_chunks(data, out):
    write_shard(data / "a.jsonl", A)
    build(data, out)
    done, deleted_counts = threading.Event(), []

    def run_gc_repeatedly():
        while not done.wait(0.003):
            try:
                deleted_counts.append(gc(out, keep=1).chunks_deleted)
            except PrepError as error:
                assert "a build is running" in str(error)

    collector = threading.Thread(target=run_gc_repeatedly)
    collector.start()
    try:
        for iteration in range(8):
            build(data, out, compression=["none", "zstd"][iteration % 2])
            assert read_stored_rows(out) == A
    finally:
        done.set()
        collector.join()
    assert deleted_counts
    assert verify(out).ok


def test_reindex_rollback_and_gc_in_a_bucket(data, bucket):
    url = f"{bucket}/web"
    write_shard(data / "a.jsonl", A)
    build(data, url)
    write_shard(data / "a.jsonl", B + C)
    assert reindex(url)["version"] == 2
    assert rollback(url, 1).version == 3
    assert gc(url, keep=1).chunks_deleted == 1
    assert [(entry.version, entry.rows, entry.held) for entry in versions(url).versions] == [(3, 10, True)]
    assert verify(url).ok


def test_a_copy_verifies_even_without_its_records(three_versions, out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("_prep"))
    assert verify(copy).ok


def test_a_writer_waits_for_a_paused_gc_on_this_machine(three_versions, out):
    with Lease(DatasetDirectory(str(out), Storage()), "gc") as paused:
        paused.acquire()
        os.utime(next((out / "_prep" / "active").iterdir()), (1, 1))
        process = subprocess.Popen([*COMMAND, "rollback", out, "1"], stderr=subprocess.PIPE, text=True)
        assert "waiting for gc" in process.stderr.readline()
    assert process.communicate()[1] == "" and process.returncode == 0


def test_gc_fences_a_writer_that_paused_before_publishing_to_a_bucket(data, bucket, monkeypatch):
    url, compare_and_swap, deleted_counts = f"{bucket}/web", Storage.compare_and_swap, []
    write_shard(data / "a.jsonl", A)
    build(data, url)
    write_shard(data / "a.jsonl", B)

    def swap_after_gc(storage, location, *arguments):
        if location.endswith("/index.json"):
            monkeypatch.setattr(Storage, "compare_and_swap", compare_and_swap)
            with monkeypatch.context() as paused:
                paused.setattr(lease, "_is_expired", lambda entry, now: "/writer-" in entry.url)
                deleted_counts.append(gc(url).chunks_deleted)
        return compare_and_swap(storage, location, *arguments)

    monkeypatch.setattr(Storage, "compare_and_swap", swap_after_gc)
    assert reindex(url)["version"] == 2
    assert deleted_counts == [1] and verify(url).ok


def test_a_rollback_to_a_modified_chunk_is_refused(three_versions, out):
    directory = DatasetDirectory(str(out), Storage())
    path = out / directory.read_version(directory.read_head().version.history[0].id).chunks[0].filename
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(PrepError, match="do not match their checksums"):
        rollback(out, 1)
