"""Schedule tasks on either engine: largest first, a bounded number in flight, with retries."""

import logging
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from zephon_prep.engines.connection_budget import ConnectionBudget, create_budget
from zephon_prep.engines.engine import (
    DEFAULT_TASK_MEMORY,
    Engine,
    GeneralEngine,
    ProgressUpdate,
    RetryableFailure,
    Success,
    Task,
    Work,
)
from zephon_prep.engines.local import LocalEngine
from zephon_prep.engines.progress import ProgressMeter
from zephon_prep.engines.ray_engine import RayEngine, check_shared_paths
from zephon_prep.errors import ShardError, escape_control_characters, format_count
from zephon_prep.options.models import EngineOptions
from zephon_prep.options.transforms import TaskResources
from zephon_prep.storage import Entry, Storage, urls

log = logging.getLogger("zephon_prep")

MAX_ATTEMPTS = 4
BASE_TIMEOUT_SECONDS = 1800.0
MIN_BYTES_PER_SECOND = 1e6
POLL_INTERVAL_SECONDS = 0.25
REMOTE_TASK_CPUS = 0.5  # two tasks per CPU, so that one computes while the other waits for the network

_current_scheduler: ContextVar[Scheduler | None] = ContextVar("scheduler", default=None)


@dataclass(frozen=True)
class SourceTask[Label]:
    """A task that reads sources. `create_work` receives a Storage limited to the task's share of the connections."""

    create_work: Callable[[Storage], Work]
    label: Label
    size: int  # source bytes
    memory: int = DEFAULT_TASK_MEMORY
    resources: TaskResources | None = None  # the same for all tasks of a run


@dataclass
class _Attempt[T]:
    task: T
    number: int = 1
    connection_count: int = 0


class Scheduler:
    """Runs tasks. The engine starts on first use, so that a run with no tasks starts none."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._ray_address = options.ray_address or os.environ.get("RAY_ADDRESS")
        has_ray_session = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.engine_name = options.engine or ("ray" if self._ray_address or has_ray_session else "local")
        self._parent: Scheduler | None = None
        self._owns_engine = False

    def __enter__(self) -> Self:
        self._parent = _current_scheduler.get()
        _current_scheduler.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current_scheduler.set(self._parent)
        if self._owns_engine:
            self.engine.close()

    @cached_property
    def engine(self) -> GeneralEngine:
        """A nested operation, such as `index` within `fetch`, reuses its parent's engine and workers."""
        if self._parent and self._parent.engine_name == self.engine_name:
            return self._parent.engine
        # --workers sizes an embedded Ray at one CPU for each.
        cpu_count = None if getattr(self._options, "task_cpus", None) else self._options.workers
        engine = RayEngine(self._ray_address, cpu_count) if self.engine_name == "ray" else LocalEngine()
        self._owns_engine = True
        return engine

    def start_workers(self, task_count: int, task_cpus: float = 1.0) -> None:
        """Start local workers in advance, so that their imports overlap the driver's work."""
        if self.engine_name == "local" and isinstance(self.engine, LocalEngine):
            max_workers = self.engine.get_max_in_flight(task_cpus, self._options.workers)
            self.engine.start_workers(min(task_count, max_workers, self._options.max_connections or task_count))

    def run(self, tasks: Sequence[Task], description: str) -> Generator[tuple[Task, Any]]:
        """Yield each task with its value or its ShardError, in completion order. Any other PrepError cancels all."""
        task_cpus = min((task.cpus for task in tasks), default=1.0)
        return self._run(tasks, description, task_cpus, ConnectionBudget(), lambda task, connection_count: task)

    def run_source_tasks[Label](
        self,
        tasks: Sequence[SourceTask[Label]],
        description: str,
        storage: Storage,
        entries: Sequence[Entry],
        output_directory: str,
        download_only: bool = False,
    ) -> Generator[tuple[SourceTask[Label], Any]]:
        """As `run`, for tasks that read `entries` through `storage` and may write to `output_directory`.

        Enforces --max-connections, and first checks that a cluster's nodes share the local paths.
        """
        if isinstance(self.engine, RayEngine) and not self.engine.is_embedded:
            check_shared_paths(self.engine, storage, entries, output_directory)
        remote_schemes = {urls.get_scheme(entry.url) for entry in entries} - {""}
        task_cpus = REMOTE_TASK_CPUS if remote_schemes or urls.get_scheme(output_directory) else 1.0

        def create_task(task: SourceTask[Label], connection_count: int) -> Task:
            work = task.create_work(replace(storage, connections=connection_count))
            return Task(work, task.label, task.size, task.memory, task_cpus)

        budget = create_budget(remote_schemes, self._options.max_connections, download_only)
        resources = tasks[0].resources if tasks else None
        return self._run(tasks, description, task_cpus, budget, create_task, resources, download_only)

    def _run[T: Task | SourceTask[Any]](
        self,
        tasks: Sequence[T],
        description: str,
        task_cpus: float,
        budget: ConnectionBudget,
        create_task: Callable[[T, int], Task],
        resources: TaskResources | None = None,
        download_only: bool = False,
    ) -> Generator[tuple[T, Any]]:
        if not tasks:
            return
        # Sizes are rounded, so that the slices of a file keep their order.
        pending = deque(_Attempt(task) for task in sorted(tasks, key=lambda task: -round(8 * math.log2(1 + task.size))))
        in_flight: dict[Hashable, _Attempt[T]] = {}

        def submit_pending_tasks() -> None:
            max_in_flight = min(len(tasks), engine.get_max_in_flight(task_cpus, self._options.workers))
            allocated_count = sum(attempt.connection_count for attempt in in_flight.values())
            while pending and len(in_flight) < max_in_flight:
                if not (share := budget.get_share(max_in_flight, allocated_count)):
                    return
                attempt = pending.popleft()
                attempt.connection_count = share
                allocated_count += share
                task = create_task(attempt.task, share)
                in_flight[engine.submit(task, self._get_timeout(task, attempt.number))] = attempt

        self.start_workers(len(tasks), task_cpus)
        engine: Engine = self.engine.reserve_workers(resources) if resources else self.engine
        total_bytes = sum(task.size for task in tasks)
        with ProgressMeter(description, len(tasks), total_bytes, self._options.quiet, download_only) as progress:
            try:
                while pending or in_flight:
                    submit_pending_tasks()
                    for handle, event in engine.poll(POLL_INTERVAL_SECONDS):
                        if isinstance(event, ProgressUpdate):
                            progress.running[handle] = event
                            continue
                        attempt = in_flight.pop(handle)
                        progress.running.pop(handle, None)
                        if isinstance(event, RetryableFailure):
                            if not (failure := self._handle_failed_attempt(attempt, event, description)):
                                pending.appendleft(_Attempt(attempt.task, attempt.number + 1))
                                continue
                            event = failure
                        outcome = event.value if isinstance(event, Success) else event
                        row_count = getattr(outcome, "rows", 0)
                        if isinstance(event, Success):
                            self.engine.record_metrics(description, tasks=1, rows=row_count, bytes=attempt.task.size)
                        else:
                            self.engine.record_metrics(description, failures=1)
                            if not isinstance(event, ShardError):
                                raise event
                        progress.add_finished_task(row_count, attempt.task.size)
                        yield attempt.task, outcome
                    progress.refresh()
            finally:
                for handle in in_flight:
                    engine.cancel(handle)
                if resources:
                    engine.close()

    def _handle_failed_attempt(
        self, attempt: _Attempt[Any], failure: RetryableFailure, stage: str
    ) -> ShardError | None:
        """Return the task's error, or None if it is to be retried."""
        label = attempt.task.label
        if attempt.number >= min(MAX_ATTEMPTS, self._options.retries + 1):
            return ShardError(f"{label} failed in {format_count(attempt.number, 'attempt')}: {failure.reason}.")
        log.warning("%s", escape_control_characters(f"{label}: {failure.reason}; retrying"))
        self.engine.record_metrics(stage, retries=1)
        return None

    def _get_timeout(self, task: Task, attempt_number: int) -> float:
        """Return a timeout that doubles with each attempt, so that a slow task eventually completes."""
        initial_timeout = self._options.task_timeout or BASE_TIMEOUT_SECONDS + task.size / MIN_BYTES_PER_SECOND
        return float(initial_timeout) * 2.0 ** (attempt_number - 1)
