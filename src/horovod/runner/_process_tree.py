"""Keeping hold of every descendant of this process, however it detaches, and ending them all.

Adoption and death with the parent are Linux features. Elsewhere only process groups are ended.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections import defaultdict

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.01
_TERMINATE_SECONDS = 2.0
# A process stuck in a driver survives SIGKILL, and must not hold the job's end for ever.
_KILL_SECONDS = 10.0

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Become the parent of any descendant that loses its own, so that a daemon stays in this tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Have the kernel kill this process, just forked, when `parent` ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def signal_group(group: int, number: int) -> bool:
    """Signal a process group, and say whether it has any member."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def reap() -> dict[int, int]:
    """Collect the children that have ended: each one's exit code, or minus its signal, by pid."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def end_descendants() -> None:
    """Ask every descendant to end, kill those that do not, and reap them."""
    if not _has_children():
        return
    _signal_descendants(signal.SIGTERM)
    _signal_descendants(signal.SIGCONT)
    kill_at = time.monotonic() + _TERMINATE_SECONDS
    while _has_children() and time.monotonic() < kill_at + _KILL_SECONDS:
        if time.monotonic() >= kill_at:
            _signal_descendants(signal.SIGKILL)  # Repeated, because a process can fork after the scan.
        time.sleep(_POLL_SECONDS)


def is_stopped_descendant(pid: int) -> bool:
    """Stopped by a signal, that is. A debugger's stop has another letter."""
    return _descendants().get(pid) == b"T"


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _signal_descendants(number: int) -> None:
    for pid in _descendants():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _descendants() -> dict[int, bytes]:
    """The state of each, by pid."""
    # /proc/PID/task/TID/children would be quicker, but many kernels are built without it.
    children = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else []):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as stat:
            state, parent, *_ = stat.read().rpartition(b")")[2].split()
            children[int(parent)].append((int(name), state))
    states, pending = {}, children.pop(os.getpid(), [])
    while pending:
        pid, states[pid] = pending.pop()
        pending += children.pop(pid, [])
    return states


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
