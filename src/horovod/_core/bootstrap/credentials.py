"""Getting the address and the secret of the job's coordinator, by the most private means that the launcher offers."""

from __future__ import annotations

import functools
import json
import os
import tempfile
import zlib
from typing import Any

from horovod._control import Credentials
from horovod._core.bootstrap import mpi
from horovod._core.bootstrap.deadline import StartDeadline
from horovod._core.bootstrap.embedded_coordinator import ConnectInfo, EmbeddedCoordinator, given_secret
from horovod._core.bootstrap.launchers import HOROVODRUN, SRUN, TORCHRUN, Launch, first_node
from horovod._core.bootstrap.stores import BootstrapStore, FileStore, TcpStore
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
        if store := _choose_store(launch):
            _credentials[launch] = _through_store(store, launch, address, deadline)
        else:
            _credentials[launch] = _through_mpi(mpi.world(), launch, address, deadline)
    return _credentials[launch]


def _choose_store(launch: Launch) -> BootstrapStore | None:
    """Return the store through which rank 0 publishes its ConnectInfo, or None if mpi4py is to broadcast it."""
    job, master = f"{launch.launcher}/{launch.job}", os.environ.get("MASTER_ADDR")
    if launch.on_one_host:
        return FileStore([tempfile.gettempdir()], job, "all ranks need the same host and writable TMPDIR")
    if launch.launcher == SRUN:
        if given_secret():
            port = _STEP_PORTS[zlib.crc32(job.encode()) % len(_STEP_PORTS)]
            return TcpStore(master or _first_node_of_step(), _master_port(port))
        folders = [os.path.expanduser("~"), os.environ.get("SLURM_SUBMIT_DIR") or os.getcwd()]
        return FileStore(folders, job, "if the nodes share no such folder, set ROUNDEL_SECRET to a random string")
    if launch.launcher != TORCHRUN and not (master and given_secret()):
        world = mpi.world()
        if world is not None and world.Get_size() == launch.size:
            return None
    if not master:
        raise ArgumentError(
            f"{launch.launcher} does not say where rank 0 runs. Set MASTER_ADDR to its host on every rank, "
            "or install mpi4py, built for this MPI."
        )
    return _master_store(launch, master)


def _master_store(launch: Launch, master: str) -> TcpStore:
    is_served = launch.launcher == TORCHRUN and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return TcpStore(master.strip("[]"), _master_port(_TORCH_PORT), is_served)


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
def _embedded_coordinator(on_one_host: bool, address: str | None) -> EmbeddedCoordinator:
    return EmbeddedCoordinator(on_one_host, [each for each in (address, os.environ.get("MASTER_ADDR")) if each])


def _through_store(store: BootstrapStore, launch: Launch, address: str | None, deadline: StartDeadline) -> Credentials:
    if launch.rank == 0:
        coordinator = _embedded_coordinator(launch.on_one_host, address)
        coordinator.publish(store, launch.size)
        if launch.may_have_other_hosts:
            coordinator.open_if_ranks_are_missing(
                _master_store(launch, os.environ["MASTER_ADDR"]), launch.size, address
            )
        return coordinator.credentials
    while True:
        # The store may still hold the ConnectInfo from before a restart. Connecting then fails, and it is read again
        # until the new one replaces it. torchrun's restart count cannot tell the two apart, since each host has its
        # own.
        try:
            return ConnectInfo(*json.loads(store.get())).find_credentials()
        except LookupError as error:
            state = f"rank {launch.rank} arrived, and rank 0 did not ({error})"
        deadline.pause(state, should_log=launch.rank == 1)


def _through_mpi(comm: Any, launch: Launch, address: str | None, deadline: StartDeadline) -> Credentials:
    leads, everyone = comm.Get_rank() == 0, comm.Ibarrier()
    while not everyone.Test():
        deadline.pause(
            f"rank {launch.rank} arrived, and another rank of its MPI communicator did not", should_log=leads
        )
    on_one_host = mpi.is_on_one_host(comm)
    if leads:
        coordinator = _embedded_coordinator(on_one_host, address)
        comm.bcast(json.dumps(coordinator.connect_info))
        return coordinator.credentials
    try:
        return ConnectInfo(*json.loads(comm.bcast(None))).find_credentials()
    except LookupError as error:
        raise HorovodInternalError(
            f"rank {launch.rank} cannot reach the first rank: {error}. Open the firewall between the hosts, "
            "or choose another network with HOROVOD_GLOO_IFACE."
        ) from None
