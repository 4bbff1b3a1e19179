"""The host's memory, as far as this process may use it."""

from pathlib import Path

# A container's memory limit and use, under versions 2 and 1 of control groups.
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def host_memory() -> tuple[int, int]:
    """Free and total bytes."""
    import psutil  # importing accel does not pay for it

    memory = psutil.virtual_memory()
    free, total = _container_memory() or (memory.available, memory.total)
    return min(free, memory.available), min(total, memory.total)


def _container_memory() -> tuple[int, int] | None:
    for names in CGROUP_FILES:
        try:
            limit, used, statistics = ((CGROUP_ROOT / name).read_text() for name in names)
            counters = dict(line.split() for line in statistics.splitlines())
            reclaimable = int(counters.get("inactive_file", 0))
            return max(0, int(limit) - int(used) + reclaimable), int(limit)
        except (OSError, ValueError):  # no such group, or its limit is "max"
            continue
    return None
