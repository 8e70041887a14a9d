"""How the members of a torch.distributed group find a common coordinator, through the store that PyTorch gives them.

[Note: Handshake]
The store may hold the keys of an earlier group with the same name, as after destroy_process_group() or a restart by
torchrun. So no value counts unless it repeats a random token of its reader. The group's first rank writes a call, each
member writes its offer with the call's token, and the first rank writes its decision with the members' tokens.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from horovod._control import ELASTIC_WORKER, Credentials, name_ranks
from horovod._control.rpc import TICK_SECONDS
from horovod._core.bootstrap.connect_info import ConnectInfo, LockedOut
from horovod._core.bootstrap.deadline import StartDeadline
from horovod._core.bootstrap.embedded_coordinator import EmbeddedCoordinator
from horovod._core.bootstrap.launchers import HOROVODRUN, Launch, detect
from horovod._core.bootstrap.membership import Membership, chosen_address, meet_fixed_job
from horovod._core.bootstrap.private_files import temporary_folder_identity
from horovod._errors import ArgumentError, HorovodInternalError
from horovod._settings import Settings

NO_LAUNCHER = "torch.distributed"


class _Offer(NamedTuple):
    """What one member could use."""

    jobs: dict[str, int]  # this member's rank in each job that it is in, by the key of its membership
    launcher: str  # the launcher whose whole job this group could stand for; empty if there is none
    network: str  # the same for processes that reach each other at 127.0.0.1
    tmpdir: str  # the same for processes that have one TMPDIR


class _Decision(NamedTuple):
    key: str
    job: str | None  # the key of a membership that all members have
    ranks: list[int]  # each member's rank in that job
    launcher: str
    connect_info: list[Any] | None  # of a coordinator that was started for this group


class GroupMeeting(NamedTuple):
    key: str  # unique to this group
    membership: Membership  # of a job that contains all members; it is one of those given, or else new
    ranks: list[int]  # each member's rank in that job


def meet_group(
    store: dist.Store,
    rank: int,
    size: int,
    jobs: list[Membership],
    may_be_whole_job: bool,
    settings: Settings,
    seconds: float,
    keep_waiting: Callable[[], None],
) -> GroupMeeting:
    """Meet the other members of a group. `jobs` are those that this process is in already."""
    deadline = StartDeadline(seconds, "init_process_group() or new_group()", "its `timeout`")
    launch = _matching_launch(rank, size) if may_be_whole_job else None
    usable = {job.key: job for job in jobs if job.client or size == 1}
    ranks = {key: membership.placement.rank for key, membership in usable.items()}
    offer = _Offer(ranks, launch.launcher if launch else "", _own_network(), temporary_folder_identity())
    started: list[EmbeddedCoordinator] = []

    def decide(offers: list[_Offer]) -> _Decision:
        key, everyone = secrets.token_hex(8), list(range(size))
        for job in offer.jobs:
            if all(job in offer.jobs for offer in offers):
                return _Decision(key, job, [offer.jobs[job] for offer in offers], "", None)
        launcher = offer.launcher if all(other.launcher == offer.launcher for other in offers) else ""
        if launcher == HOROVODRUN or size == 1:
            return _Decision(key, None, everyone, launcher, None)
        preferred = [address for address in (chosen_address(settings, rank), os.environ.get("MASTER_ADDR")) if address]
        networks, tmpdirs = {offer.network for offer in offers}, {offer.tmpdir for offer in offers}
        started.append(EmbeddedCoordinator(len(networks) == 1, len(tmpdirs) == 1, preferred))
        started[0].invite(everyone, handshake.locked_out)
        return _Decision(key, None, everyone, launcher, list(started[0].connect_info))

    handshake = _Handshake(dist.PrefixStore("roundel", store), rank, size, deadline, keep_waiting)
    decision = handshake.follow(offer) if rank else handshake.lead(offer, decide)
    if decision.job is not None:
        return GroupMeeting(decision.key, usable[decision.job], decision.ranks)
    if decision.connect_info is None:
        credentials = Credentials.from_environment(os.environ) if decision.launcher == HOROVODRUN else None
    else:
        credentials = started[0].credentials if started else handshake.reach(ConnectInfo(*decision.connect_info))
    membership = Membership()
    if credentials is not None:
        launch = launch if launch and decision.launcher else Launch(NO_LAUNCHER, rank, size)
        membership = meet_fixed_job(credentials, launch, decision.ranks, deadline, settings)
    return GroupMeeting(decision.key, dataclasses.replace(membership, launcher=decision.launcher), decision.ranks)


def _matching_launch(rank: int, size: int) -> Launch | None:
    """Return what the launcher says, unless it describes another job than this group, or one that may change."""
    try:
        launch = detect() or Launch(NO_LAUNCHER, rank, size)
    except ArgumentError:  # The script gave PyTorch its rank and a store, so the variables need not be complete.
        return None
    return launch if (launch.rank, launch.size) == (rank, size) and ELASTIC_WORKER not in os.environ else None


def _own_network() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


class _Handshake:
    """See [Note: Handshake]. It polls, because a wait in a store would ignore Ctrl-C."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, deadline: StartDeadline, keep_waiting: Callable[[], None]
    ) -> None:
        self._keep_waiting = keep_waiting
        self._store, self._rank, self._size, self._deadline = store, rank, size, deadline
        self._token, self._pause_seconds = secrets.token_hex(4), 5e-4

    def lead(self, own: _Offer, decide: Callable[[list[_Offer]], _Decision]) -> _Decision:
        self._store.set("call", json.dumps([self._token]))
        arrived = {0: (self._token, own)}
        while missing := [rank for rank in range(self._size) if rank not in arrived]:
            for rank in missing:
                if (found := self._read(f"offer/{rank}")) and found[0] == self._token:
                    arrived[rank] = found[1], _Offer(*found[2])
            if len(arrived) < self._size:
                self._pause(f"{name_ranks(set(missing) - set(arrived))} of the group did not arrive")
        tokens, offers = zip(*(arrived[rank] for rank in range(self._size)), strict=True)
        decision = decide(list(offers))
        self._store.set("decision", json.dumps([tokens, decision]))
        return decision

    def follow(self, own: _Offer) -> _Decision:
        answered = None
        while not ((found := self._read("decision")) and self._token in found[0]):
            if (call := self._read("call")) and call != answered:
                self._store.set(f"offer/{self._rank}", json.dumps([call[0], self._token, own]))
                answered = call
            absent = "another rank" if answered else "rank 0"
            self._pause(f"{absent} of the group did not arrive", is_quiet=bool(answered))
        return _Decision(*found[1])

    def reach(self, connect_info: ConnectInfo) -> Credentials:
        """See [Note: Passing the secret]."""
        try:
            return connect_info.find_credentials(self._rank)
        except LockedOut:
            with contextlib.suppress(RuntimeError):  # Rank 0 may have heard from another rank, and ended the store.
                self._store.set("locked_out", json.dumps(connect_info.report_of(self._rank)))
            raise
        except LookupError as error:
            raise HorovodInternalError(
                f"rank {self._rank} of a process group cannot reach its first rank: {error}. Open the firewall between "
                "the hosts, or choose another network with GLOO_SOCKET_IFNAME."
            ) from None

    def locked_out(self) -> str:
        return str(self._read("locked_out") or "")

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def _pause(self, state: str, is_quiet: bool = False) -> None:
        self._deadline.check(lambda: state, should_log=lambda: self._rank < 2 and not is_quiet)
        self._keep_waiting()
        time.sleep(self._pause_seconds)
        self._pause_seconds = min(TICK_SECONDS, self._pause_seconds * 1.3)
