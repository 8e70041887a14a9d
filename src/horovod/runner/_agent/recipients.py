"""Choosing which of a worker's processes get a signal.

[Note: Recipients]
A worker's process group holds its program, any wrappers above it, and helpers below it, such as a DataLoader's
processes. A program that handles a signal needs its helpers in order to save, so nothing below it is signalled. A
Python process that does not handle the signal has nothing to save, and may itself be a wrapper, so the search goes on
below it. Wrappers get a signal that ends the job, or a script would go on to its next command. They do not get a
warning, because it would kill them.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from horovod.runner._agent.process_tree import members_of

if TYPE_CHECKING:
    import psutil

WARNING_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def choose_recipients(group: int, number: int) -> list[psutil.Process]:
    """Return the members of a process group that should get a signal, parents first. See [Note: Recipients]."""
    parents = members_of(group)
    pythons = {process for process in parents if _is_python(process)}
    programs = {process for process in pythons if _handles(process, number)}
    lineages = {process: _ancestors(process, parents) for process in parents}
    eligible = [process for process in parents if programs.isdisjoint(lineages[process])]
    eligible.sort(key=lambda process: len(lineages[process]))
    if number in WARNING_SIGNALS:
        handlers = programs or {process for process in eligible if _handles(process, number)}
        return [process for process in eligible if process in handlers] or eligible
    if not programs:
        return eligible
    # Other commands of a wrapper are spared, such as a `tee` that carries the program's output.
    wanted = pythons.union(*(lineages[process] for process in pythons))
    return [process for process in eligible if process in wanted]


def _ancestors(process: psutil.Process, parents: dict[psutil.Process, psutil.Process | None]) -> list[psutil.Process]:
    parent = parents[process]
    return [] if parent is None else [parent, *_ancestors(parent, parents)]


def _is_python(process: psutil.Process) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return os.path.basename(process.exe()).lower().startswith(("python", "pypy"))
    return False


def _handles(process: psutil.Process, number: int) -> bool:
    """Return whether a process catches, ignores or blocks a signal. Where the system does not say, assume so."""
    try:
        masks = re.findall(rb"^Sig(?:Cgt|Ign|Blk):\s*(\w+)", Path(f"/proc/{process.pid}/status").read_bytes(), re.M)
    except OSError:
        return True
    return not masks or any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
