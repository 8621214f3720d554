"""Run work in a Ray worker, and get its result. Tasks and actors share these."""

import faulthandler
import time
from typing import Any

from zephon_prep.engines.engine import Result, RetryableFailure, Work, run_work
from zephon_prep.errors import PrepError
from zephon_prep.storage import urls

IN_FLIGHT_PER_SLOT = 2  # the queued half prevents idle workers, and makes an autoscaler double the cluster
MIN_IN_FLIGHT = 4
MAX_WATCHDOG_SECONDS = 1e9  # a much larger timeout overflows in faulthandler


def run_with_timeout(work: Work, timeout: float) -> Result:
    """Run `work`; after `timeout` seconds, print the stack traces and exit the worker.

    The driver cannot enforce the timeout, since Ray does not tell it when a task leaves the queue.
    faulthandler's watchdog is a C thread, so it also ends native code that holds the GIL.
    """
    faulthandler.dump_traceback_later(min(timeout, MAX_WATCHDOG_SECONDS), file=2, exit=True)
    try:
        return run_work(work)
    finally:
        faulthandler.cancel_dump_traceback_later()


def wait_for_results(ray: Any, references: list[Any], timeout: float) -> list[Any]:
    """Wait up to `timeout` seconds for one of `references`, and return all that are ready."""
    ray.wait(references, timeout=timeout)
    ready: list[Any] = ray.wait(references, num_returns=len(references), timeout=0)[0]
    return ready


def describe_crash(submission_time: float, timeout: float) -> str:
    if time.monotonic() - submission_time > timeout:  # Ray reports the watchdog's exit as a crash
        return f"the task timed out after {timeout:g} s, or its worker crashed"
    return "the worker exited unexpectedly"


def get_result(ray: Any, reference: Any, timeout: float | None = None, crash_reason: str | None = None) -> Result:
    try:
        result: Result = ray.get(reference, timeout=timeout)
    except ray.exceptions.RayError as error:
        if "No module named" in str(error):
            return PrepError(
                f"Ray's workers cannot import a module: {str(error).strip().splitlines()[-1]}. "
                "Install zephon-prep on every node, or use `zephon-prep submit`, which uploads it."
            )
        if crash_reason and isinstance(error, ray.exceptions.WorkerCrashedError | ray.exceptions.RayActorError):
            return RetryableFailure(crash_reason)
        return RetryableFailure(f"{type(error).__name__}: {urls.redact_text(error).strip().splitlines()[0]}")
    return result
