"""Working out from the environment which launcher started this process, and as which rank."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from horovod import _variables
from horovod._control.rpc import is_loopback
from horovod._core.bootstrap import mpi
from horovod._errors import ArgumentError

HOROVODRUN, TORCHRUN, SRUN = "horovodrun", "torchrun", "srun"
# Set beside the HOROVOD_* variables that init() exports, to tell them from those of the original horovodrun.
EXPORTED = "ROUNDEL_LAUNCHER"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here
_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "fish"}
_NUMBERS = r"[0-9]+(?:-[0-9]+)?"
_NODES = rf"(?:[^\[\],\s]|\[{_NUMBERS}(?:,{_NUMBERS})*\])+"

# Each is a variable, the highest value that it has in a job of one process, and a variable that is set beside it.
_SIGNS_OF_A_JOB = (
    ("FLUX_JOB_SIZE", 1, "FLUX_TASK_RANK"),
    ("JSM_NAMESPACE_SIZE", 1, "JSM_NAMESPACE_RANK"),
    ("MPIRUN_NPROCS", 1, "MPIRUN_RANK"),
    ("PMIX_RANK", 0, "PMIX_NAMESPACE"),
    ("WORLD_SIZE", 1, "NODE_RANK"),
)


class Launch(NamedTuple):
    """What a launcher says about this process."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None = None
    on_one_host: bool = False  # true only if this rank is known to be on rank 0's host, with no sign of another
    job: str = ""  # the same on all ranks of one host, and different for jobs that run side by side


def _optional(variable: str) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return None
    if not text.isdecimal():
        raise ArgumentError(f"{variable} is {text!r}; set it to a whole number, or unset it.")
    return int(text)


def _required(variable: str) -> int:
    if (number := _optional(variable)) is None:
        raise ArgumentError(f"{variable} is not set, though the launcher's other variables are. Pass it on too.")
    return number


def _joined(*variables: str) -> str:
    return "/".join(os.environ.get(variable, "") for variable in variables)


def _horovodrun() -> Launch:
    return Launch(HOROVODRUN, _required(_variables.RANK), _required(_variables.SIZE))


def _torchrun() -> Launch:
    size, local_size = _required("WORLD_SIZE"), _optional("LOCAL_WORLD_SIZE")
    # The first of several hosts may name itself by loopback, so that counts only if the launcher says nothing more.
    on_one_host = is_loopback(os.environ.get("MASTER_ADDR", "")) if local_size is None else local_size >= size
    job = _joined("MASTER_PORT", "TORCHELASTIC_RUN_ID")
    with contextlib.suppress(OSError):  # a port is unique only within its network namespace
        job += os.readlink("/proc/self/ns/net")
    return Launch(TORCHRUN, _required("RANK"), size, _optional("LOCAL_RANK"), on_one_host, job)


def _open_mpi() -> Launch:
    rank, size = _required("OMPI_COMM_WORLD_RANK"), _required("OMPI_COMM_WORLD_SIZE")
    local_rank, local_size = _optional("OMPI_COMM_WORLD_LOCAL_RANK"), _optional("OMPI_COMM_WORLD_LOCAL_SIZE")
    job = _joined("PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR", "OMPI_MCA_ess_base_jobid")
    return Launch("Open MPI", rank, size, local_rank, local_size == size, job)


def _mpich() -> Launch:
    rank, size = _required("PMI_RANK"), _required("PMI_SIZE")
    # There is no job id, but a host's ranks descend from one proxy.
    _, proxy = _setter_of(["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"])
    return Launch("MPICH", rank, size, _optional("MPI_LOCALRANKID"), _optional("MPI_LOCALNRANKS") == size, str(proxy))


def _mvapich(prefix: str) -> Launch:
    rank, size = _required(f"{prefix}_RANK"), _required(f"{prefix}_SIZE")
    job = os.environ.get("MPIRUN_ID") or str(_setter_of([f"{prefix}_RANK", f"{prefix}_SIZE"])[1])
    on_one_host = _optional(f"{prefix}_LOCAL_SIZE") == size
    return Launch("MVAPICH", rank, size, _optional(f"{prefix}_LOCAL_RANK"), on_one_host, job)


def _srun() -> Launch:
    rank, size = _required("SLURM_PROCID"), _required("SLURM_STEP_NUM_TASKS")
    job = _joined("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID")
    return Launch(SRUN, rank, size, _optional("SLURM_LOCALID"), _optional("SLURM_STEP_NUM_NODES") == 1, job)


def _aprun() -> Launch:
    rank = _required("PALS_RANKID" if "PALS_RANKID" in os.environ else "ALPS_APP_PE")
    if (size := _optional("PMI_SIZE")) is None:
        if (world := mpi.world()) is None or world.Get_rank() != rank:
            raise ArgumentError(
                "aprun does not say how many ranks it started. Install mpi4py, built for this system's MPI, or set "
                "PMI_SIZE to that number and MASTER_ADDR to rank 0's host."
            )
        size = world.Get_size()
    on_one_host = _optional("PALS_LOCAL_SIZE") == size
    return Launch("aprun", rank, size, _optional("PALS_LOCAL_RANKID"), on_one_host, _joined("PALS_APID", "ALPS_APP_ID"))


def _candidates() -> list[tuple[Sequence[str], Callable[[], Launch]]]:
    """The launchers whose variables are set, each with those variables. The likeliest to be innermost comes first."""
    is_step = (_optional("SLURM_STEP_ID") or 0) < _FIRST_SPECIAL_STEP
    # horovodrun sets RANK too, as do many scripts that other launchers start.
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ or (
        "MASTER_ADDR" in os.environ and _variables.COORDINATOR not in os.environ
    )
    of_step = ["SLURM_PROCID", "SLURM_STEP_ID"]
    known = [
        ([_variables.COORDINATOR], _horovodrun, True),
        (["RANK", "WORLD_SIZE"], _torchrun, is_torchrun),
        (["OMPI_COMM_WORLD_RANK"], _open_mpi, True),
        (["PMI_RANK", "MPI_LOCALNRANKS"], _mpich, True),
        (["PALS_RANKID"], _aprun, True),
        (["ALPS_APP_PE"], _aprun, True),
        (of_step, _srun, is_step and not _is_typed_into_srun(of_step)),
        (["PMI_RANK"], _mpich, not _is_typed_into_srun(["PMI_RANK", "PMI_SIZE"])),  # srun and aprun may set this one
        (["MV2_COMM_WORLD_RANK"], lambda: _mvapich("MV2_COMM_WORLD"), True),
        (["MVP_COMM_WORLD_RANK"], lambda: _mvapich("MVP_COMM_WORLD"), True),
    ]
    return [(names, read) for names, read, applies in known if applies and all(map(os.environ.get, names))]


def _is_typed_into_srun(variables: Sequence[str]) -> bool:
    """Whether these variables come from the shell of `srun --pty bash`, whose other tasks do not run this program."""
    if "SLURM_PTY_PORT" not in os.environ or not all(map(os.environ.get, variables)):
        return False
    import psutil

    for ancestor in psutil.Process().parents()[: _setter_of(variables)[0]]:
        with contextlib.suppress(psutil.Error):
            if _is_interactive_shell(ancestor.cmdline()):
                return True
    return False


def _is_interactive_shell(command: Sequence[str]) -> bool:
    """Whether this command line starts a shell, and gives it neither a script nor a command."""
    if not command or os.path.basename(command[0]).lstrip("-") not in _SHELLS:
        return False
    takes_value = ("--rcfile", "--init-file", "-o", "-O")
    return all(word.startswith("-") or before in takes_value for before, word in itertools.pairwise(command))


def _setter_of(variables: Sequence[str]) -> tuple[int, int]:
    """The distance and process id of the nearest ancestor that was not itself started with these values."""
    import psutil

    for distance, ancestor in enumerate(psutil.Process().parents()):
        try:
            inherited = ancestor.environ()
        except psutil.Error:  # a scheduler's daemon
            return distance, ancestor.pid
        if any(inherited.get(variable) != os.environ.get(variable) for variable in variables):
            return distance, ancestor.pid
    return sys.maxsize, 0


def detect() -> Launch | None:
    """Return what the innermost launcher says, or None if no launcher started this process."""
    _refuse_original_horovodrun()
    if not (candidates := _candidates()):
        if os.environ.get("RANK") and (size := _optional("WORLD_SIZE") or 1) > 1:
            raise ArgumentError(
                f"RANK is set and WORLD_SIZE is {size}, but MASTER_ADDR is not set. Set it to rank 0's host, "
                "or unset the other two to run alone."
            )
        return None
    _, read = candidates[0] if len(candidates) == 1 else min(candidates, key=lambda each: _setter_of(each[0])[0])
    launch = read()
    if launch.rank >= launch.size:
        raise ArgumentError(
            f"{launch.launcher}'s variables make this rank {launch.rank} of {launch.size}. Ranks count from 0."
        )
    return launch


def refuse_to_run_alone() -> None:
    """Raise if this process is one of several, by the variables of a launcher that detect() does not know."""
    nodes = os.environ.get("PET_NNODES", "").strip()  # It may be a range, such as 1:4.
    if nodes.rpartition(":")[2] not in ("", "1"):
        raise ArgumentError(
            f"PET_NNODES is {nodes}, so this is one node of a job for torchrun, as a Kubeflow TrainJob starts it. "
            "Start the script with `torchrun script.py`, which reads those variables, or unset it to run alone."
        )
    for variable, most_when_alone, companion in _SIGNS_OF_A_JOB:
        text = os.environ.get(variable, "").strip()
        if companion in os.environ and text.isdecimal() and int(text) > most_when_alone:
            raise ArgumentError(
                f"{variable} is {text}, so this is one of several processes, but Roundel does not know their launcher. "
                f"Set RANK, WORLD_SIZE and MASTER_ADDR for each, or unset {variable} to run alone."
            )


def _refuse_original_horovodrun() -> None:
    if _variables.COORDINATOR in os.environ or EXPORTED in os.environ:
        return
    if (_optional(_variables.SIZE) or 1) > 1 or _optional(_variables.RANK):
        raise ArgumentError(
            "HOROVOD_RANK or HOROVOD_SIZE describes a job of several ranks, but ROUNDEL_COORDINATOR is not set, as "
            f"when the original Horovod's horovodrun starts it. Use Roundel's ({sys.executable} -m horovod.runner), "
            "or unset both variables."
        )


def first_node(nodelist: str) -> str:
    """Return the first node of a Slurm list such as `gpu[01-03,07],rack[1-2]n[1-4]`. Raises ValueError."""
    if not (match := re.fullmatch(rf"({_NODES})(?:,{_NODES})*", nodelist.strip())):
        raise ValueError(f"{nodelist!r} is not a list of Slurm nodes")
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", match[1])
