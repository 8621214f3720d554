"""The GPUs and memory of this machine, and how many workers fit on a node."""

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from zephon_prep.errors import PrepError, format_list
from zephon_prep.options.transforms import TaskResources

DEVICE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_MEMORY_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # of a container

type NodeResources = Mapping[str, float]  # by Ray's names: CPU, GPU and memory


def list_devices() -> list[str]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES names, or without it, the UUID of each that nvidia-smi lists."""
    if (names := os.environ.get(DEVICE_VARIABLE)) is None:
        try:
            command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            names = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
        except OSError, subprocess.SubprocessError:
            return []
    return [name for name in names.replace(",", " ").split() if name not in ("-1", "NoDevFiles")]


def get_memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _MEMORY_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # unlimited is "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def count_slots(node: NodeResources, resources: TaskResources) -> int:
    """Return how many workers with `resources` fit on `node`. A fraction does not span two CPUs or GPUs."""
    requests = {"CPU": resources.cpus, "GPU": resources.gpus, "memory": resources.memory}
    return min(
        int(node.get(name, 0) // amount) if amount >= 1 else int(node.get(name, 0) * int(1 / amount))
        for name, amount in requests.items()
        if amount
    )


def create_capacity_error(resources: TaskResources, nodes: list[NodeResources], subject: str) -> PrepError:
    """`subject` states that the `nodes` lack the resources, as in "this machine does not have that"."""
    sizes = [TaskResources(node.get("CPU", 0), node.get("GPU", 0), int(node.get("memory", 0))) for node in nodes]
    return PrepError(
        f"each task requests {resources}, but {subject}. Lower --task-cpus, --task-gpus or --task-memory. "
        f"Available:{format_list(list(dict.fromkeys(sizes)), max_items=10)}"
    )
