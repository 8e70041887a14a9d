"""Finding the workers of an elastic job that are alive, but that the others cannot work with.

[Note: Checking the links]
The coordinator may hear two workers that cannot hear each other, and a transport seldom knows whose fault that is. So
when a worker cannot connect, or when all have waited for a while, the first worker of each host dials those of all the
other hosts. Hosts are then dropped until the rest all reach each other. A worker that could not connect waits for that
decision, since the next generation would otherwise form with the same workers, and fail in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from horovod._control import grouped
from horovod._control.health.worker_state import WorkerState
from horovod._control.rpc import Reply

DIAL_SECONDS = 8.0  # This is long enough for TCP to send its first packet four times.
CHECK_SECONDS = 2 * DIAL_SECONDS  # After this long, a check that some worker has not answered counts as passed.
_SETTLE_SECONDS = 1.0  # A peer that has died looks unreachable too, and its exit may be reported later.
_FIX = "Open the firewall between the hosts, or choose another network with --network-interface"


class _ConnectFailure(NamedTuple):
    member: WorkerState
    text: str
    reply: Reply


def hosts_to_drop(cut: Collection[tuple[str, str]], sizes: Mapping[str, int], holders: Collection[str]) -> list[str]:
    """Choose hosts without which no link is cut. `sizes` counts each host's workers, and lists the oldest host first.

    `holders` have the training state, so none of them is dropped for the sake of a host that lacks it.
    """
    order, dropped = {host: at for at, host in enumerate(sizes)}, []
    while cut:
        among_holders = [link for link in cut if link[0] in holders and link[1] in holders]
        cut_off: dict[str, int] = {}  # how many workers each candidate cannot reach
        for link in among_holders or cut:
            for host, other in (link, link[::-1]):
                if among_holders or host not in holders:
                    cut_off[host] = cut_off.get(host, 0) + sizes[other]
        dropped.append(max(cut_off, key=lambda host: (cut_off[host], order[host])))
        cut = [link for link in cut if dropped[-1] not in link]
    return dropped


class LinkCheck:
    """Runs [Note: Checking the links] for one generation."""

    def __init__(
        self,
        key: str,
        members: Sequence[WorkerState],
        is_retry: bool,
        drop: Callable[[WorkerState, str], None],
        retry: Callable[[str], None],
    ) -> None:
        """`is_retry` says that the same workers failed to connect in the previous generation, for no known reason."""
        self._key, self._members, self._is_retry, self._drop, self._retry = key, members, is_retry, drop, retry
        self.has_failed = False  # A worker could not connect, and nobody was dropped for it.
        self._connect_failures: list[_ConnectFailure] = []
        self._round = 0
        self._diallers: dict[int, WorkerState] = {}
        self._failures: dict[int, dict[int, str]] = {}  # by the worker that dialled, and then by the one that it called
        self._needs_both_ways = False
        self._decide_at: float | None = None
        self._passed_at = -math.inf

    @property
    def is_running(self) -> bool:
        return self._decide_at is not None

    def note_connect_failure(
        self, member: WorkerState, text: str, is_own_fault: bool, reply: Reply, now: float
    ) -> None:
        """Note that a worker could not connect. It gets its reply once it may ask for the next generation."""
        self._connect_failures.append(_ConnectFailure(member, text, reply))
        if is_own_fault:
            self._drop_for(self._connect_failures[-1])
            self._finish(now)
        elif not self.is_running:
            self._begin(now, is_connecting=True)

    def ensure_passed_since(self, since: float, now: float, is_connecting: bool) -> bool:
        """Return whether the links are known to have worked since then. If they are not, begin a check."""
        if self._passed_at >= since or len(self._hosts()) == 1 or any(member.is_gone for member in self._members):
            return True
        self._begin(now, is_connecting)
        return False

    def note_result(self, worker: int, key: str, failures: Mapping[int, str], now: float) -> None:
        if self.is_running and key == self._round_key():
            self._failures[worker] = dict(failures)
            if len(self._failures) == len(self._diallers):
                self._decide_at = now + _SETTLE_SECONDS * bool(self._connect_failures or any(self._failures.values()))

    def review(self, now: float) -> None:
        if self._decide_at is None:
            return
        if any(member.is_gone for member in self._members):  # That explains the trouble, and causes a reset anyway.
            self._finish(now)
        elif now >= self._decide_at:
            self._decide()
            self._finish(now)

    def _hosts(self) -> dict[str, list[WorkerState]]:
        return grouped((member.host, member) for member in self._members)

    def _round_key(self) -> str:
        return f"{self._key}/links/{self._round}"

    def _begin(self, now: float, is_connecting: bool) -> None:
        hosts = self._hosts()
        self._round, self._failures, self._needs_both_ways = self._round + 1, {}, is_connecting
        self._diallers = {first.worker: first for first, *_ in hosts.values() if len(hosts) > 1}
        self._decide_at = now + (CHECK_SECONDS if self._diallers else _SETTLE_SECONDS)
        for member in self._diallers.values():
            member.send({"type": "check_links", "key": self._round_key(), "workers": list(self._diallers)})

    def _cut_links(self) -> dict[tuple[str, str], str]:
        """Describe each link that is cut. Workers that are connected already can live with a one-way firewall."""
        cut: dict[tuple[str, str], str] = {}
        for caller, failures in self._failures.items():
            for called, error in failures.items():
                source, target = self._diallers[caller].host, self._diallers[called].host
                is_cut = self._needs_both_ways or self._connect_failures or caller in self._failures.get(called, ())
                if is_cut and (target, source) not in cut:
                    cut[source, target] = f"{source} cannot reach {target} at {error}"
        return cut

    def _decide(self) -> None:
        if cut := self._cut_links():
            hosts = self._hosts()
            holders = {member.host for member in self._members if member.has_state}
            for host in hosts_to_drop(cut, {name: len(members) for name, members in hosts.items()}, holders):
                cause = next(text for link, text in cut.items() if host in link)
                for member in hosts[host]:
                    self._drop(member, f"was dropped, because {cause}. {_FIX}")
        elif self._connect_failures and self._is_retry:
            self._drop_for(self._connect_failures[0], prefers_newcomers=True)
        elif self._connect_failures:
            self.has_failed, (member, text, _) = True, self._connect_failures[0]
            self._retry(f"rank {member.rank} on {member.host} could not connect: {text}")

    def _drop_for(self, failure: _ConnectFailure, prefers_newcomers: bool = False) -> None:
        """Drop the worker that failed, unless the state would be lost with it and newcomers can go instead."""
        member, text, _ = failure
        newcomers = [member for member in self._members if not member.has_state]
        is_last_holder = member.has_state and len(newcomers) == len(self._members) - 1
        if newcomers and member.has_state and (prefers_newcomers or is_last_holder):
            for newcomer in newcomers:
                self._drop(
                    newcomer, f"was dropped, because rank {member.rank} could not connect once it joined: {text}"
                )
        else:
            self._drop(member, f"was dropped, because it could not connect: {text}")

    def _finish(self, now: float) -> None:
        self._decide_at, self._passed_at = None, now
        while self._connect_failures:
            self._connect_failures.pop(0).reply({"value": None})
