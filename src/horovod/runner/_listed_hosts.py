"""The hosts of -H or a hostfile: this one's agents are children of the launcher, and the others come by ssh."""

from __future__ import annotations

import os
import socket
import sys
from argparse import Namespace
from collections.abc import Callable

from horovod._errors import ArgumentError
from horovod.runner import _network
from horovod.runner._environment import portable
from horovod.runner._host import Line, Seat, start_local_agent
from horovod.runner._hostlist import fill, parse_hostfile, parse_hosts
from horovod.runner._text import read_text


class ListedHosts:
    patience = 30.0

    def __init__(self, options: Namespace, python: str = sys.executable) -> None:
        self._ranks = fill(_listed_slots(options), options.num_proc)
        self._remote = _remote_among(list(self._ranks))
        self.count = len(self._ranks)
        self.listen_address = _network.every_address() if self._remote else _network.LOOPBACK
        key = options.ssh_identity_file and os.path.expanduser(options.ssh_identity_file)
        if key and self._remote and not os.path.exists(key):
            raise ArgumentError(f"the ssh identity file {key} does not exist; check the path after -i")
        self._login = (python, options.ssh_port, key)

    def open(self, job_id: str, add: Callable[[Seat, Line], None]) -> None:
        for order, (name, ranks) in enumerate(self._ranks.items()):
            if name in self._remote:
                from horovod.runner._ssh import Login, SshLine

                add(Seat(name, order, ranks, False, portable(os.environ)), SshLine(name, Login(*self._login), job_id))
            else:
                add(Seat(name, order, ranks, True), start_local_agent(job_id))

    def explain_absence(self, present: list[Seat]) -> str:
        absent = [name for name in self._ranks if name not in {seat.name for seat in present}]
        return f"{', '.join(absent)} did not; check that `ssh {absent[0]} true` returns at once"


def _listed_slots(options: Namespace) -> dict[str, int]:
    if options.hosts is not None:
        return parse_hosts(options.hosts, options.slots or 1)
    if options.hostfile is not None:
        return parse_hostfile(read_text(options.hostfile, "hostfile"), options.hostfile, options.slots or 1)
    return {socket.gethostname(): options.num_proc}


def _remote_among(names: list[str]) -> set[str]:
    if len(names) == 1:
        return set() if _network.is_this_host(names[0]) else set(names)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(64) as pool:  # a name server that is down takes seconds for each name
        return {
            name for name, is_here in zip(names, pool.map(_network.is_this_host, names), strict=True) if not is_here
        }
