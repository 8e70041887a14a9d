"""Keeping spares out of the job's way: they get idle CPU time, and memory only while there is plenty."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_FIRST_TO_BE_KILLED = "1000"
_NICEST = "19"
_AUTOGROUP_SECONDS = 0.1  # Linux lets an ordinary user change a session's priority only this often.


@functools.cache
def can_regain_priority() -> bool:
    """Any process may lower its priority, but only some may raise it again. A child tries both."""
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        return False
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        for policy in (os.SCHED_IDLE, os.SCHED_OTHER):
            os.sched_setscheduler(0, policy, os.sched_param(0))
        os._exit(0)
    finally:
        os._exit(1)


def give_way(pid: int) -> None:
    """Make a process the first that the kernel kills for memory, and let it run only on an idle core if possible."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text(_FIRST_TO_BE_KILLED)
    # Where Linux shares the cores out by session, only the session's priority counts. Any user may set it back to 0.
    with contextlib.suppress(OSError):
        _set_session(pid, _NICEST)
    if can_regain_priority():
        with contextlib.suppress(OSError):
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


def restore(pid: int) -> None:
    """Undo `give_way`, in the threads that have started since as well. Raises OSError if that fails."""
    score, own = Path(f"/proc/{pid}/oom_score_adj"), Path("/proc/self/oom_score_adj")
    if own.exists() and score.read_text() != own.read_text():
        score.write_text(own.read_text())
    restore_session(pid)
    restored: set[str] = set()
    while can_regain_priority() and (threads := set(os.listdir(f"/proc/{pid}/task")) - restored):
        for thread in threads:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread), os.SCHED_OTHER, os.sched_param(0))
        restored |= threads


def restore_session(pid: int) -> None:
    """Do the one part of `restore` that may have to wait. Raises OSError if it fails."""
    _set_session(pid, "0")


def _set_session(pid: int, niceness: str) -> None:
    autogroup = Path(f"/proc/{pid}/autogroup")
    if autogroup.exists() and autogroup.read_text().split()[-1:] not in ([], [niceness]):
        try:
            autogroup.write_text(niceness)
        except BlockingIOError:
            time.sleep(_AUTOGROUP_SECONDS)
            autogroup.write_text(niceness)


def free_memory() -> int:
    """Return the bytes that are available on this host, within the limits of a container or a scheduler."""
    import psutil

    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def own_memory_of(pid: int) -> int:
    """Return the bytes that a process holds, without the libraries' files that it shares with the workers."""
    import psutil

    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - memory.shared)


def _room_in_cgroups() -> Iterator[int]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit, held = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            group = Path(path.lstrip("/"))
            for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
                with contextlib.suppress(OSError, ValueError, KeyError):  # A group without a limit says "max".
                    usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    shared = usage.get("total_shmem" if controllers else "shmem", 0)
                    yield int((folder / limit).read_text()) - int(usage[held]) - int(shared)
