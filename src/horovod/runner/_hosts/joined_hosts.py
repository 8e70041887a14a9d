"""The hosts of `horovodrun --coordinator`, which connect to the leader by themselves and need no ssh."""

from __future__ import annotations

import math
import os
import re
import socket
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from horovod import _variables
from horovod._control import rpc
from horovod._control.coordinator import Coordinator
from horovod._control.rpc import local_end
from horovod._errors import ArgumentError
from horovod._installation import roundel_version
from horovod.runner._hosts.connection import AgentStream, HostInfo, LinkStream, start_local_agent
from horovod.runner._hosts.kept_agents import KeptAgents
from horovod.runner._text_files import read_text

JOIN_TIMEOUT_SECONDS = 600.0
_SHORTEST_SECRET = 16


class JoinOptions(NamedTuple):
    host: str
    port: int
    secret: str
    size: int
    num_hosts: int
    host_rank: int | None
    slots: int | None
    elastic: Namespace | None = None  # all of the launcher's options, if the job is elastic

    @classmethod
    def from_options(cls, options: Namespace) -> JoinOptions:
        address = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+)):([0-9]{1,5})", options.coordinator)
        if not address or not 0 < int(address[3]) < 65536:
            raise ArgumentError(f"--coordinator {options.coordinator!r} needs HOST:PORT, as in node1:29400")
        size, count, rank = options.num_proc, options.num_hosts, options.host_rank
        slots, elastic = options.slots, options if options.min_num_proc else None
        if elastic:
            # Here --num-hosts only shares the first ranks out. However few hosts there are, another may come.
            slots, count = slots or math.ceil(size / (count or size)), max(count or 0, 2)
        elif not count or count > size:
            raise ArgumentError(f"--coordinator needs --num-hosts, from 1 to -np {size}: how many hosts run this")
        elif rank is not None and rank >= count:
            raise ArgumentError(f"--host-rank {rank} is too high for {count} hosts; count them from 0")
        file = options.secret_file
        secret = (read_text(file, "secret file") if file else os.environ.get(_variables.SECRET, "")).strip()
        if len(secret) < _SHORTEST_SECRET or not secret.isprintable():
            raise ArgumentError(
                f"--coordinator needs a secret of at least {_SHORTEST_SECRET} characters, the same on every host, "
                "in ROUNDEL_SECRET or --secret-file; `openssl rand -hex 32` makes one"
            )
        return cls(address[1] or address[2], int(address[3]), secret, size, count, rank, slots, elastic)

    def introduction(self) -> rpc.Message:
        must_match = {"Roundel": roundel_version(), "-np": self.size}
        must_match["--min-np"] = self.elastic.min_num_proc if self.elastic else "unset"
        must_match["--num-hosts"] = "ignored" if self.elastic else self.num_hosts
        return {"name": socket.gethostname(), "rank": self.host_rank, "slots": self.slots, "must_match": must_match}


class JoinedHosts:
    """The leader's own host, and each one that connects with the job's secret and matching options."""

    timeout = JOIN_TIMEOUT_SECONDS

    def __init__(self, options: JoinOptions, coordinator: Coordinator, kept: KeptAgents | None = None) -> None:
        self.count = options.num_hosts
        self._options, self._coordinator, self._kept = options, coordinator, kept
        self._own = options.introduction()
        self._hosts = [HostInfo(self._own["name"], 0, options.slots, True)]

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        def admit(link: rpc.Link, joiner: rpc.Message) -> None:
            if refusal := self._refusal(joiner):
                link.send({"refusal": refusal})
                link.close()
                return
            link.send({"job": job_id})
            self._hosts.append(self._info_for(joiner, local_end(link.socket)))
            add(self._hosts[-1], LinkStream(link))

        add(self._hosts[0], own_agent(job_id, self._kept))
        self._coordinator.register_handler("join", admit)

    def explain_absence(self, present: list[HostInfo]) -> str:
        ranks = sorted(set(range(self.count)) - {info.order for info in present})
        which = f" (host rank {', '.join(map(str, ranks))})" if self._options.host_rank is not None else ""
        return f"{self.count - len(present)} more did not{which}; run the same command on each of {self.count} hosts"

    def _refusal(self, joiner: rpc.Message) -> str:
        if difference := _difference(self._own, joiner):
            return difference
        if len(self._hosts) == self.count:
            return f"the job has its {self.count} hosts already; give another job another port"
        if taken := [info.name for info in self._hosts if info.order == joiner["rank"]]:
            return f"{taken[0]} has --host-rank {joiner['rank']} already; give each host its own"
        return ""

    def _info_for(self, joiner: rpc.Message, route: str) -> HostInfo:
        name, number = joiner["name"], len(self._hosts)
        if any(info.name == name for info in self._hosts):  # Workers tell hosts apart by name.
            name = f"{name}~{number}"
        order = self.count + number if joiner["rank"] is None else joiner["rank"]
        return HostInfo(name, order, joiner["slots"], False, routes=[route], has_secret=True)


class ArrivingHosts:
    """The hosts of an elastic job without ssh. Any number may connect to the leader, at any time."""

    def __init__(self, options: JoinOptions, coordinator: Coordinator, kept: KeptAgents | None = None) -> None:
        self._options, self._coordinator, self._kept = options, coordinator, kept

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        """Call `add` for the leader's own host now, and for each other on the coordinator's thread."""
        own = self._options.introduction()

        def admit(link: rpc.Link, joiner: rpc.Message) -> None:
            try:
                refusal = _difference(own, joiner)
                link.send({"refusal": refusal} if refusal else {"job": job_id})
                routes = [local_end(link.socket)]
            except OSError as error:
                refusal = str(error)
            if refusal:
                link.close()
            else:
                info = HostInfo(joiner["name"], 0, joiner["slots"], False, routes=routes, has_secret=True)
                add(info, LinkStream(link))

        add(HostInfo(own["name"], 0, own["slots"], True), own_agent(job_id, self._kept))
        self._coordinator.register_handler("join", admit)

    def how_to_rejoin(self, name: str) -> str:
        return f"run the same command on {name} to have it join again"


def own_agent(job_id: str, kept: KeptAgents | None, *, site: bool = False) -> AgentStream:
    """Return the stream to this host's agent: the one from the last attempt, or else a new one."""
    return (kept.resume(socket.gethostname(), job_id) if kept else None) or start_local_agent(job_id, site=site)


def _difference(own: rpc.Message, joiner: rpc.Message) -> str:
    """Describe the first option that must be the same on two hosts and is not, if there is one."""
    for option, value in own["must_match"].items():
        if (theirs := joiner["must_match"].get(option)) != value:
            return f"it has {option} {value} and this host has {theirs}; use the same on every host"
    return ""
