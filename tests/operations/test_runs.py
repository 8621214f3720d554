import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.datasets import COMMAND, make_documents, read_index, run_cli, snapshot_files, write_shard
from tests.support.servers import wait_until
from zephon_prep import PrepError, build, fetch, gc, index, reindex, rollback, runs, versions
from zephon_prep.catalog import heartbeat
from zephon_prep.catalog import runs as run_records
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.operations import reindex as reindex_module
from zephon_prep.storage import Storage


def list_outcomes(directory):
    return [(run.operation, run.outcome) for run in runs(directory).runs]


def read_all_bytes(directory):
    return b"".join(content for _, content in snapshot_files(directory).values())


@pytest.fixture
def dataset(data, out):
    build(write_shard(data / "a.jsonl", make_documents(10)).parent, out)
    return out


def test_each_command_leaves_one_record_and_no_version(dataset, data):
    published = (dataset / "index.json").read_bytes()
    reindex(dataset)
    reindex(dataset, dry_run=True), gc(dataset, dry_run=True), rollback(dataset, 1, dry_run=True)
    write_shard(data / "b.jsonl", b"not JSON\n")
    with pytest.raises(PrepError):
        reindex(dataset)
    assert (dataset / "index.json").read_bytes() == published
    write_shard(data / "b.jsonl", make_documents(5, 10))
    build(data, dataset), rollback(dataset, 1), reindex(dataset), gc(dataset)
    with pytest.raises(PrepError, match="held"):
        build(data, dataset)
    assert list_outcomes(dataset) == [
        ("build", "succeeded"),
        ("reindex", "unchanged"),
        ("reindex", "failed"),
        ("build", "succeeded"),
        ("rollback", "succeeded"),
        ("reindex", "held"),
        ("gc", "unchanged"),
        ("build", "held"),
    ]
    failed, succeeded = runs(dataset).runs[2:4]
    assert "b.jsonl" in failed.error and failed.started <= failed.ended
    assert (succeeded.version, succeeded.counts["rows"], succeeded.error, succeeded.ray_job_id) == (2, 15, None, None)
    assert runs(dataset, last=2).runs == runs(dataset).runs[-2:]


def test_fetch_and_index_directories(data, out):
    write_shard(data / "a.jsonl", make_documents(10))
    fetch(data, out), reindex(out), index(data), reindex(data)
    assert list_outcomes(out) == [("fetch", "succeeded"), ("reindex", "unchanged")]
    assert list_outcomes(data) == [("reindex", "unchanged")]
    build(out, built := out.parent / "built")
    reindex(out)
    assert reindex(built).sources_converted == 0


def test_each_round_of_a_schedule_is_a_run(dataset, monkeypatch):
    def interrupt_third_round(summary):
        if len(list_outcomes(dataset)) == 4:
            raise KeyboardInterrupt
        return "done"

    monkeypatch.setattr(reindex_module, "_describe_outcome", interrupt_third_round)
    reindex(dataset, every="0.01s")
    assert list_outcomes(dataset)[1:] == [("reindex", "unchanged")] * 3


def test_max_age(dataset, data, monkeypatch):
    assert run_cli("runs", dataset, "--max-age", "26h").returncode == 0
    write_shard(data / "b.jsonl", b"not JSON \x1b[2J\n")
    with pytest.raises(PrepError):
        reindex(dataset)
    gc(dataset)
    result = run_cli("runs", dataset, "--max-age", "26h")
    assert result.returncode == 1 and "\x1b" not in result.stdout
    assert "the last update, the reindex of" in result.stdout and "b.jsonl" in result.stdout.partition("FAILED")[2]
    assert run_cli("runs", dataset).returncode == 0
    write_shard(data / "b.jsonl", make_documents(5, 10))
    reindex(dataset), rollback(dataset, 1)
    assert runs(dataset, max_age="26h").ok

    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + 27 * 3600)
    reindex(dataset), gc(dataset)
    summary = runs(dataset, max_age="26h")
    assert not summary.ok and "27.0 h ago" in summary.reason and "--release" in summary.reason
    reindex(dataset, release=True)
    assert runs(dataset, max_age="26h").ok


def test_no_record_is_written_to_a_foreign_or_mistyped_directory(dataset, data, tmp_path):
    write_shard(tmp_path / "documents" / "notes.txt", b"mine")
    fetch(data, tmp_path / "fetched"), index(data)
    before, names = snapshot_files(tmp_path), sorted(tmp_path.rglob("*"))
    for directory in (tmp_path / "documents", tmp_path / "typo", tmp_path / "fetched", data):
        for command in (gc, lambda path: rollback(path, 1), lambda path: build(tmp_path / "absent", path)):
            with pytest.raises(PrepError):
                command(directory)
    for command in (reindex, runs, lambda path: fetch(tmp_path / "absent", path)):
        with pytest.raises(PrepError):
            command(tmp_path / "typo")
    with pytest.raises(PrepError, match="left untouched"):
        fetch(data, dataset)
    assert (snapshot_files(tmp_path), sorted(tmp_path.rglob("*"))) == (before, names)


def test_a_failed_first_build_is_recorded_once_it_has_written_or_if_the_directory_is_empty(data, out, tmp_path):
    def fail(batch):
        raise ValueError("no model")

    with pytest.raises(PrepError):
        build(write_shard(data / "a.jsonl", make_documents(10)), out, transform=fail)
    (tmp_path / "empty").mkdir()
    for directory in (out, tmp_path / "empty"):
        with pytest.raises(PrepError):
            build(data / "absent", directory)
    assert list_outcomes(out) == [("build", "failed")] * 2
    assert "absent" in runs(tmp_path / "empty", max_age="1h").reason
    assert build(data, out).version == 1


def test_a_record_that_cannot_be_written_does_not_fail_the_run(data, out, caplog):
    write_shard(out / "_prep" / "runs", b"a file in place of the directory")
    assert build(write_shard(data / "a.jsonl", make_documents(10)), out).published
    assert "this run was not recorded" in caplog.text


def test_records_are_bounded_and_keep_the_last_update_and_success(dataset, data, monkeypatch):
    monkeypatch.setattr(run_records, "MAX_RECORDS", 3)
    for _ in range(2):
        with pytest.raises(PrepError):
            build(data / "absent", dataset)
    for _ in range(5):
        gc(dataset)
    assert list_outcomes(dataset) == [("build", "succeeded"), ("build", "failed"), *[("gc", "unchanged")] * 3]
    reindex(dataset)
    assert len(list((dataset / "_prep" / "runs").iterdir())) == 3
    min((dataset / "_prep" / "runs").iterdir()).write_bytes(b"\xff corrupt")
    assert list_outcomes(dataset) == [("gc", "unchanged"), ("reindex", "unchanged")]


def test_errors_are_redacted(dataset, data, monkeypatch):
    def fail(batch):
        raise ValueError("https://user:pass-1@host/a?X-Amz-Signature=sig-2 with env-secret-3, option-secret-4 \ud800")

    monkeypatch.setenv("SERVICE_API_KEY", "env-secret-3")
    with pytest.raises(PrepError):
        build(data, dataset, transform=fail, source_options={"headers.Authorization": "Bearer option-secret-4"})
    assert "https://host/a with ***, ***" in runs(dataset).runs[-1].error
    assert not any(secret in read_all_bytes(dataset) for secret in (b"pass-1", b"sig-2", b"secret-3", b"secret-4"))


def test_gc_after_drop_erases_errors_that_quote_a_row(data, out, tmp_path):
    def quote_row(batch):
        raise ValueError("-".join(["private", "value"]))

    pytest.importorskip("duckdb")
    write_shard(data / "a.jsonl", [{"id": 1, "text": "kept"}, {"id": 2, "text": "private-value"}])
    drop = {"id": f"@{write_shard(tmp_path / 'ids.txt', b'2\n')}"}
    for options in ({}, {"drop": drop}):
        build(data, out, **options)
        with pytest.raises(PrepError, match="private-value"):
            build(data, out, transform=quote_row, **options)
    gc(out, keep=2)
    assert b"private-value" in read_all_bytes(out / "_prep" / "runs")
    gc(out, keep=1)
    assert b"private-value" not in read_all_bytes(out)
    assert "failed: (erased by gc)" in runs(out, max_age="1h").reason


def test_a_live_run_and_a_killed_one_on_this_machine_and_on_another(data, bucket, tmp_path, monkeypatch):
    url, transform = f"{bucket}/web", write_shard(tmp_path / "wait.py", b"import time\ndef wait(_): time.sleep(600)")
    write_shard(data / "a.jsonl", make_documents(10))
    directory = DatasetDirectory(url, Storage())
    with subprocess.Popen([*COMMAND, "build", data, "--out", url, "--transform", f"{transform}:wait"]) as process:
        try:
            wait_until(lambda: run_records.read_runs(directory), "the run's record")
            assert [(run.outcome, run.ended) for run in runs(url).runs] == [("running", None)]
        finally:
            process.send_signal(signal.SIGKILL)
    assert "was killed" in runs(url, max_age="1h").reason
    monkeypatch.setattr(heartbeat, "_get_machine_id", lambda: "another")
    assert list_outcomes(url) == [("build", "running")]
    monkeypatch.setattr(run_records, "EXPIRY_SECONDS", 0.0)
    assert list_outcomes(url) == [("build", "killed")]


def test_a_heartbeat_renews_the_record(dataset, monkeypatch):
    monkeypatch.setattr(heartbeat, "HEARTBEAT_SECONDS", 0.01)
    directory = DatasetDirectory(str(dataset), Storage())
    with run_records.RunRecorder(directory, "gc").activate():
        first = run_records.read_runs(directory)[-1]
        wait_until(lambda: run_records.read_runs(directory)[-1].updated > first.updated, "a heartbeat")


def test_workers_are_still_forked_and_a_submitted_job_is_named(dataset, data, tmp_path):
    code = b"import sys\ndef check(batch):\n    assert 'build' in sys.argv\n    return batch\n"
    job_config = json.dumps({"metadata": {"job_submission_id": "raysubmit_1"}})
    flags = ["--transform", f"{write_shard(tmp_path / 'check.py', code)}:check"]
    environment = os.environ | {"RAY_JOB_CONFIG_JSON_ENV_VAR": job_config}
    result = run_cli("build", data, "--out", dataset, *flags, env=environment)
    assert result.returncode == 0, result.stderr
    assert runs(dataset).runs[-1].ray_job_id == "raysubmit_1"


def test_the_ray_job_id_is_recorded(data, out, ray_head):
    shard = write_shard(data / "a.jsonl", make_documents(10))
    assert run_cli("build", shard, "--out", out, "--ray-address", ray_head.address).returncode == 0
    assert len(bytes.fromhex(runs(out).runs[0].ray_job_id)) == 4


def test_versions_gives_changed_options_and_removed_rows_without_reading_each_version(data, out, monkeypatch):
    pytest.importorskip("duckdb")
    for number in range(5):
        write_shard(data / f"{number}.jsonl", make_documents(10, 10 * number))
        build(data, out, **({"where": "even:id % 2 = 0", "chunk_size": "1MB"} if number > 1 else {}))
    read_version, numbers = DatasetDirectory.read_version, []

    def record_read(directory, version_id):
        numbers.append((version := read_version(directory, version_id)).note.number)
        return version

    monkeypatch.setattr(DatasetDirectory, "read_version", record_read)
    entries = versions(out).versions
    assert sorted(numbers) == [2, 3, read_index(out)["zephon_prep"]["version"]]
    assert [bool(entry.options_changed) for entry in entries] == [False, False, True, False, False]
    assert entries[2].options_changed["where"] == {"from": None, "to": ["even:id % 2 = 0"]}
    assert [(entry.rows_read, entry.rows_removed, entry.rows_written) for entry in entries[1:3]] == [
        (20, {}, 20),
        (30, {"even": 15}, 15),
    ]
    output = run_cli("versions", out).stdout
    assert "added --where even:id % 2 = 0" in output and "--chunk-size 1000000 (was 64000000)" in output
    assert "-25 even" in output
