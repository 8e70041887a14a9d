"""Finding out which job this process belongs to, and meeting its other workers."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import operator
import os
import secrets
import socket
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from horovod._control.addresses import address_of, is_loopback
from horovod._control.client import Client
from horovod._control.placement import Placement, Ticket, place
from horovod._control.wording import name_ranks
from horovod._core.launchers import mpi
from horovod._core.launchers.admission import obtain_ticket
from horovod._core.launchers.detection import EXPORTED, HOROVODRUN, Launch, detect
from horovod._core.launchers.layout import address_towards, number_hosts
from horovod._core.launchers.patience import Patience
from horovod._core.settings import Settings
from horovod._errors import ArgumentError, HorovodInternalError, MismatchError


@dataclasses.dataclass(frozen=True)
class Membership:
    """One generation of a job."""

    placement: Placement = dataclasses.field(default_factory=Placement)
    client: Client | None = None  # None in a job of one process
    workers: Sequence[int] = (0,)  # the coordinator's number for each rank
    key: str = ""  # unique to this generation
    is_homogeneous: bool = True
    launched: int = 1  # how many processes the launcher started


class _Introduction(NamedTuple):
    version: str  # stays first, so that any two versions can tell that they differ
    host: str
    address: str  # empty on the coordinator's host, where it shows no route to the others
    local_rank: int | None
    nonce: str


def meet(comm: Any, settings: Settings) -> Membership:
    launch = detect()
    if launch is None:
        _chosen_workers(comm, 0, 1)
        return Membership()
    workers = _chosen_workers(comm, launch.rank, launch.size)
    membership = Membership()
    if launch.size > 1 or launch.launcher == HOROVODRUN:
        patience, address = Patience(settings.start_timeout), _chosen_address(settings, launch.rank)
        client = _connect(obtain_ticket(launch, comm, address, patience), launch.rank, address)
        membership = _introduce(client, launch, workers, patience, has_chosen_address=address is not None)
    if launch.launcher != HOROVODRUN:
        os.environ.update(membership.placement.to_environment() | {EXPORTED: launch.launcher})
    return membership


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


def _chosen_address(settings: Settings, worker: int) -> str | None:
    if not (interfaces := settings.interfaces or settings.torch_interfaces):
        return None
    try:
        return address_of(interfaces)
    except LookupError as error:
        variable = "HOROVOD_GLOO_IFACE" if settings.interfaces else "GLOO_SOCKET_IFNAME"
        raise ArgumentError(f"{variable} is wrong for rank {worker} on {socket.gethostname()}: {error}.") from None


@functools.cache
def _connect(ticket: Ticket, worker: int, address: str | None) -> Client:
    """One line serves every init() of a process."""
    try:
        return Client(ticket, worker, address)
    except OSError as error:
        raise HorovodInternalError(
            f"rank {worker} cannot reach its job's coordinator at {ticket.host}:{ticket.port} ({error})."
        ) from None


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("roundel")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


@functools.cache  # since the client's address changes afterwards
def _is_beside_coordinator(client: Client) -> bool:
    return is_loopback(client.address) or client.address == client.ticket.host


def _introduce(
    client: Client, launch: Launch, workers: list[int], patience: Patience, has_chosen_address: bool
) -> Membership:
    host = os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()
    lacks_route = not has_chosen_address and _is_beside_coordinator(client)
    own = _Introduction(
        _version(), host, "" if lacks_route else client.address, launch.local_rank, secrets.token_hex(8)
    )
    answers = _gather_at_start(client, workers, own, patience)
    _refuse_mixed_versions([answer[0] for answer in answers], workers)
    everyone = [_Introduction(*answer) for answer in answers]
    if lacks_route:
        client.address = address_towards([each.address for each in everyone]) or client.address

    placements = place(_hosts_of(everyone, launch, is_whole=workers == list(range(launch.size))))
    is_homogeneous = len({each.local_size for each in placements}) == 1
    placement = placements[workers.index(launch.rank)]
    return Membership(placement, client, workers, everyone[0].nonce, is_homogeneous, launch.size)


def _hosts_of(everyone: Sequence[_Introduction], launch: Launch, is_whole: bool) -> Sequence[Hashable]:
    if launch.launcher == HOROVODRUN:  # it names the hosts itself
        return [each.host for each in everyone]
    labels = [(each.host, each.address) for each in everyone]
    local_ranks = [each.local_rank for each in everyone if each.local_rank is not None]
    return number_hosts(labels, local_ranks) if is_whole and len(local_ranks) == len(labels) else labels


def _refuse_mixed_versions(versions: Sequence[str], workers: Sequence[int]) -> None:
    holders: dict[str, list[int]] = {}
    for worker, version in zip(workers, versions, strict=True):
        holders.setdefault(version, []).append(worker)
    if len(holders) > 1:
        sides = "; ".join(f"{version} on {name_ranks(ranks)}" for version, ranks in holders.items())
        raise MismatchError(f"The ranks have different versions of Roundel: {sides}. Install the same one everywhere.")


def _gather_at_start(client: Client, workers: list[int], value: Any, patience: Patience) -> list[Any]:
    key = f"init/{hash(tuple(workers))}"
    arrived: list[int] = []

    def describe() -> str | None:
        arrived[:] = client.ask("arrived", lambda: None, key=key)
        if not arrived:
            return None
        return f"{name_ranks(arrived)} arrived, and {name_ranks(set(workers) - set(arrived))} did not"

    def keep_waiting() -> None:
        patience.check(describe, speaks=lambda: client.worker == min(arrived))

    try:
        return list(client.ask("gather", keep_waiting, key=key, workers=workers, value=value))
    except ConnectionError as error:
        raise HorovodInternalError(f"hvd.init() cannot complete: {error}") from None
