"""The hosts of -H or a hostfile: this one's agents are children of the launcher, and the others come by ssh."""

from __future__ import annotations

import os
import socket
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from horovod._control.rpc import every_address
from horovod._errors import ArgumentError
from horovod.runner import _network
from horovod.runner._environment import portable
from horovod.runner._host import Line, Seat, start_local_agent
from horovod.runner._hostlist import fill, parse_hostfile, parse_hosts
from horovod.runner._text import read_text

PATIENCE_SECONDS = 30.0


class Access(NamedTuple):
    """How to start an agent on a host."""

    python: str
    port: int | None
    key: str | None

    @classmethod
    def from_options(cls, options: Namespace, python: str) -> Access:
        key = options.ssh_identity_file
        return cls(python, options.ssh_port, key and os.path.expanduser(key))

    def reach(self, name: str, order: int, slots: int | None, is_remote: bool, job_id: str) -> tuple[Seat, Line]:
        if not is_remote:
            return Seat(name, order, slots, True), start_local_agent(job_id)
        from horovod.runner._ssh import Login, SshLine

        if self.key and not os.path.exists(self.key):
            raise ArgumentError(f"the ssh identity file {self.key} does not exist; check the path after -i")
        return Seat(name, order, slots, False, portable(os.environ)), SshLine(name, Login(*self), job_id)


class ListedHosts:
    patience = PATIENCE_SECONDS

    def __init__(self, options: Namespace, python: str) -> None:
        self._ranks = fill(listed_slots(options), options.num_proc)
        self._remote = remote_among(list(self._ranks))
        self._access = Access.from_options(options, python)
        self.count = len(self._ranks)
        self.listen_address = every_address() if self._remote else _network.LOOPBACK

    def open(self, job_id: str, add: Callable[[Seat, Line], object]) -> None:
        for order, (name, ranks) in enumerate(self._ranks.items()):
            add(*self._access.reach(name, order, ranks, name in self._remote, job_id))

    def explain_absence(self, present: list[Seat]) -> str:
        absent = [name for name in self._ranks if name not in {seat.name for seat in present}]
        return f"{', '.join(absent)} did not; check that `ssh {absent[0]} true` returns at once"


def listed_slots(options: Namespace) -> dict[str, int]:
    if options.hosts is not None:
        return parse_hosts(options.hosts, options.slots or 1)
    if options.hostfile is not None:
        return parse_hostfile(read_text(options.hostfile, "hostfile"), options.hostfile, options.slots or 1)
    return {socket.gethostname(): options.num_proc}


def remote_among(names: list[str]) -> set[str]:
    if len(names) == 1:
        return set() if _network.is_this_host(names[0]) else set(names)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(64) as pool:  # a name server that is down takes seconds for each name
        return {
            name for name, is_here in zip(names, pool.map(_network.is_this_host, names), strict=True) if not is_here
        }
