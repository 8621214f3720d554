"""--task-cpus, --task-gpus and --task-memory, Ray's metrics, and the progress line."""

import os
import re
import time
from types import SimpleNamespace

import pyarrow as pa
import pytest
import requests

from tests.support.datasets import hash_chunks, make_documents, read_stored_rows, write_shard
from tests.support.servers import RayHead, wait_until
from zephon_prep import PrepError, UsageError, build, reindex
from zephon_prep.engines import progress, ray_actors
from zephon_prep.engines.capacity import count_slots
from zephon_prep.engines.engine import ProgressUpdate, Task
from zephon_prep.engines.scheduler import Scheduler, SourceTask
from zephon_prep.errors import ShardError
from zephon_prep.options.models import EngineOptions
from zephon_prep.options.transforms import TaskResources
from zephon_prep.storage import Storage


def run_tasks(scheduler, work, task_count, resources):
    tasks = [SourceTask(lambda storage: work, index, 1, 10**8, resources) for index in range(task_count)]
    return [outcome for _, outcome in scheduler.run_source_tasks(tasks, "testing", Storage(), [], "s3://unused")]


def create_probe(directory, worker_count):
    """Return work that waits until `worker_count` processes have run it, and then describes its own."""
    directory.mkdir()

    def describe_worker(report_progress):
        (directory / str(os.getpid())).touch()
        while len(os.listdir(directory)) < worker_count:
            time.sleep(0.02)
        return os.getpid(), os.getenv("CUDA_VISIBLE_DEVICES"), os.getenv("OMP_NUM_THREADS")

    return describe_worker


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ((1, 0, 0), 8),
        ((3, 0, 0), 2),
        ((0.1, 0, 0), 80),
        ((1, 0.4, 0), 4),
        ((1, 2, 0), 1),
        ((1, 3, 0), 0),
        ((1, 0, 3e9), 3),
    ],
)
def test_slot_counts(resources, expected):
    assert count_slots({"CPU": 8, "GPU": 2, "memory": 10**10}, TaskResources(*resources)) == expected


@pytest.mark.parametrize(
    ("devices", "gpus", "expected"),
    [("4,6", 1, ["4", "6"]), ("4,6", 0.5, ["4", "4", "6", "6"]), ("0,1,2,3,4", 2, ["0,1", "2,3"])],
)
def test_each_local_worker_keeps_its_own_devices(tmp_path, monkeypatch, devices, gpus, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    with Scheduler(EngineOptions(workers=5)) as scheduler:
        outcomes = run_tasks(scheduler, create_probe(tmp_path / "pids", len(expected)), 9, TaskResources(1, gpus, 0))
    assert sorted(device for _, device, _ in set(outcomes)) == expected


def test_the_replacement_of_a_local_worker_takes_its_device(tmp_path, monkeypatch):
    def exit_once(report_progress):
        if os.environ["CUDA_VISIBLE_DEVICES"] == "0" and not (tmp_path / "exited").exists():
            (tmp_path / "exited").touch()
            os._exit(1)
        return probe(report_progress)[1]

    probe = create_probe(tmp_path / "pids", 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with Scheduler(EngineOptions(workers=2)) as scheduler:
        assert sorted(run_tasks(scheduler, exit_once, 2, TaskResources(1, 1, 0))) == ["0", "1"]


def test_resources_are_stored_and_change_no_chunk(data, out, monkeypatch):
    def require_device(batch):
        assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]) == ("3", "1")
        return batch

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    write_shard(data / "a.jsonl", make_documents(5))
    build(data, out, transform=require_device, task_gpus=1, task_memory="100MB", shuffle=0)
    before = hash_chunks(out)
    result = reindex(out, transform=require_device, task_memory="200MB")
    assert (result.sources_converted, hash_chunks(out)) == (0, before)
    write_shard(data / "b.jsonl", make_documents(5, 5))
    result = reindex(out, transform=require_device)
    assert (result.rows, result.options["task_gpus"], result.options["task_memory"]) == (10, 1, 200_000_000)


@pytest.mark.parametrize("option", [{"task_cpus": 10_000}, {"task_gpus": 0.5}, {"task_memory": "900TB"}])
def test_a_request_beyond_this_machine_is_reported(data, out, monkeypatch, option):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_shard(data / "a.jsonl", make_documents(5))
    with pytest.raises(PrepError, match="(?s)this machine does not have that.* 0 GPU"):
        build(data, out, transform=lambda batch: batch, **option)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_gpus": 1.5}, "whole number"),
        ({"task_memory": 8}, "Give a unit"),
        ({"task_cpus": 0}, "task_cpus"),
        ({"task_cpus": 2, "transform": []}, "needs --transform"),
        ({"batch_rows": 2, "transform": None}, "needs --transform"),
        ({"transform": [len, 3]}, "a list of them"),
    ],
)
def test_invalid_options(data, out, options, message):
    with pytest.raises(UsageError, match=message):
        build(data, out, **{"transform": len} | options)


@pytest.fixture(scope="module")
def gpu_head():
    head = RayHead(dashboard=False)
    head.command.append("--num-gpus=2")
    with head:
        yield head


@pytest.mark.ray
def test_a_class_is_constructed_once_on_each_logical_gpu(gpu_head, data, out, tmp_path):
    class Tag:
        def __init__(self):
            self.instance = os.urandom(8).hex()

        def __call__(self, batch):
            import ray

            resources = ray.get_runtime_context().get_assigned_resources()
            assert resources == {"CPU": 1, "GPU": 1, "memory": 300_000_000}, resources
            (tmp_path / os.environ["CUDA_VISIBLE_DEVICES"]).touch()
            while not ((tmp_path / "0").exists() and (tmp_path / "1").exists()):
                time.sleep(0.02)
            return pa.table({"instance": [self.instance], "device": [os.environ["CUDA_VISIBLE_DEVICES"]]})

    write_shard(data / "a.jsonl", make_documents(500, length=10_000))
    options = {"task_gpus": 1, "task_memory": "300MB", "chunk_size": "1MB", "ray_address": gpu_head.address}
    assert build(data, out, transform=Tag, **options).units > 3
    assert sorted(device for _, device in {(row["instance"], row["device"]) for row in read_stored_rows(out)}) == [
        "0",
        "1",
    ]


@pytest.mark.ray
def test_a_cluster_reports_an_infeasible_request_and_exports_metrics(gpu_head, tmp_path, monkeypatch):
    import ray

    def exit_once(report_progress):
        if not (tmp_path / "exited").exists():
            (tmp_path / "exited").touch()
            os._exit(1)
        return SimpleNamespace(rows=7)

    def raise_error(report_progress):
        raise ShardError("corrupt")

    def read_counters():
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        text = requests.get(f"http://127.0.0.1:{port}/metrics", headers=token).text
        matches = re.findall(r'(?m)^ray_zephon_prep_(\w+)_total{.*stage="testing".*} (\S+)$', text)
        return {name: float(value) for name, value in matches}

    monkeypatch.setattr(ray_actors, "AUTOSCALER_CHECK_INTERVAL_SECONDS", 1)
    monkeypatch.setattr(ray_actors, "MAX_IDLE_AUTOSCALER_CHECKS", 1)
    with Scheduler(EngineOptions(ray_address=gpu_head.address)) as scheduler:
        run_tasks(scheduler, exit_once, 2, TaskResources(2, 0.5, 0))
        list(scheduler.run([Task(raise_error, "corrupt", 1)], "testing"))
        port = ray.nodes()[0]["MetricsExportPort"]
        with pytest.raises(PrepError, match="(?s)requests 1 CPU, 3 GPU, but no node has that.*2 CPU, 2 GPU"):
            run_tasks(scheduler, exit_once, 1, TaskResources(1, 3, 0))
    expected = {"tasks": 2, "rows": 14, "bytes": 2, "retries": 1, "failures": 1}
    wait_until(lambda: time.sleep(0.5) or read_counters() == expected, "the counters")


def test_progress_counts_only_finished_work(monkeypatch, capsys):
    def display_line():
        meter.refresh()
        return capsys.readouterr().err

    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    meter = progress.ProgressMeter("converting", 2, 1000, quiet=False)
    meter.running["first"] = ProgressUpdate(row_count=32, byte_count=1000)
    assert re.fullmatch(r"converting:   0% \[\S+, 0/2 tasks, 32 rows]\n", display_line())
    meter.running.clear()
    meter.add_finished_task(50, 999)
    assert re.fullmatch(r"converting:  99% \[\S+, \S+B/s, 1/2 tasks, 50 rows]\n", display_line())
    meter.add_finished_task(1, 1)
    assert "100%" in display_line()
