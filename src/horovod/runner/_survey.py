"""Before any worker starts: has every host what it needs, and which address of the launcher's do all reach?"""

from __future__ import annotations

import os
from collections.abc import Mapping

from horovod._control import Credentials
from horovod._control.rpc import address_of, is_loopback
from horovod.runner import _network
from horovod.runner._host import Host
from horovod.runner._job import Job
from horovod.runner._protocol import Check, Checked, Ready


class StartError(Exception):
    """The job cannot start. The message names the host, the cause and the fix."""


class Survey:
    """Tries the likeliest address first, so that dead ones cost time only when it fails."""

    def __init__(self, job: Job, credentials: Credentials, hosts: Mapping[Host, Ready]) -> None:
        self._job, self._credentials = job, credentials
        self._remote = [host for host in hosts if not host.seat.is_local]
        self._answers: dict[Host, Checked] = {}
        self._failures: list[str] = []
        self.address: str | None = None
        problem = _network.interface_problem(job.interfaces)
        if problem and (local := [host for host in hosts if host.seat.is_local]):
            raise StartError(f"cannot start on {local[0].name}: {problem}")
        if not self._remote:
            self.address = credentials.host if is_loopback(credentials.host) else _network.LOOPBACK
            return
        if is_loopback(credentials.host):
            addresses = [credentials.host]
        else:
            chosen = [address_of(job.interfaces)] if job.interfaces and not problem else []
            addresses = _network.candidates([*chosen, *self._hints(hosts)])
        self._untried = addresses[1:]
        self._ask(addresses[:1])

    def source_of(self, host: Host) -> str:
        """The address of a host on the network that was chosen."""
        assert self.address is not None
        return self._answers[host].sources[self.address] if host in self._answers else self.address

    def hear(self, host: Host, answer: Checked) -> None:
        if answer.problem:
            raise StartError(f"cannot start on {host.name}: {answer.problem}")
        self._answers[host] = answer
        self._failures += [f"\n  {host.name} to {address}: {error}" for address, error in answer.errors.items()]
        if len(self._answers) < len(self._remote):
            return
        shared = [each for each in self._asked if all(each in answer.sources for answer in self._answers.values())]
        if shared:
            self.address = shared[0]
        elif self._untried:
            self._ask(self._untried)
            self._untried = []
        else:
            failures = "".join(self._failures) or " it has no address but loopback"
            raise StartError(
                f"no address of this host is reached by all others, on port {self._credentials.port}:{failures}\n"
                "  fix: let the hosts open TCP connections to each other on any port, or launch from one of them"
            )

    def _hints(self, hosts: Mapping[Host, Ready]) -> list[str]:
        hints: list[str] = []
        for host in self._remote:
            ssh = hosts[host].ssh_connection.split()  # the client's address and port, then the server's
            hints += [*host.seat.routes, *ssh[:1], *_network.route_to(ssh[2] if ssh[2:] else host.name)]
        return hints

    def _ask(self, addresses: list[str]) -> None:
        self._asked, self._answers = addresses, {}
        for host in self._remote:
            job, credentials = self._job, host.seat.redact(self._credentials)
            host.send(
                Check(
                    [job.directory, *_script_of(job)], job.interfaces, addresses, credentials.port, credentials.secret
                )
            )


def _script_of(job: Job) -> list[str]:
    """The file in `python train.py`. Other arguments may name files that only one host needs."""
    path = os.path.join(job.directory, next((word for word in job.command[1:] if not word.startswith("-")), ""))
    return [path] if path.endswith((".py", ".sh")) and os.path.isfile(path) else []
