import os

import pytest

from zephon_prep.cpus import get_cpu_count


def create_v1_quota(directory, quota):
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "mount_root", "files", "expected"),
    [
        ("0::/", "/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", "/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", "/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", "/", {"cpu.max": "max 100000"}, 16),
        ("0::/", "/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/job", "/", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        ("0::/pod/job", "/", {"other/cpu.max": "100000 100000"}, 16),
        ("2:cpu,cpuacct:/job", "/", create_v1_quota("job", "200000") | create_v1_quota(".", "-1"), 2),
        ("2:cpu,cpuacct:/docker/id", "/docker/id", create_v1_quota(".", "500000"), 5),
        ("2:cpuset:/job", "/", create_v1_quota("job", "200000"), 16),
    ],
)
def test_the_cpu_count_follows_the_cgroup_quota(tmp_path, monkeypatch, cgroup, mount_root, files, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    mount_point, filesystem = tmp_path / "mount", "cgroup2" if cgroup.startswith("0:") else "cgroup"
    (tmp_path / "cgroup").write_text(f"{cgroup}\n")
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 {mount_root} {mount_point} rw shared:4 - {filesystem} cgroup rw\n")
    for name, text in files.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(f"{text}\n")
    assert get_cpu_count(tmp_path) == expected


def test_without_cgroups_the_cpu_count_is_the_affinity(tmp_path):
    assert get_cpu_count(tmp_path) == os.process_cpu_count()
