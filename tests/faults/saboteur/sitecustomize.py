"""On PYTHONPATH, this breaks the Nth write to a directory, counted over a driver and its workers."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

DIRECTORY, NTH, HOW = os.environ["BREAK_IN"], int(os.environ["BREAK_AT"]), os.environ["BREAK_HOW"]
DRIVER = int(os.environ.setdefault("BREAK_DRIVER", str(os.getpid())))


def run_gc_after_long_pause():
    for lease in Path(DIRECTORY).rglob("_prep/active/writer-*"):
        os.utime(lease, (1, 1))
    shorten_timeout = "import zephon_prep.catalog.lease as lease; lease.FENCE_TIMEOUT_SECONDS = 0.1"
    script = f"{shorten_timeout}; import zephon_prep; zephon_prep.gc({DIRECTORY!r}, keep=1)"
    environment = os.environ | {"BREAK_IN": "nowhere"}
    subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)


def on_event(event, arguments):
    if event not in ("os.rename", "os.remove"):
        return None
    path = os.fspath(arguments[1 if event == "os.rename" else 0])
    if not path.startswith(DIRECTORY) or "-partial-" in path:
        return None
    with open(os.environ["BREAK_COUNTER"], "ab", buffering=0) as counter:
        counter.write(b".")
        if counter.tell() != NTH:
            return None
    if HOW == "fail":
        raise OSError(errno.EIO, "Input/output error")
    if HOW == "pause":
        return run_gc_after_long_pause()
    os.kill(DRIVER, signal.SIGKILL)
    return os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(on_event)
