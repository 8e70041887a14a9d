"""Recognizing a process that a worker has started. It inherits the launcher's variables, but the rank is taken.

[Note: Fork servers]
From Python 3.14, a data loader's process is forked from a server that multiprocessing has started earlier. It has the
variables and the imports of that moment, which may be before hvd.init() or before an elastic reset. So a worker also
keeps its placement in a file in memory, which the server and its children read through /proc.
"""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from horovod import _variables
from horovod._control import Placement
from horovod._core.transport import create_memory_file

_HOLDER = "ROUNDEL_RANK_HOLDER"
# A launcher that a worker starts changes at least one of these for its own workers, which then are no mere children.
_IDENTITY = (
    _variables.COORDINATOR, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE",
    "PMI_RANK", "PALS_APID", "SLURM_STEP_ID", "SLURM_PROCID", "MV2_COMM_WORLD_RANK", "MVP_COMM_WORLD_RANK",
)  # fmt: skip
_FORK_SERVER = "from multiprocessing.forkserver import main"  # a part of its command
_MEMORY_FILE = "roundel-placement-{pid}"
_RECORD_BYTES = 256  # Each write covers the whole of the last one.


def _identity() -> list[str | None]:
    return [os.environ.get(variable) for variable in _IDENTITY]


class ParentWorker(NamedTuple):
    """What a child knows about the worker that started it."""

    placement: Placement
    is_homogeneous: bool


def hold_rank(placement: Placement, is_homogeneous: bool) -> None:
    """Tell the processes that this one starts that it has taken the rank."""
    record = ParentWorker(placement, is_homogeneous)
    os.environ[_HOLDER] = json.dumps([os.getpid(), _identity(), record])
    _write_record(record)


def release_rank() -> None:
    """Undo hold_rank(), if this process has called it."""
    if _holder()[0] == os.getpid():
        del os.environ[_HOLDER]
        _write_record(None)


def _holder() -> list[Any]:
    return list(json.loads(os.environ.get(_HOLDER, "[0, null, null]")))


def parent_worker() -> ParentWorker | None:
    """The worker that started this process, if that worker holds the rank."""
    pid, identity, record = _holder()
    if pid == os.getpid():
        return None
    if comes_from_fork_server() and (latest := _read_ancestors_record()):
        record = json.loads(latest)
    elif identity != _identity():
        return None
    return None if record is None else ParentWorker(Placement(*record[0]), record[1])


def parents_placement() -> Placement | None:
    parent = parent_worker()
    return None if parent is None else parent.placement


def is_multiprocessing_child() -> bool:
    """Whether multiprocessing started this process, as it does for a data loader. It may be importing the script."""
    return multiprocessing.current_process().name != "MainProcess" or comes_from_fork_server()


def comes_from_fork_server() -> bool:
    """Whether this process is multiprocessing's fork server, or was forked from it."""
    return any(_FORK_SERVER in word for word in sys.orig_argv)


@functools.cache
def _memory_file(pid: int) -> int:
    return create_memory_file(_MEMORY_FILE.format(pid=pid))


def _write_record(record: ParentWorker | None) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Without a memfd, the children have the variable.
        os.pwrite(_memory_file(os.getpid()), json.dumps(record).encode().ljust(_RECORD_BYTES), 0)


def _read_ancestors_record() -> bytes | None:
    """See [Note: Fork servers]."""
    import psutil

    own = psutil.Process()
    if _identity() != list(map(own.environ().get, _IDENTITY)):  # It has been made a worker of another job.
        return None
    for ancestor in own.parents():
        with contextlib.suppress(psutil.Error, OSError):
            if record := _record_of(ancestor.pid):
                return record
            if not any(_FORK_SERVER in word for word in ancestor.cmdline()):
                break
    return None


def _record_of(pid: int) -> bytes | None:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith(f"/memfd:{_MEMORY_FILE.format(pid=pid)} "):
                return descriptor.read_bytes()
    return None
