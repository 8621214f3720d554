"""Run code in a subprocess whose memory is capped."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.servers import kill_tree

MEMORY_CAP = 800_000_000


def measure_private_memory(process):
    """Return the largest resident size in a process tree, without mapped files, which the kernel can reclaim."""
    sizes = [0]
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            memory = member.memory_info()
            sizes.append(memory.rss - memory.shared)
    return max(sizes)


def run_with_memory_cap(script, cap=MEMORY_CAP):
    """Run Python code, and fail as soon as it or one of its workers exceeds `cap` bytes. Return the peak."""
    process, peak = subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]), 0
    try:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, measure_private_memory(watched))
            assert peak <= cap, f"a process took {peak / 1e6:.0f} MB"
            time.sleep(0.02)
    finally:
        kill_tree(process)
    assert process.returncode == 0
    return peak
