"""The host's memory, as far as this process may use it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, for versions 2 and 1: the limit, the use, and the counter of what can be freed.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def host_memory() -> tuple[int, int]:
    """Free and total bytes."""
    import psutil  # importing accel does not pay for it

    memory = psutil.virtual_memory()
    frees, totals = zip((memory.available, memory.total), *_group_limits(), strict=True)
    return min(frees), min(totals)


def _group_limits() -> Iterator[tuple[int, int]]:
    """A container, a batch scheduler or systemd may limit our control group or any above it."""
    own: dict[str, str] = {}
    with suppress(OSError, ValueError):
        own = dict(line.split(":", 2)[1:] for line in OWN_CGROUPS.read_text().splitlines())
    for controller, (*names, counter) in CGROUP_FILES.items():
        group = PurePosixPath(own.get(controller, "").lstrip("/"))
        for folder in (CGROUP_ROOT / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such group, or its limit is "max"
                limit, used = (int((folder / name).read_text()) for name in names)
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, limit - used + int(counters.get(counter, 0))), limit
