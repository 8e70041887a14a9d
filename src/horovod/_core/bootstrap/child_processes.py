"""Recognizing a process that a worker has started. It inherits the launcher's variables, but the rank is taken."""

from __future__ import annotations

import json
import multiprocessing
import os

from horovod._control import Placement

_HOLDER = "ROUNDEL_RANK_HOLDER"
# A launcher that a worker starts changes at least one of these for its own workers, which then are no mere children.
_IDENTITY = (
    "ROUNDEL_COORDINATOR", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE",
    "PMI_RANK", "PALS_APID", "SLURM_STEP_ID", "SLURM_PROCID",
)  # fmt: skip


def _identity() -> list[str | None]:
    return [os.environ.get(variable) for variable in _IDENTITY]


def hold_rank(placement: Placement | None) -> None:
    """Tell the processes that this one starts that it has taken the rank, or with None that it has given it up."""
    if placement is not None:
        os.environ[_HOLDER] = json.dumps([os.getpid(), _identity(), placement])
    elif parents_placement() is None:
        os.environ.pop(_HOLDER, None)


def parents_placement() -> Placement | None:
    """The placement of the worker that started this process, if that worker holds the rank."""
    pid, identity, placement = json.loads(os.environ.get(_HOLDER, "[0, null, null]"))
    return Placement(*placement) if identity == _identity() and pid != os.getpid() else None


def is_multiprocessing_child() -> bool:
    """Whether multiprocessing started this process, as it does for a data loader. It may be importing the script."""
    return multiprocessing.current_process().name != "MainProcess"
