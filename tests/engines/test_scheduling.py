import ctypes
import json
import os
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from tests.support.datasets import COMMAND, make_documents, read_index, run_cli, write_shard
from tests.support.http_server import FileServer
from tests.support.servers import RayHead, wait_until
from zephon_prep import build
from zephon_prep.cpus import get_cpu_count
from zephon_prep.engines import connection_budget
from zephon_prep.engines.engine import Task
from zephon_prep.engines.scheduler import Scheduler, SourceTask
from zephon_prep.options.models import EngineOptions
from zephon_prep.storage import Storage

HTTP_ENTRIES = [SimpleNamespace(url="http://127.0.0.1/a.jsonl")]  # never requested


def test_tasks_declare_resources_start_largest_first_and_are_bounded(ray_head):
    def get_resources(report_progress):
        import ray

        return ray.get_runtime_context().get_assigned_resources()

    tasks = [Task(get_resources, size, size, memory=123_000_000, cpus=0.5) for size in (10, 10**6, 10**3)]
    with Scheduler(EngineOptions(ray_address=ray_head.address, workers=1)) as scheduler:
        outcomes = list(scheduler.run(tasks, "testing"))
        assert scheduler.engine.get_max_in_flight(1.0) == 4
    assert [task.size for task, _ in outcomes] == [10**6, 10**3, 10]
    assert outcomes[0][1] == {"CPU": 0.5, "memory": 123_000_000}


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_the_timeout_applies_to_a_running_task_and_not_to_a_queued_one(request, engine, tmp_path, caplog):
    def hang_once(report_progress):
        if not (tmp_path / "attempted").exists():
            (tmp_path / "attempted").touch()
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
        return "done"

    # The first task occupies the whole engine, so the second is queued for longer than its timeout.
    tasks = [Task(hang_once, "hanging", 1000, cpus=2), Task(lambda report_progress: "done", "queued", 1, cpus=2)]
    options = {"ray_address": request.getfixturevalue("ray_head").address} if engine == "ray" else {"workers": 1}
    with Scheduler(EngineOptions(task_timeout=3, **options)) as scheduler:
        assert [outcome for _, outcome in scheduler.run(tasks, "testing")] == ["done", "done"]
    assert "hanging: the task timed out after 3 s" in caplog.text
    assert engine == "local" or "queued" not in caplog.text  # a local attempt includes its worker's start-up


@pytest.mark.ray
def test_a_job_scales_out_from_zero_cpus_beyond_the_default_connection_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(connection_budget, "DEFAULT_HTTP_CONNECTIONS", 2)
    barrier = tmp_path / "barrier"
    barrier.mkdir()

    def create_work(storage):
        def wait_for_five_workers(report_progress):
            import ray

            (barrier / str(os.getpid())).touch()
            while len(list(barrier.iterdir())) < 5:  # two nodes run only four tasks
                time.sleep(0.2)
            return ray.get_runtime_context().get_node_id(), storage.connections

        return wait_for_five_workers

    tasks = [SourceTask(create_work, index, 1, memory=10**8) for index in range(12)]
    with (
        RayHead(dashboard=False, max_worker_nodes=3) as head,
        Scheduler(EngineOptions(ray_address=head.address)) as scheduler,
    ):
        outcomes = scheduler.run_source_tasks(tasks, "testing", Storage(), HTTP_ENTRIES, str(tmp_path))
        node_ids, connection_counts = zip(*(outcome for _, outcome in outcomes), strict=True)
    assert len(set(node_ids)) == 3
    assert set(connection_counts) == {1}


@pytest.mark.parametrize(
    ("scheme", "max_connections", "download_only", "max_in_flight", "expected_shares"),
    [
        ("https", None, False, 4, [8] * 4),
        ("https", None, False, 32, [2] * 32),
        ("https", None, False, 1024, [1] * 1024),
        ("https", None, True, 1024, [1] * 64),
        ("https", 32, False, 1024, [1] * 32),
        ("s3", None, True, 1024, [8] * 1024),
        ("s3", 10, False, 4, [2] * 4),
    ],
)
def test_connection_shares(scheme, max_connections, download_only, max_in_flight, expected_shares):
    budget, shares = connection_budget.create_budget({scheme}, max_connections, download_only), []
    while len(shares) < max_in_flight and (share := budget.get_share(max_in_flight, sum(shares))):
        shares.append(share)
    assert shares == expected_shares


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_the_default_worker_count_follows_cpu_affinity(engine):
    if get_cpu_count() < 2 or not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs an affinity mask of at least 2 CPUs")
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        with Scheduler(EngineOptions(engine=engine)) as scheduler:
            assert scheduler.engine.get_max_in_flight(0.25) == {"local": 4, "ray": 8}[engine]
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.fixture(scope="module")
def three_nodes():
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    try:
        checks = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}
        cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=checks)
        yield cluster, [cluster.add_node(memory=2 * 10**9) for _ in range(2)]
    finally:
        cluster.shutdown()


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs between processes")
@pytest.mark.parametrize("fixture_name", ["three_nodes", "ray_head"])
@pytest.mark.ray
def test_unshared_paths_are_rejected_before_converting(request, fixture_name, data, tmp_path):
    write_shard(data / "a.jsonl", make_documents(10))
    cluster = request.getfixturevalue(fixture_name)
    address = cluster.client_address if fixture_name == "ray_head" else cluster[0].address
    result = run_cli(
        "build", "/proc/self/cwd/data", "--out", "/proc/self/cwd/out", "--ray-address", address, cwd=tmp_path
    )
    assert result.returncode == 1
    assert "/proc/self/cwd/data/a.jsonl on 127.0.0.1" in result.stderr
    assert "/proc/self/cwd/out on 127.0.0.1" in result.stderr
    assert not list((tmp_path / "out").glob("*.bin"))


def test_http_to_s3_while_a_node_is_killed_and_another_joins(three_nodes, data, out, bucket, s3_server):
    cluster, nodes = three_nodes
    for number in range(8):
        write_shard(data / f"{number}.jsonl", make_documents(650, number * 650, length=1500))
    unblocked, blocked_names = threading.Event(), []

    def send_when_unblocked(server, exchange):
        """Block tasks, but not the driver's size requests, so that a node is busy when it is killed."""
        if exchange.headers.get("Range") != "bytes=0-0" and exchange.command == "GET":
            blocked_names.append(exchange.name)
            unblocked.wait()
        server.send_file(exchange)

    with FileServer(data) as server:
        source = server.url + "/{0..7}.jsonl"
        local = build(source, out, chunk_size="1MB")
        assert local.units >= 6
        for number in range(8):
            server.fail(f"{number}.jsonl", *[send_when_unblocked] * 20)
        options = {"key": s3_server.key, "secret": s3_server.secret, "endpoint_url": s3_server.endpoint}
        command = [*COMMAND, "build", source, "--out", f"{bucket}/out", "--chunk-size=1MB", "--json"]
        command += [
            f"--ray-address={cluster.address}",
            *(f"--out-option={key}={value}" for key, value in options.items()),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as driver:
            try:
                wait_until(lambda: len(set(blocked_names)) >= 4, "two tasks on each node")
                cluster.remove_node(nodes[0], allow_graceful=False)
                cluster.add_node()
                wait_until(
                    lambda: len(blocked_names) > len(set(blocked_names)) or len(set(blocked_names)) > 4,
                    "a task on the new node",
                )
                unblocked.set()
                stdout, stderr = driver.communicate(timeout=150)
            finally:
                unblocked.set()
                driver.kill()
    assert driver.returncode == 0, stderr
    assert "retrying" in stderr
    assert json.loads(stdout)["rows"] == 8 * 650
    client = s3_server.client()

    def read_object(name):
        return client.get_object(Bucket=bucket.removeprefix("s3://"), Key=f"out/{name}")["Body"].read()

    chunks = json.loads(read_object("index.json"))["chunks"]
    assert chunks == read_index(out)["chunks"]
    assert all(read_object(chunk["filename"]) == (out / chunk["filename"]).read_bytes() for chunk in chunks)
