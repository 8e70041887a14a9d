"""Finding out which job this process belongs to, and meeting its other workers."""

from __future__ import annotations

import dataclasses
import functools
import os
import secrets
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from horovod._control.client import Client
from horovod._control.placement import Placement, Ticket, place
from horovod._control.wording import name_ranks
from horovod._core.settings import Settings
from horovod._errors import ArgumentError, HorovodInternalError

_REMINDER_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Membership:
    """One generation of a job."""

    placement: Placement = dataclasses.field(default_factory=Placement)
    client: Client | None = None  # None in a job of one plain process
    workers: Sequence[int] = (0,)  # the coordinator's number for each rank
    key: str = ""  # unique to this generation
    is_homogeneous: bool = True


@functools.cache
def _connect(ticket: Ticket, worker: int) -> Client:
    """One line serves every init() of a process."""
    try:
        return Client(ticket, worker)
    except OSError as error:
        raise HorovodInternalError(
            f"rank {worker} cannot reach its job's coordinator at {ticket.host}:{ticket.port} ({error})."
        ) from None


def meet(comm: Any, settings: Settings) -> Membership:
    if (ticket := Ticket.from_environment(os.environ)) is None:
        _chosen_workers(comm, 0, 1)
        return Membership()
    worker, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    client, workers = _connect(ticket, worker), _chosen_workers(comm, worker, size)
    host = os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()
    hosts, keys = zip(*_gather_at_start(client, workers, [host, secrets.token_hex(8)], settings), strict=True)
    placements = place(hosts)
    is_homogeneous = len({each.local_size for each in placements}) == 1
    return Membership(placements[workers.index(worker)], client, workers, keys[0], is_homogeneous)


def _chosen_workers(comm: Any, worker: int, size: int) -> list[int]:
    workers = [int(rank) for rank in comm] if comm else list(range(size))
    if worker not in workers or len(set(workers)) != len(workers) or not set(workers) <= set(range(size)):
        raise ArgumentError(
            f"init() got comm={comm!r} on rank {worker}. It must list distinct ranks below {size}, this one among them."
        )
    return workers


def _gather_at_start(client: Client, workers: list[int], value: Any, settings: Settings) -> list[Any]:
    key, start, reminders = f"init/{hash(tuple(workers))}", time.monotonic(), 0

    def keep_waiting() -> None:
        nonlocal reminders
        waited = time.monotonic() - start
        if waited < min(settings.start_timeout, (reminders + 1) * _REMINDER_SECONDS):
            return
        reminders += 1
        if not (arrived := client.ask("arrived", lambda: None, key=key)):
            return
        state = f"{name_ranks(arrived)} arrived, and {name_ranks(set(workers) - set(arrived))} did not"
        if waited >= settings.start_timeout:
            raise TimeoutError(
                f"hvd.init() timed out after {settings.start_timeout:g} s: {state}. Check that every rank calls "
                "hvd.init(), or allow more time with --start-timeout or HOROVOD_START_TIMEOUT."
            )
        if client.worker == min(arrived):
            print(f"Roundel: hvd.init() has waited {waited:.0f} s: {state} yet.", file=sys.stderr, flush=True)

    try:
        return list(client.ask("gather", keep_waiting, key=key, workers=workers, value=value))
    except ConnectionError as error:
        raise HorovodInternalError(f"hvd.init() cannot complete: {error}") from None
