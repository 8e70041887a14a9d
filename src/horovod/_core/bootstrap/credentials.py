"""Getting the address and the secret of the job's coordinator. See [Note: Passing the secret]."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

from horovod._control import Credentials
from horovod._core.bootstrap import mpi
from horovod._core.bootstrap.boards import Board, FileBoard, PortBoard, StoreBoard
from horovod._core.bootstrap.connect_info import ConnectInfo, LockedOut, given_secret
from horovod._core.bootstrap.deadline import StartDeadline
from horovod._core.bootstrap.embedded_coordinator import EmbeddedCoordinator
from horovod._core.bootstrap.launchers import HOROVODRUN, SRUN, TORCHRUN, Launch, first_node
from horovod._core.bootstrap.private_files import shared_folders, temporary_folder_identity
from horovod._errors import ArgumentError, HorovodInternalError

_TORCH_PORT = 29500
_STEP_PORTS = range(20000, 29000)  # below the ports that the kernel hands out

_credentials: dict[Launch, Credentials] = {}  # These are reused by every init() of the process.


def obtain_credentials(launch: Launch, comm: Any, address: str | None, deadline: StartDeadline) -> Credentials:
    """`address` is the one that the user has chosen for this rank, if any."""
    if launch.launcher == HOROVODRUN and (credentials := Credentials.from_environment(os.environ)):
        return credentials
    if mpi.is_communicator(comm):  # Ranks outside the communicator may never call init().
        return _through_mpi(comm, launch, address, deadline)
    if launch not in _credentials:
        if boards := _choose_boards(launch):
            _credentials[launch] = _through_boards(boards, launch, address, deadline)
        else:
            _credentials[launch] = _through_mpi(mpi.world(), launch, address, deadline)
    return _credentials[launch]


def _choose_boards(launch: Launch) -> list[Board]:
    """Return the boards on which rank 0 posts its ConnectInfo, or none if mpi4py is to broadcast it."""
    job, master = f"{launch.launcher}/{launch.job}", os.environ.get("MASTER_ADDR", "").strip("[]")
    if launch.on_one_host:
        advice = "all ranks need the same host and writable TMPDIR"
        if launch.launcher == TORCHRUN:
            advice += ", or else a MASTER_ADDR that is not loopback"
        return [FileBoard([tempfile.gettempdir()], job, advice)]
    if launch.launcher == SRUN:
        return _boards_of_step(job, master)
    if launch.launcher != TORCHRUN and not (master and given_secret()):
        world = mpi.world()
        if world is not None and world.Get_size() == launch.size:
            return []
    if not master:
        raise ArgumentError(
            f"{launch.launcher} does not say where rank 0 runs. Set MASTER_ADDR to its host on every rank, "
            "or install mpi4py, built for this MPI."
        )
    is_served = launch.launcher == TORCHRUN and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return [(StoreBoard if is_served else PortBoard)(master, _master_port(_TORCH_PORT))]


def _boards_of_step(job: str, master: str) -> list[Board]:
    """Without ROUNDEL_SECRET a file is enough. The port then shows a rank that finds none that it is locked out."""
    port = _STEP_PORTS[zlib.crc32(job.encode()) % len(_STEP_PORTS)]
    if given_secret():
        return [PortBoard(master or _first_node_of_step(), _master_port(port))]
    boards: list[Board] = [FileBoard(shared_folders(), job, "if the nodes share no such folder, set ROUNDEL_SECRET")]
    with contextlib.suppress(ArgumentError):
        boards.append(PortBoard(master or _first_node_of_step(), port))
    return boards


def _first_node_of_step() -> str:
    try:
        return first_node(os.environ.get("SLURM_STEP_NODELIST", ""))
    except ValueError as error:
        raise ArgumentError(f"SLURM_STEP_NODELIST: {error}. Set MASTER_ADDR to rank 0's host.") from None


def _master_port(default: int) -> int:
    text = os.environ.get("MASTER_PORT", "").strip() or str(default)
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise ArgumentError(f"MASTER_PORT is {text!r}; set it to a port from 1 to 65535.")
    return int(text)


@functools.cache
def _embedded_coordinator(on_one_host: bool, is_tmpdir_shared: bool, address: str | None) -> EmbeddedCoordinator:
    preferred = list(filter(None, (address, os.environ.get("MASTER_ADDR"))))
    return EmbeddedCoordinator(on_one_host, is_tmpdir_shared, preferred)


def _through_boards(
    boards: Sequence[Board], launch: Launch, address: str | None, deadline: StartDeadline
) -> Credentials:
    if launch.rank == 0:
        # On one host the board is in TMPDIR too, so a rank that has read it can also read the secret.
        coordinator = _embedded_coordinator(launch.on_one_host, launch.on_one_host, address)
        coordinator.invite(range(launch.size))
        _publish_on_any(boards, coordinator)
        return coordinator.credentials
    while True:
        # A board may still hold the ConnectInfo from before a restart. Connecting then fails, and it is read again
        # until the new one replaces it. torchrun's restart count cannot tell the two apart, since each host has its
        # own.
        reasons = []
        for board in boards:
            try:
                return _follow(board, launch.rank)
            except LookupError as error:
                reasons.append(str(error))
        state = f"rank {launch.rank} arrived, and rank 0 did not ({'; '.join(reasons)})"
        deadline.pause(state, should_log=launch.rank == 1)


def _publish_on_any(boards: Sequence[Board], coordinator: EmbeddedCoordinator) -> None:
    failures = []
    for board in boards:
        try:
            coordinator.publish(board)
        except ArgumentError as error:
            failures.append(error)
    if len(failures) == len(boards):
        raise failures[0]


def _follow(board: Board, rank: int) -> Credentials:
    connect_info = ConnectInfo.parse(board.get())
    try:
        return connect_info.find_credentials(rank)
    except LockedOut:
        board.report_locked_out(connect_info.report_of(rank))
        raise


def _through_mpi(comm: Any, launch: Launch, address: str | None, deadline: StartDeadline) -> Credentials:
    leads, everyone = comm.Get_rank() == 0, comm.Ibarrier()
    while not everyone.Test():
        deadline.pause(
            f"rank {launch.rank} arrived, and another rank of its MPI communicator did not", should_log=leads
        )
    on_one_host = mpi.is_on_one_host(comm)
    members, folders = zip(*mpi.allgather(comm, [launch.rank, temporary_folder_identity()]), strict=True)
    coordinator = _embedded_coordinator(on_one_host, len(set(folders)) == 1, address) if leads else None
    if coordinator:
        coordinator.invite(members)
    connect_info = ConnectInfo(*mpi.allgather(comm, coordinator and coordinator.connect_info)[0])
    credentials, problem = None, ""
    try:
        credentials = coordinator.credentials if coordinator else connect_info.find_credentials(launch.rank)
    except ArgumentError as error:
        problem = str(error)
    except LookupError as error:
        problem = (
            f"rank {launch.rank} cannot reach the first rank: {error}. Open the firewall between the hosts, "
            "or choose another network with HOROVOD_GLOO_IFACE."
        )
    problems = list(filter(None, mpi.allgather(comm, problem)))
    if problems or credentials is None:
        raise HorovodInternalError(f"{deadline.call} cannot complete: {problems[0]}")
    return credentials
