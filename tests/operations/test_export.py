"""`export`: versions, splits, resuming, and the output directory."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.datasets import COMMAND, make_documents, read_stored_rows, run_cli, snapshot_files, write_shard
from tests.support.servers import wait_until
from zephon_prep import PrepError, build, export, gc
from zephon_prep.catalog.directory import DatasetDirectory
from zephon_prep.engines.scheduler import Scheduler
from zephon_prep.operations.export.directory import ExportDirectory
from zephon_prep.storage import Storage

SMALL = {"chunk_size": "20kB"}
ROWS = make_documents(300)


@pytest.fixture
def dataset(data, tmp_path):
    write_shard(data / "a.jsonl", ROWS)
    build(data, tmp_path / "dataset", **SMALL)
    return tmp_path / "dataset"


def read_parquet_rows(out, split="train"):
    return [row for path in sorted(out.glob(f"data/{split}-*")) for row in pq.read_table(path).to_pylist()]


def read_manifest(out):
    return json.loads((out / "_prep" / "export.json").read_bytes())


def add_shard(data, dataset):
    write_shard(data / "b.jsonl", rows := make_documents(100, 300))
    build(data, dataset, **SMALL)
    return rows


def test_order_is_kept_and_a_second_run_writes_nothing(dataset, out):
    plan = export(dataset, out, to="parquet", file_size="30kB", dry_run=True)
    assert not out.exists()
    summary = export(dataset, out, to="parquet", file_size="30kB")
    assert (summary.version, summary.rows, summary.files_written) == (1, 300, plan.files_written)
    assert summary.files_written > 2
    assert read_parquet_rows(out) == ROWS
    before = snapshot_files(out)
    result = run_cli("export", dataset, "--to", "parquet", "--out", out, "--file-size", "30kB")
    assert "is up to date" in result.stdout
    assert snapshot_files(out) == before


def test_missing_and_truncated_files_are_written_again(dataset, out):
    export(dataset, out, to="parquet", file_size=1)
    first, second, *others = sorted(out.glob("data/*"))
    first.unlink()
    os.truncate(second, 10)
    summary = export(dataset, out, to="parquet", file_size=1)
    assert (summary.files_written, summary.files_reused) == (2, len(others))
    assert read_parquet_rows(out) == ROWS


@pytest.mark.parametrize("names", [("train", "val"), ("en-US", "en_US", "a[1] é")])
@pytest.mark.parametrize("format_name", ["parquet", "jsonl"])
def test_build_finds_the_splits_again(data, tmp_path, out, names, format_name):
    expected = {name: make_documents(5, 5 * index) for index, name in enumerate(names)}
    for name, rows in expected.items():
        write_shard(data / name / "a.jsonl", rows)
    build(data / "{split}" / "a.jsonl", tmp_path / "dataset")
    assert export(tmp_path / "dataset", out, to=format_name).splits.keys() == expected.keys()
    build(out, tmp_path / "again")
    assert {name: read_stored_rows(tmp_path / "again" / name) for name in names} == expected


@pytest.mark.parametrize("format_name", ["parquet", "jsonl"])
def test_duckdb_and_datasets_read_a_complete_export_and_no_other(data, tmp_path, out, monkeypatch, format_name):
    duckdb, datasets = pytest.importorskip("duckdb"), pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    write_shard(data / "a.jsonl", ROWS)
    build(data, dataset := tmp_path / "dataset", val_fraction=0.2, **SMALL)
    expected = {name: read_stored_rows(dataset / name) for name in ("train", "val")}
    chunk = next((dataset / "train").glob("chunk-*"))
    content = chunk.read_bytes()
    chunk.write_bytes(content[::-1])
    with pytest.raises(PrepError, match="corrupt"):
        export(dataset, out, to=format_name, file_size=1)
    assert len(list(out.glob("data/train-*"))) > 2
    for pattern in ("**/*", "data/*", "data/train-*"):
        with pytest.raises(duckdb.Error):
            duckdb.sql(
                f"FROM read_{format_name.removesuffix('l')}(?)", params=[f"{out}/{pattern}.{format_name}"]
            ).fetchall()
    with pytest.raises((ValueError, datasets.exceptions.DatasetGenerationError)):
        datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    with pytest.raises(PrepError):
        build(out, tmp_path / "again")

    chunk.write_bytes(content)
    assert export(dataset, out, to=format_name, file_size=1).files_written == 1
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert {name: split.to_list() for name, split in loaded.items()} == expected
    for name, rows in expected.items():
        query = duckdb.sql(
            f"FROM read_{format_name.removesuffix('l')}(?)", params=[f"{out}/data/{name}-*.{format_name}"]
        )
        assert query.fetchall() == [tuple(row.values()) for row in rows]


def test_a_killed_export_resumes(data, tmp_path, out):
    write_shard(data / "a.jsonl", rows := make_documents(6000))
    build(data, dataset := tmp_path / "dataset", **SMALL)
    command = [*COMMAND, "export", dataset, "--to", "parquet", "--out", out, "--file-size", "1", "--workers", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, process_group=0) as process:
        while len(list(out.glob("data/*.parquet"))) < 3:  # without sleeping, which the export could outrun
            assert process.poll() is None
        os.killpg(process.pid, signal.SIGKILL)
    assert not read_manifest(out)["complete"]
    with pytest.raises(pa.ArrowInvalid):
        read_parquet_rows(out)
    wait_until(lambda: not is_running(out), "the worker's exit")
    finished = {path: path.stat().st_ino for path in out.glob("data/*.parquet") if "INCOMPLETE" not in path.name}
    summary = export(dataset, out, to="parquet", file_size=1)
    assert summary.files_written
    assert summary.files_reused == len(finished)
    assert {path: path.stat().st_ino for path in finished} == finished
    assert len(os.listdir(out / "data")) == summary.files_written + summary.files_reused
    assert read_manifest(out)["complete"]
    assert read_parquet_rows(out) == rows


def is_running(out):
    return any(str(out) in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def test_a_new_version_replaces_every_file(data, dataset, out):
    export(dataset, out, to="parquet", file_size=1)
    old_paths = set(out.glob("data/*"))
    added = add_shard(data, dataset)
    summary = export(dataset, out, to="parquet", file_size=1)
    assert (summary.version, summary.files_deleted) == (2, len(old_paths))
    assert old_paths.isdisjoint(out.glob("data/*"))
    assert read_parquet_rows(out) == ROWS + added
    export(dataset, out, to="parquet", version=1)
    assert read_parquet_rows(out) == ROWS
    gc(dataset, keep=1)
    with pytest.raises(PrepError, match="no version 1"):
        export(dataset, out, to="parquet", version=1)


def test_an_interrupted_update_of_the_splits_is_not_exported(data, tmp_path, out, monkeypatch):
    write_shard(data / "a.jsonl", ROWS)
    build(data, dataset := tmp_path / "dataset", val_fraction=0.2)
    write_shard(data / "b.jsonl", make_documents(100, 300))
    publish = DatasetDirectory.publish

    def publish_only_val(directory, *arguments):
        if directory.url.endswith("train"):
            raise PrepError("interrupted")
        return publish(directory, *arguments)

    monkeypatch.setattr(DatasetDirectory, "publish", publish_only_val)
    with pytest.raises(PrepError, match="interrupted"):
        build(data, dataset, val_fraction=0.2)
    assert export(dataset, out, to="parquet").version == 1
    assert read_parquet_rows(out, "val") != read_stored_rows(dataset / "val")
    assert sorted(read_parquet_rows(out) + read_parquet_rows(out, "val"), key=lambda row: row["id"]) == ROWS


def test_a_superseded_export_adds_no_file(data, dataset, out, monkeypatch):
    run_source_tasks, added = Scheduler.run_source_tasks, []

    def run_after_another_export(*arguments):
        monkeypatch.setattr(Scheduler, "run_source_tasks", run_source_tasks)
        added.extend(add_shard(data, dataset))
        export(dataset, out, to="parquet")
        return run_source_tasks(*arguments)

    monkeypatch.setattr(Scheduler, "run_source_tasks", run_after_another_export)
    with pytest.raises(PrepError, match="another export"):
        export(dataset, out, to="parquet")
    assert read_parquet_rows(out) == ROWS + added


@pytest.mark.parametrize("name", ["notes.txt", "data/train-00000-of-00001.parquet", "a/b/c"])
def test_a_foreign_directory_is_refused(dataset, out, name):
    write_shard(out / name, b"text")
    before = snapshot_files(out)
    with pytest.raises(PrepError, match="did not write"):
        export(dataset, out, to="parquet")
    assert snapshot_files(out) == before


def test_only_the_same_dataset_and_format_replace_an_export(data, dataset, tmp_path, out):
    export(dataset, out, to="parquet")
    write_shard(out / "README.md", b"A card that the user wrote.")
    build(data, tmp_path / "other")
    before = snapshot_files(out)
    for path, format_name in ((dataset, "jsonl"), (tmp_path / "other", "parquet")):
        with pytest.raises(PrepError, match="holds the parquet export"):
            export(path, out, to=format_name)
    with pytest.raises(PrepError, match="did not write"):
        export(dataset, dataset, to="parquet")
    assert snapshot_files(out) == before
    assert not export(shutil.move(dataset, tmp_path / "moved"), out, to="parquet").files_written
    write_shard(out / "data" / "extra.parquet", ROWS)
    with pytest.raises(PrepError, match=r"extra\.parquet"):
        export(tmp_path / "moved", out, to="parquet")


def test_a_missing_chunk_leaves_the_earlier_export(dataset, out):
    export(dataset, out, to="parquet")
    next(dataset.glob("chunk-*")).unlink()
    with pytest.raises(PrepError, match="is missing"):
        export(dataset, out, to="parquet", file_size=1)
    assert read_parquet_rows(out) == ROWS


def test_export_between_buckets(data, bucket, tmp_path):
    write_shard(data / "a.jsonl", ROWS)
    build(data, f"{bucket}/dataset", **SMALL)
    export(f"{bucket}/dataset", f"{bucket}/files", to="parquet", file_size="40kB")
    added = add_shard(data, f"{bucket}/dataset")
    summary = export(f"{bucket}/dataset", f"{bucket}/files", to="parquet", file_size="40kB")
    sizes = ExportDirectory(f"{bucket}/files/data", Storage()).list_sizes()
    assert {f"data/{name}": size for name, size in sizes.items()} == summary.splits["train"].files
    build(f"{bucket}/files", tmp_path / "again")
    assert read_stored_rows(tmp_path / "again") == ROWS + added
    with pytest.raises(PrepError, match="did not write"):
        export(f"{bucket}/dataset", bucket, to="parquet")


def test_ray_writes_the_same_files(dataset, tmp_path, ray_head):
    export(dataset, tmp_path / "local", to="parquet", file_size="40kB")
    flags = ["--to", "parquet", "--file-size", "40kB", "--ray-address", ray_head.address]
    result = run_cli("export", dataset, "--out", tmp_path / "ray", *flags)
    assert result.returncode == 0, result.stderr
    local, ray = (
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{name}/data/*")} for name in ("local", "ray")
    )
    assert local == ray
