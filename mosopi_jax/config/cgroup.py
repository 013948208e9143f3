"""CPU and memory limits of Linux cgroups, which the operating system's totals do not reflect."""

import math
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def _iterate_groups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups (v1 or v2) and of their ancestors."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_ROOT / controllers / path for path in (group, *group.parents))


def _read_tokens(group: Path, *file_names: str) -> list[str]:
    paths = (group / name for name in file_names)
    return [token for path in paths if path.exists() for token in path.read_text().split()]


def get_cpu_limit() -> float:
    """Return this process's CPU quota in cores, or infinity if it has none."""
    limits = [math.inf]
    for group in _iterate_groups("cpu"):
        match _read_tokens(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(int(quota) / int(period))
    return min(limits)


def get_free_memory() -> float:
    """Return the free bytes under this process's memory limit, or infinity if it has none."""
    free_bytes = [math.inf]
    for group in _iterate_groups("memory"):
        match _read_tokens(group, "memory.max", "memory.limit_in_bytes"):
            case [limit] if limit.isdigit():
                tokens = _read_tokens(group, "memory.stat")
                usage = dict(zip(tokens[::2], tokens[1::2], strict=True))
                # The file cache is evicted on demand, so only anonymous memory counts.
                free_bytes.append(int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))
    return max(min(free_bytes), 0)
