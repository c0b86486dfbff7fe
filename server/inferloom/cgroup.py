"""How much memory and how many cores this process may use, which in a container is less than the machine has."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def memory_limit(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The least of physical memory and the limits of the process's cgroup and its ancestors."""
    limits = _numbers(cgroups, membership, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit[0] for limit in limits)])


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The affinity mask, cut down to the tightest CPU quota of the process's cgroup and its ancestors."""
    found = _numbers(cgroups, membership, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    quotas = [quota / period for quota, period in found if quota > 0]
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *quotas]) + 0.25))


def _numbers(cgroups: Path, membership: Path, controller: str, v2: list[str], v1: list[str]) -> Iterator[list[int]]:
    """Those in the files of each group that has them. A group with no limit says "max" or -1."""
    lines = []
    with contextlib.suppress(OSError):
        lines = membership.read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        root, files = (cgroups / controller, v1) if controllers else (cgroups, v2)
        # A container may be told the host's path for its group, and yet have that group mounted at the root.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                yield [int(word) for name in files for word in (root / folder / name).read_text().split()]
