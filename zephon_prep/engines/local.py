"""Run tasks in local processes. Unlike in a process pool, a worker's crash fails only its own task."""

import math
import os
import signal
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

from zephon_prep.cpus import get_cpu_count
from zephon_prep.engines.capacity import (
    DEVICE_VARIABLE,
    count_slots,
    create_capacity_error,
    get_memory_bytes,
    list_devices,
)
from zephon_prep.engines.engine import (
    Engine,
    Event,
    ProgressCallback,
    ProgressUpdate,
    RetryableFailure,
    Task,
    Work,
    limit_threads,
)
from zephon_prep.engines.processes import KillFunction, start_worker
from zephon_prep.options.transforms import TaskResources


class LocalEngine:
    def __init__(self) -> None:
        self._cpu_count = get_cpu_count()
        self._kill_functions: dict[Connection, KillFunction] = {}
        self._idle: list[Connection] = []
        self._running: dict[Connection, tuple[float, float]] = {}  # the start time and timeout of each task

    def get_max_in_flight(self, task_cpus: float, worker_count: int | None = None) -> int:
        # The extra worker computes while another one waits for the disk.
        return worker_count or max(self._cpu_count + 1, int(self._cpu_count / task_cpus))

    def start_workers(self, worker_count: int) -> None:
        self._idle += [self._start_worker() for _ in range(worker_count - len(self._kill_functions))]

    def reserve_workers(self, resources: TaskResources) -> Engine:
        engine = _ReservedLocalEngine(resources)
        # Idle workers are handed over, since they may be forks, which can no longer be made.
        engine._idle, self._idle = self._idle, []
        engine._kill_functions = {worker: self._kill_functions.pop(worker) for worker in engine._idle}
        return engine

    def submit(self, task: Task, timeout: float) -> Hashable:
        worker = self._idle.pop() if self._idle else self._start_worker()
        self._running[worker] = time.monotonic(), timeout
        with suppress(ConnectionError):  # `poll` detects a dead worker
            worker.send_bytes(cloudpickle.dumps(self._prepare_work(worker, task.work)))
        return worker

    def poll(self, timeout: float) -> list[tuple[Hashable, Event]]:
        ready = wait(list(self._running), timeout)
        events = {worker: self._receive_event(worker) for worker in list(self._running) if worker in ready}
        for worker, (start_time, task_timeout) in list(self._running.items()):
            if time.monotonic() - start_time > task_timeout and not worker.poll():  # an unread event may be the result
                self._kill_worker(worker)
                events[worker] = RetryableFailure(f"the task timed out after {task_timeout:g} s")
        return list(events.items())

    def cancel(self, handle: Hashable) -> None:
        assert isinstance(handle, Connection)
        if handle in self._running:  # `poll` may have returned its result already
            self._kill_worker(handle)

    def close(self) -> None:
        for worker in list(self._kill_functions):
            self._kill_worker(worker)
        self._idle.clear()

    def record_metrics(self, stage: str, **counts: int) -> None:
        return

    def _prepare_work(self, worker: Connection, work: Work) -> Work:
        return work

    def _receive_event(self, worker: Connection) -> Event:
        try:
            event: Event = worker.recv()
        except EOFError, OSError:
            status = self._kill_worker(worker)
            if status == -signal.SIGKILL:
                return RetryableFailure("the worker was killed (SIGKILL), possibly out of memory")
            cause = signal.Signals(-status).name if status < 0 else f"status {status}"
            return RetryableFailure(f"the worker exited with {cause}")
        if not isinstance(event, ProgressUpdate):
            del self._running[worker]
            self._idle.append(worker)
        return event

    def _start_worker(self) -> Connection:
        driver_end, worker_end = Pipe()
        with worker_end:
            self._kill_functions[driver_end] = start_worker(worker_end)
        return driver_end

    def _kill_worker(self, worker: Connection) -> int:
        self._running.pop(worker, None)
        with worker:
            return self._kill_functions.pop(worker)()


class _ReservedLocalEngine(LocalEngine):
    """Each worker has a slot, which fixes its devices. Idle workers are reused last in, first out."""

    def __init__(self, resources: TaskResources) -> None:
        super().__init__()
        self._resources, self._devices = resources, list_devices() if resources.gpus else []
        self._node = {"CPU": self._cpu_count, "GPU": len(self._devices), "memory": get_memory_bytes()}
        if not count_slots(self._node, resources):
            raise create_capacity_error(resources, [self._node], "this machine does not have that")
        self._slots: dict[Connection, int] = {}

    def get_max_in_flight(self, task_cpus: float, worker_count: int | None = None) -> int:
        """`worker_count` may oversubscribe the CPUs, but not the GPUs or the memory."""
        if not worker_count:
            return count_slots(self._node, self._resources)
        node = self._node | {"CPU": worker_count * math.ceil(self._resources.cpus)}
        return min(worker_count, count_slots(node, self._resources))

    def _prepare_work(self, worker: Connection, work: Work) -> Work:
        if worker not in self._slots:
            self._slots[worker] = min(set(range(len(self._slots) + 1)) - set(self._slots.values()))
        device_count = math.ceil(self._resources.gpus)
        start = self._slots[worker] * device_count % max(1, len(self._devices))  # fractions go round-robin
        return partial(_run_with_resources, work, self._resources.cpus, self._devices[start : start + device_count])

    def _kill_worker(self, worker: Connection) -> int:
        self._slots.pop(worker, None)
        return super()._kill_worker(worker)


def _run_with_resources(work: Work, cpus: float, devices: list[str], report_progress: ProgressCallback) -> Any:
    limit_threads(cpus)
    if devices:
        os.environ[DEVICE_VARIABLE] = ",".join(devices)
    return work(report_progress)
