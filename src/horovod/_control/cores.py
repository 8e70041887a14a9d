"""The number of cores that this process may use, under its affinity mask and its cgroup's quota."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cpu_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return max(1, int(min(allowed, quota)))


def cpu_quota(membership: Path, mount: Path) -> float:
    """The tightest limit, in cores, on a process's cgroup and its ancestors; infinite if there is none."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return math.inf
    return min(map(_quota_of, _cpu_cgroups(lines, mount)), default=math.inf)


def _cpu_cgroups(membership: list[str], mount: Path) -> Iterator[Path]:
    for line in membership:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = mount / "cpu" if controllers else mount
        group = PurePosixPath(name.lstrip("/"))
        # A container often sees its own group as the root, under a name that does not exist there.
        yield from (root / level for level in (group, *group.parents))


def _quota_of(cgroup: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        # No limit is spelled "max" in version 2 and -1 in version 1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
            if quota > 0:
                return quota / period
    return math.inf
