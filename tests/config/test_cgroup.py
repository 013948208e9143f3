"""Container limits, read from a simulated cgroup file system."""

import math

import pytest

from mosopi_jax.config import cgroup
from mosopi_jax.config.cpu_count import get_cpu_count
from mosopi_jax.runs.execution import memory

CGROUP_V2_FILES = {
    "membership": "0::/job/task",
    "job/cpu.max": "50000 100000",
    "job/memory.max": "1000",
    "job/memory.stat": "anon 300\nfile 600",
    "job/task/cpu.max": "max 100000",
    "job/task/memory.max": "max",
}
CGROUP_V1_FILES = {
    "membership": "4:memory:/job\n1:cpu,cpuacct:/job",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.stat": "total_cache 600\ntotal_rss 300",
}


@pytest.fixture(autouse=True)
def use_temporary_root(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "_MEMBERSHIPS", tmp_path / "membership")


@pytest.mark.parametrize(
    "files", [CGROUP_V1_FILES, CGROUP_V2_FILES], ids=["version 1", "version 2"]
)
def test_limits_are_minimum_over_ancestor_cgroups(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cgroup.get_cpu_limit(), cgroup.get_free_memory()) == (0.5, 700)
    assert get_cpu_count() == 1
    assert memory.get_available_bytes(None) <= 2 * 700


def test_limits_are_infinite_without_cgroups():
    assert cgroup.get_cpu_limit() == cgroup.get_free_memory() == math.inf
