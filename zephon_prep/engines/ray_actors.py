"""Run tasks on Ray actors that each hold the user's resources.

A Ray task holds its GPU only while it runs. The next task in the same process may get another device, while the model
that the process has loaded stays on the first.
"""

import logging
import subprocess
import sys
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from zephon_prep.engines.capacity import NodeResources, count_slots, create_capacity_error
from zephon_prep.engines.engine import Event, ProgressCallback, Result, Success, Task, Work, limit_threads
from zephon_prep.engines.ray_calls import (
    IN_FLIGHT_PER_SLOT,
    MIN_IN_FLIGHT,
    describe_crash,
    get_result,
    run_with_timeout,
    wait_for_results,
)
from zephon_prep.errors import PrepError
from zephon_prep.options.transforms import TaskResources

log = logging.getLogger("zephon_prep")

AUTOSCALER_CHECK_INTERVAL_SECONDS = 10.0  # Ray's autoscaler runs every 5 s
MAX_IDLE_AUTOSCALER_CHECKS = 3
NODE_WAIT_TIMEOUT_SECONDS = 1800.0


class _ResidentWorker:
    def start(self, cpus: float) -> Result:
        limit_threads(cpus)
        return Success(None)

    def run(self, work: Work, timeout: float) -> Result:
        return run_with_timeout(work, timeout)


class _RunningCall(NamedTuple):
    handle: Hashable
    actor: Any
    start_time: float
    timeout: float


class ActorPool:
    """A task waits here until an actor is idle. For each waiting task one more is requested, which autoscalers see."""

    def __init__(
        self,
        ray: Any,
        resources: TaskResources,
        list_nodes: Callable[[], list[NodeResources]],
        run_in_cluster: Callable[[Work], Result],
    ) -> None:
        self._ray, self._resources, self._list_nodes, self._run_in_cluster = ray, resources, list_nodes, run_in_cluster
        self._actor_class = ray.remote(_ResidentWorker)
        self._queued: dict[Hashable, tuple[Task, float]] = {}  # with their timeouts, in order
        self._starting: dict[Any, Any] = {}  # actors, by the reference of their first call
        self._idle: list[Any] = []
        self._running: dict[Any, _RunningCall] = {}  # by reference
        self._wait_start_time: float | None = None  # since when no node has had the resources
        self._next_check_time, self._idle_check_count = 0.0, 0

    def get_max_in_flight(self, task_cpus: float, worker_count: int | None = None) -> int:
        return worker_count or max(MIN_IN_FLIGHT, IN_FLIGHT_PER_SLOT * self._count_slots())

    def submit(self, task: Task, timeout: float) -> Hashable:
        self._queued[handle := object()] = task, timeout
        return handle

    def poll(self, timeout: float) -> list[tuple[Hashable, Event]]:
        self._dispatch_tasks()
        self._check_capacity()
        events: list[tuple[Hashable, Event]] = []
        for reference in wait_for_results(self._ray, [*self._running, *self._starting], timeout):
            if call := self._running.pop(reference, None):
                actor, reason = call.actor, describe_crash(call.start_time, call.timeout)
                result = get_result(self._ray, reference, crash_reason=reason)
                events.append((call.handle, result))
            else:
                actor, result = self._starting.pop(reference), get_result(self._ray, reference)
                if not isinstance(result, Success) and self._queued:  # it costs an attempt, so that failures end
                    events.append((self._queued.popitem()[0], result))
            if isinstance(result, Success | PrepError):
                self._idle.append(actor)
            else:
                self._ray.kill(actor)
        return events

    def cancel(self, handle: Hashable) -> None:
        self._queued.pop(handle, None)
        for reference in [reference for reference, call in self._running.items() if call.handle is handle]:
            self._ray.kill(self._running.pop(reference).actor)

    def close(self) -> None:
        for actor in [*self._starting.values(), *self._idle, *(call.actor for call in self._running.values())]:
            self._ray.kill(actor)

    def _dispatch_tasks(self) -> None:
        for handle in list(self._queued)[: len(self._idle)]:
            (task, timeout), actor = self._queued.pop(handle), self._idle.pop()
            self._running[actor.run.remote(task.work, timeout)] = _RunningCall(handle, actor, time.monotonic(), timeout)
        while len(self._starting) > len(self._queued):
            self._ray.kill(self._starting.popitem()[1])
        cpus, gpus, memory = self._resources
        for task, _ in list(self._queued.values())[len(self._starting) :]:
            # As for a plain task, our own estimate must not be what makes the request infeasible.
            nodes = [node for node in self._list_nodes() if count_slots(node, self._resources)]
            estimate = int(min(task.memory, max((node.get("memory", 0) for node in nodes), default=task.memory)))
            actor = self._actor_class.options(num_cpus=cpus, num_gpus=gpus, memory=memory or estimate).remote()
            self._starting[actor.start.remote(cpus)] = actor

    def _count_slots(self) -> int:
        return sum(count_slots(node, self._resources) for node in self._list_nodes())

    def _check_capacity(self) -> None:
        """Raise PrepError if no node has the resources, and the autoscaler does not add one."""
        now = time.monotonic()
        if self._running or self._count_slots():
            self._wait_start_time = None
            return
        if self._wait_start_time is None:
            log.warning("no node has %s. Waiting for the autoscaler to add one.", self._resources)
            self._wait_start_time, self._idle_check_count, self._next_check_time = now, 0, now
        if now >= self._next_check_time:
            is_idle = self._run_in_cluster(_is_autoscaler_idle) == Success(True)
            self._idle_check_count = self._idle_check_count + 1 if is_idle else 0
            self._next_check_time = time.monotonic() + AUTOSCALER_CHECK_INTERVAL_SECONDS
        elif self._idle_check_count >= MAX_IDLE_AUTOSCALER_CHECKS:  # in a later call, after the nodes are listed again
            raise create_capacity_error(self._resources, self._list_nodes(), "no node has that, and none is starting")
        elif now - self._wait_start_time > NODE_WAIT_TIMEOUT_SECONDS:
            subject = f"no node with that has joined in {NODE_WAIT_TIMEOUT_SECONDS:g} s"
            raise create_capacity_error(self._resources, self._list_nodes(), subject)


def _is_autoscaler_idle(report_progress: ProgressCallback) -> bool:
    """Return whether no node is starting or has failed to. Only `ray status` covers both autoscaler versions."""
    address = sys.modules["ray"].get_runtime_context().gcs_address
    command = [sys.executable, "-m", "ray.scripts.scripts", "status", "--address", address]
    status = subprocess.run(command, capture_output=True, text=True).stdout
    return "(no pending nodes)" in status and "(no failures)" in status
