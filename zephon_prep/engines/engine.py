"""The interface of an engine: submit, poll and cancel tasks. The retry policy belongs to the scheduler."""

import math
import os
import sys
import traceback
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from zephon_prep.allocator import tune_allocator
from zephon_prep.errors import PrepError
from zephon_prep.options.transforms import TaskResources
from zephon_prep.storage import urls

DEFAULT_TASK_MEMORY = 600_000_000
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")

ProgressCallback = Callable[[int, int], None]  # takes the rows and source bytes processed so far
Work = Callable[[ProgressCallback], Any]


class Task(NamedTuple):
    work: Work
    label: object
    size: int  # source bytes
    memory: int = DEFAULT_TASK_MEMORY
    cpus: float = 1.0


class ProgressUpdate(NamedTuple):
    row_count: int
    byte_count: int


class Success(NamedTuple):
    value: Any


class RetryableFailure(NamedTuple):
    """An attempt ended with a worker crash, a timeout or an unexpected exception."""

    reason: str


Result = Success | RetryableFailure | PrepError
Event = ProgressUpdate | Result


class Engine(Protocol):
    def get_max_in_flight(self, task_cpus: float, worker_count: int | None = None) -> int:
        """Return how many tasks of `task_cpus` each to keep submitted. It changes with the size of a cluster.

        `worker_count` is the user's --workers.
        """

    def submit(self, task: Task, timeout: float) -> Hashable:
        """Return a handle for `task`, which fails after running for `timeout` seconds. Queueing time is excluded."""

    def poll(self, timeout: float) -> list[tuple[Hashable, Event]]:
        """Wait up to `timeout` seconds for events, and return each with its task's handle."""

    def cancel(self, handle: Hashable) -> None: ...

    def close(self) -> None: ...


class GeneralEngine(Engine, Protocol):
    def reserve_workers(self, resources: TaskResources) -> Engine:
        """Return an engine whose workers each hold `resources`, and so a loaded model, until it is closed.

        Raises PrepError, here or in `poll`, if no node can provide them.
        """

    def record_metrics(self, stage: str, **counts: int) -> None:
        """Add `counts` to the counters of those names, if the engine exports any."""


def limit_threads(cpus: float) -> None:
    """Make the numeric libraries of this worker use as many threads as it has `cpus`."""
    thread_count = math.ceil(cpus)
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(thread_count)))
    if torch := sys.modules.get("torch"):  # it reads the variables only when it is imported
        torch.set_num_threads(thread_count)


def run_work(work: Work, report_progress: ProgressCallback = lambda row_count, byte_count: None) -> Result:
    """Run `work` in a worker. Exceptions are returned as values, so that both engines deliver them identically."""
    tune_allocator()
    try:
        return Success(work(report_progress))
    except PrepError as error:
        return error
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{frame.name}, {frame.filename}:{frame.lineno}"
        return RetryableFailure(f"{type(error).__name__}: {urls.redact_text(error)} (in {location})")
