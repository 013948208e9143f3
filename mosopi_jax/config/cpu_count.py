"""The number of CPU cores available to this process."""

import math
import os

from mosopi_jax.config import cgroup


def get_cpu_count() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quota allow, rounded up."""
    # `os.process_cpu_count` is newer than the Python of GPU images, where the benchmarks run.
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    return math.ceil(min(core_count or 1, cgroup.get_cpu_limit()))
