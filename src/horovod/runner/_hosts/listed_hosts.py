"""The hosts of -H or a hostfile. Local agents are children of the launcher, and remote ones are started by ssh."""

from __future__ import annotations

import os
import re
import socket
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import NamedTuple

from horovod._control.rpc import LOOPBACK, every_address, is_this_host
from horovod._errors import ArgumentError
from horovod.runner._hosts.connection import AgentStream, HostInfo, start_local_agent
from horovod.runner._hosts.hostlist import fill_slots, parse_hostfile, parse_hosts
from horovod.runner._hosts.kept_agents import KeptAgents
from horovod.runner._text_files import read_text

SSH_START_TIMEOUT_SECONDS = 30.0


class SshConnector(NamedTuple):
    """Starts an agent on a host: directly if the host is local, and otherwise by ssh."""

    python: str
    port: int | None
    key: str | None
    kept: KeptAgents | None = None

    @classmethod
    def from_options(cls, options: Namespace, python: str, kept: KeptAgents | None = None) -> SshConnector:
        key = options.ssh_identity_file
        return cls(python, options.ssh_port, key and os.path.expanduser(key), kept)

    def connect(
        self, name: str, order: int, slots: int | None, is_remote: bool, job_id: str
    ) -> tuple[HostInfo, AgentStream]:
        kept = self.kept.resume(name, job_id) if self.kept else None
        if not is_remote:
            return HostInfo(name, order, slots, True), kept or start_local_agent(job_id)
        from horovod.runner._hosts.ssh import SshStream

        if self.key and not os.path.exists(self.key):
            raise ArgumentError(f"the ssh identity file {self.key} does not exist; check the path after -i")
        info = HostInfo(name, order, slots, False, portable_environment(os.environ))
        return info, kept or SshStream(name, self.python, self.port, self.key, job_id)


class ListedHosts:
    timeout = SSH_START_TIMEOUT_SECONDS

    def __init__(self, options: Namespace, python: str, kept: KeptAgents | None = None) -> None:
        self._ranks = fill_slots(listed_slots(options), options.num_proc)
        self._remote = remote_among(list(self._ranks))
        self._connector = SshConnector.from_options(options, python, kept)
        self.count = len(self._ranks)
        self.listen_address = every_address() if self._remote else LOOPBACK

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        for order, (name, ranks) in enumerate(self._ranks.items()):
            add(*self._connector.connect(name, order, ranks, name in self._remote, job_id))

    def explain_absence(self, present: list[HostInfo]) -> str:
        absent = [name for name in self._ranks if name not in {info.name for info in present}]
        return f"{', '.join(absent)} did not; check that `ssh {absent[0]} true` returns at once"


def listed_slots(options: Namespace) -> dict[str, int]:
    if options.hosts is not None:
        return parse_hosts(options.hosts, options.slots or 1)
    if options.hostfile is not None:
        return parse_hostfile(read_text(options.hostfile, "hostfile"), options.hostfile, options.slots or 1)
    return {socket.gethostname(): options.num_proc}


def remote_among(names: list[str]) -> set[str]:
    if len(names) == 1:
        return set() if is_this_host(names[0]) else set(names)
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(64) as pool:  # A name server that is down takes seconds for each name.
        return {name for name, is_here in zip(names, pool.map(is_this_host, names), strict=True) if not is_here}


# These variables describe one host or one login, or hold a shell function, and would be wrong on another host.
_HOST_SPECIFIC = re.compile(
    r"_|HOME|USER|LOGNAME|MAIL|SHELL|SHLVL|OLDPWD|HOST|HOSTNAME|DISPLAY|XAUTHORITY|TMPDIR|TMUX.*|KRB5CCNAME"
    r"|SSH_.*|XDG_(RUNTIME_DIR|SESSION_.*)|DBUS_.*|BASH_FUNC_.*|SLURMD_NODENAME"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)


def portable_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that are still valid on another host."""
    return {
        name: value
        for name, value in environment.items()
        if not _HOST_SPECIFIC.fullmatch(name) and not value.startswith("() {")
    }
