"""The number of CPUs that this process can use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def get_cpu_count(proc_directory: Path = Path("/proc/self")) -> int:
    """Return the lesser of the CPUs in the affinity mask and the cgroup CPU quota, rounded up."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # not Linux, or no readable cgroups
        for directory in _find_cgroup_directories(proc_directory):
            cpu_count = min(cpu_count, _read_quota(directory) or cpu_count)
    return cpu_count


def _find_cgroup_directories(proc_directory: Path) -> Iterator[Path]:
    """Yield the process's CPU cgroups and their ancestors, whose quotas also apply."""
    cgroups: dict[str, Path] = {}  # by file system type
    for line in (proc_directory / "cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (proc_directory / "mountinfo").read_text().splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        if cgroup := cgroups.get(filesystem_fields.partition(" ")[0]):
            mount_root, mount_point = mount_fields.split()[3:5]
            # A container mounts only its own subtree, while `cgroup` may be the path on the host.
            relative_path = cgroup.relative_to(mount_root) if cgroup.is_relative_to(mount_root) else Path()
            yield from (mount_point / ancestor for ancestor in (relative_path, *relative_path.parents))


def _read_quota(directory: Path) -> int | None:
    """Return the quota of one cgroup in whole CPUs, or None if it has none."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError):
            quota, period = " ".join((directory / name).read_text() for name in names).split()
            return math.ceil(int(quota) / int(period)) if quota.isdigit() else None  # unlimited is "max" or -1
    return None
