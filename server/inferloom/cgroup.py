"""How much memory this process may use, which in a container is less than the machine has."""

import contextlib
import functools
import os
from pathlib import Path, PurePosixPath


@functools.cache
def memory_limit(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The least of physical memory and the limits of the process's cgroup and its ancestors, in v1 or v2."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        lines = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        root, file = (cgroups / controllers, "memory.limit_in_bytes") if controllers else (cgroups, "memory.max")
        # A container may be told the host's path for its group, and yet have that group mounted at the root.
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit.
                limits.append(int((root / folder / file).read_text()))
    return min(limits)
