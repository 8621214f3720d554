"""Run tasks on Ray: in the caller's session, on an existing cluster, or on an embedded one bound to loopback."""

import logging
import os
import sys
import time
import uuid
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from typing import Any

from zephon_prep.catalog.runs import record_ray_job_id
from zephon_prep.cpus import get_cpu_count
from zephon_prep.engines.capacity import (
    DEVICE_VARIABLE,
    NodeResources,
    count_slots,
    create_capacity_error,
    list_devices,
)
from zephon_prep.engines.engine import Engine, Event, ProgressCallback, Result, RetryableFailure, Task, Work
from zephon_prep.engines.ray_actors import ActorPool
from zephon_prep.engines.ray_calls import (
    IN_FLIGHT_PER_SLOT,
    MIN_IN_FLIGHT,
    describe_crash,
    get_result,
    run_with_timeout,
    wait_for_results,
)
from zephon_prep.engines.ray_metrics import increment_counters
from zephon_prep.errors import PrepError, UsageError, format_list, import_extra
from zephon_prep.options.transforms import TaskResources
from zephon_prep.storage import Entry, Storage, urls

log = logging.getLogger("zephon_prep")

OBJECT_STORE_BYTES = 100 << 20  # it holds only task descriptions and receipts
IN_FLIGHT_WITHOUT_CPUS = 64  # the initial demand on a cluster that is scaled to zero
NODE_LIST_TTL_SECONDS = 2.0
NODE_CHECK_TIMEOUT_SECONDS = 120.0
MAX_CHECKED_DIRECTORIES = 100


class RayEngine:
    def __init__(self, address: str | None, worker_count: int | None) -> None:
        if address and urls.is_http(address):
            raise UsageError(
                f"{urls.redact_url(address)} is the address of Ray's dashboard. "
                "Pass the head's HOST:PORT, or use `submit`."
            )
        if "ray" not in sys.modules:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
            if not address:
                os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # bind to loopback, on Linux too
        self._ray: Any = import_extra("ray", "ray")
        self._session = ExitStack()
        self.is_embedded = not address and not self._ray.is_initialized()
        if not self._ray.is_initialized():
            self._connect(address, worker_count)
        record_ray_job_id(self._ray.get_runtime_context().get_job_id())
        # The scheduler counts attempts: Ray would retry a task that runs out of memory indefinitely.
        self._remote_function = self._ray.remote(max_retries=0)(run_with_timeout)
        self._functions_by_resources: dict[tuple[float, int], Any] = {}
        self._in_flight: dict[Any, tuple[float, float]] = {}  # the submission time and timeout of each task
        self._nodes: list[dict[str, Any]] = []
        self._nodes_expiry_time = 0.0

    def reserve_workers(self, resources: TaskResources) -> Engine:
        nodes = self._list_node_resources()
        if self.is_embedded and not any(count_slots(node, resources) for node in nodes):
            raise create_capacity_error(resources, nodes, "this machine does not have that")
        return ActorPool(self._ray, resources, self._list_node_resources, self._run_without_cpus)

    def get_max_in_flight(self, task_cpus: float, worker_count: int | None = None) -> int:
        if worker_count:
            return worker_count
        cpu_count = sum(node["Resources"]["CPU"] for node in self._list_cpu_nodes())
        if not cpu_count:
            return IN_FLIGHT_WITHOUT_CPUS
        return max(MIN_IN_FLIGHT, int(IN_FLIGHT_PER_SLOT * cpu_count / task_cpus))

    def submit(self, task: Task, timeout: float) -> Hashable:
        # A task that requests more memory than any node has would never be scheduled.
        node_memory = (node["Resources"].get("memory", 0) for node in self._list_cpu_nodes())
        memory = int(min(task.memory, max(node_memory, default=task.memory)))
        if (task.cpus, memory) not in self._functions_by_resources:
            function = self._remote_function.options(num_cpus=task.cpus, memory=memory, name="zephon-prep")
            self._functions_by_resources[task.cpus, memory] = function
        handle: Hashable = self._functions_by_resources[task.cpus, memory].remote(task.work, timeout)
        self._in_flight[handle] = time.monotonic(), timeout
        return handle

    def poll(self, timeout: float) -> list[tuple[Hashable, Event]]:
        return [
            (handle, get_result(self._ray, handle, crash_reason=describe_crash(*self._in_flight.pop(handle))))
            for handle in wait_for_results(self._ray, list(self._in_flight), timeout)
        ]

    def cancel(self, handle: Hashable) -> None:
        self._in_flight.pop(handle, None)
        self._ray.cancel(handle, force=True)

    def record_metrics(self, stage: str, **counts: int) -> None:
        if self._ray.util.client.ray.is_connected():  # under ray:// this process has no metrics agent
            self._run_without_cpus(lambda report_progress: increment_counters(stage, counts))
        else:
            increment_counters(stage, counts)

    def run_on_each_node(self, work: Work) -> dict[str, Result]:
        """Run a short check on every node that has CPUs, and return the results by node name.

        That includes Ray's current node, which under ray:// is the head and not the driver's machine.
        """
        timeout = NODE_CHECK_TIMEOUT_SECONDS
        if not (nodes := self._list_cpu_nodes()):
            log.warning("waiting for the cluster's first node with a CPU")  # the task's CPU demand starts it
            return {"a new node": get_result(self._ray, self._remote_function.remote(work, timeout))}
        node_affinity = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        handles = {
            f"{node['NodeManagerAddress']} (node {node['NodeID'][:8]})": self._remote_function.options(
                num_cpus=0, scheduling_strategy=node_affinity(node["NodeID"], soft=False)
            ).remote(work, timeout)
            for node in nodes
        }
        return {name: get_result(self._ray, handle, timeout) for name, handle in handles.items()}

    def close(self) -> None:
        for handle in list(self._in_flight):
            self.cancel(handle)
        self._session.close()

    def _connect(self, address: str | None, worker_count: int | None) -> None:
        embedded_options = {
            "num_cpus": worker_count or get_cpu_count(),
            "object_store_memory": OBJECT_STORE_BYTES,
            "num_gpus": len(list_devices()) if DEVICE_VARIABLE in os.environ else None,  # as on the local engine
            "include_dashboard": False,
        }
        try:
            with ExitStack() as session:
                # Ray prints cluster events and task output to stdout, which is reserved for the summary.
                session.enter_context(redirect_stdout(sys.stderr))
                self._ray.init(address or "local", logging_level=logging.ERROR, **({} if address else embedded_options))
                session.callback(self._ray.shutdown)
                self._session = session.pop_all()
        except Exception as error:  # Ray raises many exception types here
            raise PrepError(f"cannot {f'connect to Ray at {address}' if address else 'start Ray'}: {error}") from None

    def _run_without_cpus(self, work: Work) -> Result:
        """Run a short call inside the cluster, where under ray:// the driver is not."""
        reference = self._remote_function.options(num_cpus=0).remote(work, NODE_CHECK_TIMEOUT_SECONDS)
        return get_result(self._ray, reference, NODE_CHECK_TIMEOUT_SECONDS)

    def _list_node_resources(self) -> list[NodeResources]:
        return [node["Resources"] for node in self._list_cpu_nodes()]

    def _list_cpu_nodes(self) -> list[dict[str, Any]]:
        if time.monotonic() > self._nodes_expiry_time:
            self._nodes = [node for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            self._nodes_expiry_time = time.monotonic() + NODE_LIST_TTL_SECONDS
        return self._nodes


def check_shared_paths(engine: RayEngine, storage: Storage, entries: Sequence[Entry], output_directory: str) -> None:
    """Raise PrepError if a node lacks a directory of the local `entries`, or has another `output_directory`."""
    path_by_directory = {urls.get_parent(entry.url): entry.url for entry in entries if not urls.get_scheme(entry.url)}
    source_paths = list(path_by_directory.values())[:MAX_CHECKED_DIRECTORIES]
    # Each node may have its own directory at that path, so only a new file proves that it is shared.
    probe_name = f".zephon-prep-probe-{uuid.uuid4().hex}"
    probe_paths = [] if urls.get_scheme(output_directory) else [urls.join(output_directory, probe_name)]
    if not source_paths and not probe_paths:
        return
    for path in probe_paths:
        storage.put(path, b"")
    try:
        results = engine.run_on_each_node(partial(_find_missing_paths, source_paths + probe_paths))
    finally:
        for path in probe_paths:
            storage.delete(path)
    missing = []
    for node, result in results.items():
        if isinstance(result, PrepError):
            raise result
        if isinstance(result, RetryableFailure):  # a spot node may have been reclaimed
            log.warning("cannot check the paths on %s: %s", node, result.reason)
        else:
            missing += [f"{output_directory if path in probe_paths else path} on {node}" for path in result.value]
    if missing:
        raise PrepError(
            "the cluster's nodes do not share these paths. Use s3:// or gs://, or mount them on every node:"
            + format_list(missing)
        )


def _find_missing_paths(paths: Iterable[str], report_progress: ProgressCallback) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]
