"""Tracking and ending every descendant of this process, including those that detach as daemons.

Adopting orphans and dying with the parent are Linux features. On other systems, a process whose parent has exited is
reached only through its process group.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.01
_TERMINATE_SECONDS = 2.0
# A process that is stuck in a device driver survives SIGKILL, so we stop waiting for it after this long.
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
    """Signal a process group, and return whether it has any member."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def reap() -> dict[int, int]:
    """Reap the children that have ended. Return each one's exit code, or minus its signal number, by pid."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def end_descendants(spared_groups: Collection[int] = ()) -> None:
    """Ask every descendant outside these process groups to end, kill those that do not, and reap them."""

    def targets() -> list[psutil.Process]:
        return [process for process in _descendants() if _group_of(process) not in spared_groups]

    def is_any_left() -> bool:
        return _has_children() and (not spared_groups or bool(targets()))

    if not is_any_left():
        return
    signal_each(targets(), signal.SIGTERM)
    signal_each(targets(), signal.SIGCONT)
    kill_at = time.monotonic() + _TERMINATE_SECONDS
    while is_any_left() and time.monotonic() < kill_at + _KILL_SECONDS:
        if time.monotonic() >= kill_at:
            signal_each(targets(), signal.SIGKILL)  # It is repeated, as a process can fork after it was listed.
        time.sleep(_POLL_SECONDS)


def is_stopped_descendant(pid: int) -> bool:
    """Return whether a signal has stopped this descendant. A stop in a debugger does not count."""
    import psutil

    try:
        return any(
            descendant.pid == pid and descendant.status() == psutil.STATUS_STOPPED for descendant in _descendants()
        )
    except psutil.Error:
        return False


def members_of(group: int) -> dict[psutil.Process, psutil.Process | None]:
    """Return the descendants in a process group, each with its parent if that is in the group too."""
    import psutil

    parents = {}
    for process in _descendants():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group:
                parents[process] = process.ppid()
    by_pid = {process.pid: process for process in parents}
    return {process: by_pid.get(parent) for process, parent in parents.items()}


def signal_each(processes: list[psutil.Process], number: int) -> None:
    import psutil

    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def is_alive(process: psutil.Process) -> bool:
    import psutil

    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _group_of(process: psutil.Process) -> int | None:
    try:
        return os.getpgid(process.pid)
    except OSError:
        return None


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _descendants() -> list[psutil.Process]:
    import psutil  # A job that leaves no process behind ends faster without this import.

    return psutil.Process().children(recursive=True)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
