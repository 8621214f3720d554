"""Start a local worker process, and run its main loop.

The caller's script is never re-imported, so it needs no `__main__` guard.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from zephon_prep.catalog.heartbeat import HEARTBEAT_THREAD_NAME
from zephon_prep.engines.engine import ProgressCallback, ProgressUpdate, run_work

WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would busy-wait on the workers' CPUs
    "MIMALLOC_PURGE_DELAY": "10000",  # Arrow's allocator keeps freed memory for the next block
}
_FORK_SAFE_THREADS = {"jemalloc_bg_thd", HEARTBEAT_THREAD_NAME}  # Arrow's allocator starts the first
PROGRESS_INTERVAL_SECONDS = 0.25


type KillFunction = Callable[[], int]  # kills a process and returns its exit status, which is -N for signal N


def start_worker(connection: Connection) -> KillFunction:
    """Fork if the driver has one thread, else spawn. A fork saves 0.4 s of imports, but copies other threads' locks."""
    return _fork_worker(connection) if _is_fork_safe() else _spawn_worker(connection)


def _is_fork_safe() -> bool:
    try:
        other_threads = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
        are_safe = all((thread / "comm").read_text().strip() in _FORK_SAFE_THREADS for thread in other_threads)
    except OSError:  # not Linux, or a thread has just exited
        return False
    return are_safe and not multiprocessing.current_process().daemon


def _spawn_worker(connection: Connection) -> KillFunction:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(connection.fileno())],
        stdin=subprocess.PIPE,  # never written: it closes when the driver exits
        stdout=2,  # stdout is reserved for the summary
        pass_fds=[connection.fileno()],
        process_group=0,  # only the driver receives Ctrl-C, and it then kills its workers
        env={**WORKER_ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )

    def kill_process() -> int:
        with process:
            process.kill()
        return process.returncode

    return kill_process


def _fork_worker(connection: Connection) -> KillFunction:
    process = multiprocessing.get_context("fork").Process(target=_run_forked_worker, args=(connection,))
    process.start()

    def kill_process() -> int:
        process.kill()
        process.join()
        return process.exitcode or 0

    return kill_process


def _run_forked_worker(connection: Connection) -> None:
    """Reset inherited state to that of a spawned worker, then serve tasks."""
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(2, 1)
    if "numpy.random" in sys.modules:  # or a transform would draw the same numbers in every worker
        sys.modules["numpy.random"].seed()
    driver = multiprocessing.parent_process()
    assert driver is not None
    _serve_tasks(connection, driver.sentinel)


def _serve_tasks(connection: Connection, driver_sentinel: int) -> None:
    """Run the tasks from `connection` until the driver exits, which closes the pipe `driver_sentinel`."""
    last_report_time = 0.0

    def exit_with_driver() -> None:
        os.read(driver_sentinel, 1)
        os._exit(1)

    def report_progress(row_count: int, byte_count: int) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time > PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            connection.send(ProgressUpdate(row_count, byte_count))

    threading.Thread(target=exit_with_driver, daemon=True).start()
    try:
        while True:
            connection.send(run_work(partial(_run_pickled_work, connection.recv_bytes()), report_progress))
    except EOFError, ConnectionError:
        os._exit(1)


def _run_pickled_work(message: bytes, report_progress: ProgressCallback) -> Any:
    return pickle.loads(message)(report_progress)


if __name__ == "__main__":
    _serve_tasks(Connection(int(sys.argv[1])), sys.stdin.fileno())
