"""A client for Ray's Jobs API, with timeouts: submit a job, and stream its log until it ends."""

import asyncio
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

from zephon_prep.errors import PrepError, import_extra
from zephon_prep.storage import urls

REQUEST_TIMEOUT_SECONDS = 30.0
TRANSFER_TIMEOUT_SECONDS = 600.0  # for the upload of the job's files, and the download of its whole log
RECONNECT_TIMEOUT_SECONDS = 120.0  # a port-forward to the dashboard often recovers


class JobClient:
    def __init__(self, address: str) -> None:
        self.address = urls.redact_url(address)
        sdk = import_extra("ray.job_submission", "ray")
        for name in ("ray", "ray.dashboard.modules.job.sdk", "ray.dashboard.modules.dashboard_sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        # Ray's client prefers the environment to its argument, and would send the job to another cluster.
        previous_address = os.environ.get("RAY_API_SERVER_ADDRESS")
        os.environ["RAY_API_SERVER_ADDRESS"] = address
        try:
            with self._translate_errors("submit"):
                self._client = _call_with_timeout(partial(sdk.JobSubmissionClient, address), REQUEST_TIMEOUT_SECONDS)
        finally:
            del os.environ["RAY_API_SERVER_ADDRESS"]
            os.environ.update({"RAY_API_SERVER_ADDRESS": previous_address} if previous_address else {})

    def submit_job(self, entrypoint: str, runtime_env: dict[str, Any]) -> str:
        job_id = f"zephon-prep-{uuid.uuid4().hex[:16]}"  # known in advance, since the response may be lost
        request = partial(self._client.submit_job, entrypoint=entrypoint, runtime_env=runtime_env, submission_id=job_id)
        with self._translate_errors(f"submit job {job_id}"):
            _call_with_timeout(request, TRANSFER_TIMEOUT_SECONDS)
        return job_id

    def stop_job(self, job_id: str) -> None:
        with self._translate_errors(f"send the request to stop job {job_id}"):
            _call_with_timeout(partial(self._client.stop_job, job_id), REQUEST_TIMEOUT_SECONDS)

    def follow_job(self, job_id: str, handle_line: Callable[[str], None]) -> Any:
        """Pass each log line to `handle_line` once, across reconnections. Return Ray's JobDetails when the job ends."""
        handled_count = 0
        start_time = last_response_time = time.monotonic()

        def handle_new_lines(lines: list[str], first_index: int) -> None:
            nonlocal handled_count
            for line in lines[max(0, handled_count - first_index) :]:
                handle_line(line)
                handled_count += 1

        def get_details() -> Any:
            nonlocal last_response_time
            details = _call_with_timeout(partial(self._client.get_job_info, job_id), REQUEST_TIMEOUT_SECONDS)
            last_response_time = time.monotonic()
            return details

        async def stream_log() -> None:
            first_index, partial_line = 0, ""
            async for text in self._client.tail_job_logs(job_id):
                *lines, partial_line = (partial_line + text).split("\n")
                handle_new_lines(lines, first_index)
                first_index += len(lines)

        async def stream_log_until_job_ends() -> None:
            """Also poll the status: the stream has no timeout, and closes about 5 s after the job ends."""
            stream = asyncio.create_task(stream_log())
            while not stream.done():
                if (await asyncio.wrap_future(_start_daemon_thread(get_details))).status.is_terminal():
                    return
                await asyncio.wait([stream], timeout=min(5.0, 0.1 + (last_response_time - start_time) / 50))
            stream.result()

        while True:
            try:
                if (details := get_details()).status.is_terminal():
                    log = _call_with_timeout(partial(self._client.get_job_logs, job_id), TRANSFER_TIMEOUT_SECONDS)
                    handle_new_lines(log.removesuffix("\n").split("\n"), 0)
                    return details
                # In another thread, since a notebook's main thread already runs an event loop.
                _start_daemon_thread(lambda: asyncio.run(stream_log_until_job_ends())).result()
            except Exception as error:  # requests, aiohttp and Ray each have their own exception types
                if time.monotonic() - last_response_time > RECONNECT_TIMEOUT_SECONDS:
                    raise PrepError(
                        f"lost the connection to Ray at {self.address} ({urls.redact_text(error)}). "
                        f"The job may still be running: see `ray job status {job_id}`."
                    ) from None
                time.sleep(1)

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error).__name__ == "AuthenticationError":
                raise PrepError(
                    f"Ray at {self.address} requires its token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH, "
                    "or store it in ~/.ray/auth_token. For a cluster that has none, set RAY_AUTH_MODE=disabled."
                ) from None
            raise PrepError(f"cannot {action} to Ray at {self.address}: {urls.redact_text(error)}") from None


def _call_with_timeout[T](request: Callable[[], T], timeout: float) -> T:
    """Ray's client has no timeout option, so a request without a response is abandoned in its thread."""
    try:
        return _start_daemon_thread(request).result(timeout)
    except TimeoutError:
        raise TimeoutError(f"no response within {timeout:g} s") from None


def _start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, a daemon thread delays neither Ctrl-C nor the interpreter's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
