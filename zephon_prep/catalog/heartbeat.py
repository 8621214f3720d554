"""Tell whether a process is alive: by its id on the same machine, and by a heartbeat from any other.

The command imports this module before it limits NumPy's threads, so it must not import NumPy or Arrow.
"""

import hashlib
import os
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from zephon_prep.errors import PrepError

HEARTBEAT_SECONDS = 15.0
EXPIRY_SECONDS = 120.0
# Workers may be forked beside this thread: a local write takes no lock that they use.
# A remote write needs other threads, which prevent a fork.
HEARTBEAT_THREAD_NAME = "prep-heartbeat"


class Heartbeat:
    """Calls `renew` periodically on a thread of its own, and ignores its PrepError."""

    def __init__(self, renew: Callable[[], None]) -> None:
        self._renew, self._stopping = renew, threading.Event()
        self._thread = threading.Thread(target=self._send_heartbeats, name=HEARTBEAT_THREAD_NAME, daemon=True)

    def start(self) -> None:
        if not self._thread.is_alive():
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def _send_heartbeats(self) -> None:
        while not self._stopping.wait(HEARTBEAT_SECONDS):
            with suppress(PrepError):
                self._renew()


def create_process_token() -> str:
    """Return a unique name that identifies this process to `is_process_running`."""
    return f"{_get_machine_id()}-{os.getpid()}-{uuid.uuid4().hex}"


def is_process_running(name: str) -> bool | None:
    """Return whether the process whose token ends `name` exists, or None if it is on another machine."""
    match name.split("-"):
        case [*_, machine_id, pid, _] if machine_id == _get_machine_id() and pid.isdecimal():
            try:
                os.kill(int(pid), 0)
            except OSError as error:
                return not isinstance(error, ProcessLookupError)
            return True
    return None


@cache
def _get_machine_id() -> str:
    """Return an id shared by processes that see each other's pids. Containers may share a host name, but not this."""
    namespace, boot_id = Path("/proc/self/ns/pid"), Path("/proc/sys/kernel/random/boot_id")
    is_linux = namespace.exists() and boot_id.exists()
    identity = [namespace.stat().st_ino, boot_id.read_text()] if is_linux else [uuid.getnode()]
    return hashlib.sha256(msgspec.json.encode([socket.gethostname(), *identity])).hexdigest()[:12]
