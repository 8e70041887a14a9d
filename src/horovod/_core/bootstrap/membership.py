"""Finding out which job this process belongs to, and meeting its other workers."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import secrets
import socket
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from horovod import _variables
from horovod._control import ELASTIC_WORKER, Credentials, Placement, grouped, name_ranks, place
from horovod._control.rpc import Client, address_of, is_loopback, route_to
from horovod._core.bootstrap import mpi
from horovod._core.bootstrap.credentials import obtain_credentials
from horovod._core.bootstrap.deadline import StartDeadline
from horovod._core.bootstrap.embedded_coordinator import embedded_for
from horovod._core.bootstrap.launchers import EXPORTED, HOROVODRUN, Launch, detect, refuse_to_run_alone
from horovod._core.diagnostics import watchdog_of
from horovod._errors import ArgumentError, HorovodInternalError, MismatchError
from horovod._installation import roundel_version
from horovod._settings import Settings, variable_of


@dataclasses.dataclass(frozen=True)
class Membership:
    """This process's place in a job. An elastic job has a new one for each generation of workers."""

    placement: Placement = dataclasses.field(default_factory=Placement)
    client: Client | None = None  # None in a job of one process
    workers: Sequence[int] = (0,)  # the coordinator's number for each rank
    key: str = ""  # unique to this generation
    is_homogeneous: bool = True
    launched: int = 1  # how many processes the launcher started
    generation: int | None = None  # None unless the job is elastic
    # A worker that is added to a running job starts with a provisional membership. It sets itself up alone, so that the
    # others need not wait for that.
    is_provisional: bool = False
    launcher: str = ""  # is set if this is the fixed job that hvd.init() forms without `comm`

    @property
    def is_elastic(self) -> bool:
        return self.generation is not None


class _WorkerInfo(NamedTuple):
    """What each worker tells the others when they meet."""

    version: str  # It must stay first, so that any two versions can tell that they differ.
    host: str
    address: str  # It is empty on the coordinator's host, whose own connection shows no route to the others.
    local_rank: int | None
    nonce: str


def own_host() -> str:
    return os.environ.get(_variables.HOSTNAME) or socket.gethostname()


def meet(comm: Any, settings: Settings) -> Membership:
    if ELASTIC_WORKER in os.environ:
        if comm is not None:
            raise ArgumentError(
                "init(comm=...) cannot choose ranks in an elastic job, where they change. Leave it out."
            )
        client = _elastic_client(settings)
        if not _generations and client.ask("is_under_way", lambda: None):
            return Membership(Placement.from_environment(os.environ), client, generation=-1, is_provisional=True)
        return meet_next_generation(settings, has_state=True)
    launch = detect()
    if launch is None:
        refuse_to_run_alone()
        _chosen_workers(comm, 0, 1)
        return Membership()
    workers = _chosen_workers(comm, launch.rank, launch.size)
    membership = Membership()
    if launch.size > 1 or launch.launcher == HOROVODRUN:
        deadline, address = StartDeadline(settings.start_timeout), chosen_address(settings, launch.rank)
        credentials = obtain_credentials(launch, comm, address, deadline)
        membership = meet_fixed_job(credentials, launch, workers, deadline, settings)
    export_placement(dataclasses.replace(membership, launcher=launch.launcher))
    return dataclasses.replace(membership, launcher=launch.launcher if comm is None else "")


def export_placement(membership: Membership) -> None:
    """Set the variables that horovodrun would have set."""
    if membership.launcher != HOROVODRUN:
        os.environ.update(membership.placement.to_environment() | {EXPORTED: membership.launcher})


_generations: list[int] = []  # the generations that this process has been in


def meet_next_generation(settings: Settings, has_state: bool, missed_commits: int = 0) -> Membership:
    """Wait for the other workers of an elastic job. Exits, with code 0, if the job no longer wants this one."""
    client, deadline = _elastic_client(settings), StartDeadline(settings.start_timeout)
    is_first = not client.ask("is_under_way", lambda: None)

    def describe() -> str | None:
        absent = client.ask("absent", lambda: None)
        return f"{name_ranks(absent)} did not arrive" if absent else None

    def keep_waiting() -> None:
        if is_first:  # Later waits are bounded by the watchdog and the launcher's elastic timeout.
            deadline.check(describe, should_log=lambda: client.worker == 0)

    # The local rank chooses a GPU, so it stays what the launcher made it.
    own = _own_info(client, settings, int(os.environ["HOROVOD_LOCAL_RANK"]))
    with watchdog_of(client).between_generations():
        answer = client.ask(
            "apply", keep_waiting, introduction=own, host=own.host, has_state=has_state, missed_commits=missed_commits
        )
    if answer is None:
        sys.exit(0)
    number, workers, answers = answer
    _generations.append(number)
    everyone = _read_worker_info(client, own, answers, workers)
    placements = place([peer.host for peer in everyone], [peer.local_rank or 0 for peer in everyone])
    membership = dataclasses.replace(
        _membership_of(client, workers, everyone, placements, len(workers)), generation=number
    )
    os.environ.update(membership.placement.to_environment() | membership.placement.to_torchrun_environment())
    return membership


def _elastic_client(settings: Settings) -> Client:
    worker, credentials = int(os.environ[ELASTIC_WORKER]), Credentials.from_environment(os.environ)
    if credentials is None:
        raise ArgumentError(f"{ELASTIC_WORKER} is set, though horovodrun did not start this process. Unset it.")
    return connect(credentials, worker, settings)


def _chosen_workers(comm: Any, worker: int, size: int) -> list[int]:
    try:
        if mpi.is_communicator(comm):
            workers = mpi.world_ranks(comm, size)
        else:
            workers = list(map(operator.index, () if comm is None else comm)) or list(range(size))
    except TypeError:
        raise ArgumentError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}.") from None
    if worker not in workers or len(set(workers)) != len(workers) or not set(workers) <= set(range(size)):
        raise ArgumentError(
            f"init() got comm={comm!r} on rank {worker}. It must list distinct ranks below {size}, this one among them."
        )
    return workers


def chosen_address(settings: Settings, worker: int) -> str | None:
    if not (interfaces := settings.interfaces or settings.torch_interfaces):
        return None
    try:
        return address_of(interfaces)
    except LookupError as error:
        variable = variable_of("interfaces") if settings.interfaces else variable_of("torch_interfaces")
        raise ArgumentError(f"{variable} is wrong for rank {worker} on {socket.gethostname()}: {error}.") from None


def connect(credentials: Credentials, worker: int, settings: Settings) -> Client:
    """Connect to the coordinator. The connection is reused by every init() of the process."""
    return _connect(credentials, worker, chosen_address(settings, worker))


@functools.cache
def _connect(credentials: Credentials, worker: int, address: str | None) -> Client:
    try:
        client = Client(credentials, worker, address)
    except OSError as error:
        raise HorovodInternalError(
            f"rank {worker} cannot reach its job's coordinator at {credentials.host}:{credentials.port} ({error})."
        ) from None
    watchdog_of(client)
    return client


@functools.cache  # The first answer is kept, because the client's address changes afterwards.
def _is_beside_coordinator(client: Client) -> bool:
    return is_loopback(client.address) or client.address == client.credentials.host


def meet_fixed_job(
    credentials: Credentials, launch: Launch, workers: list[int], deadline: StartDeadline, settings: Settings
) -> Membership:
    client = connect(credentials, launch.rank, settings)
    own = _own_info(client, settings, launch.local_rank)
    everyone = _read_worker_info(client, own, _gather_at_start(client, workers, own, deadline), workers)
    placements = place(_hosts_of(everyone, launch, is_whole=workers == list(range(launch.size))))
    return _membership_of(client, workers, everyone, placements, launch.size)


def _own_info(client: Client, settings: Settings, local_rank: int | None) -> _WorkerInfo:
    lacks_route = not (settings.interfaces or settings.torch_interfaces) and _is_beside_coordinator(client)
    address = "" if lacks_route else client.address
    return _WorkerInfo(roundel_version(), own_host(), address, local_rank, secrets.token_hex(8))


def _read_worker_info(client: Client, own: _WorkerInfo, answers: list[Any], workers: list[int]) -> list[_WorkerInfo]:
    _refuse_mixed_versions([answer[0] for answer in answers], workers)
    everyone = [_WorkerInfo(*answer) for answer in answers]
    if not own.address:
        client.address = address_towards([peer.address for peer in everyone]) or client.address
    return everyone


def _membership_of(
    client: Client, workers: list[int], everyone: list[_WorkerInfo], placements: list[Placement], launched: int
) -> Membership:
    is_homogeneous = len({placement.local_size for placement in placements}) == 1
    placement = placements[workers.index(client.worker)]
    return Membership(placement, client, workers, everyone[0].nonce, is_homogeneous, launched)


def _hosts_of(everyone: Sequence[_WorkerInfo], launch: Launch, is_whole: bool) -> Sequence[Hashable]:
    if launch.launcher == HOROVODRUN:  # horovodrun names the hosts itself.
        return [peer.host for peer in everyone]
    labels = [(peer.host, peer.address) for peer in everyone]
    local_ranks = [peer.local_rank for peer in everyone if peer.local_rank is not None]
    return number_hosts(labels, local_ranks) if is_whole and len(local_ranks) == len(labels) else labels


def _refuse_mixed_versions(versions: Sequence[str], workers: Sequence[int]) -> None:
    holders = grouped(zip(versions, workers, strict=True))
    if len(holders) > 1:
        sides = "; ".join(f"{version} on {name_ranks(ranks)}" for version, ranks in holders.items())
        raise MismatchError(f"The ranks have different versions of Roundel: {sides}. Install the same one everywhere.")


def _gather_at_start(client: Client, workers: list[int], value: Any, deadline: StartDeadline) -> list[Any]:
    key = f"init/{hash(tuple(workers))}"
    arrived: list[int] = []
    embedded = embedded_for(client.credentials)

    def describe() -> str | None:
        arrived[:] = client.ask("arrived", lambda: None, key=key)
        if not arrived:
            return None
        return f"{name_ranks(arrived)} arrived, and {name_ranks(set(workers) - set(arrived))} did not"

    def keep_waiting() -> None:
        if embedded:
            embedded.refuse_if_locked_out()
        deadline.check(describe, should_log=lambda: client.worker == min(arrived))

    try:
        answers = list(client.ask("gather", keep_waiting, key=key, workers=workers, value=value))
    except ConnectionError as error:
        raise HorovodInternalError(f"{deadline.call} cannot complete: {error}") from None
    if embedded:  # This frees MASTER_PORT before any rank can go on to an init_process_group() of its own.
        embedded.note_arrived(workers)
    return answers


def number_hosts(labels: Sequence[Hashable], local_ranks: Sequence[int]) -> list[int]:
    """Return the number of each rank's host. Hosts that have the same label are told apart by the local ranks."""
    hosts: list[int] = []
    label_of: list[Hashable] = []
    sizes: list[int] = []
    for label, local_rank in zip(labels, local_ranks, strict=True):
        fitting = [host for host, size in enumerate(sizes) if size == local_rank] if local_rank else []
        alike = [host for host, other in enumerate(label_of) if other == label] if local_rank else []
        if choices := [host for host in alike if sizes[host] == local_rank] or alike or fitting:
            host = hosts[-1] if hosts[-1] in choices else choices[0]
        else:
            host = len(sizes)
            label_of.append(label)
            sizes.append(0)
        sizes[host] += 1
        hosts.append(host)
    return hosts


def address_towards(peers: Sequence[str]) -> str | None:
    """This host's address on the route to the first of `peers` that is elsewhere. Nothing is sent."""
    routes = (address for peer in peers if peer and not is_loopback(peer) for address in route_to(peer))
    return next(routes, None)
