"""The checks before any worker starts.

Each host must have the job's files and network interface, and all must reach the coordinator at one address.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from horovod._control import Credentials
from horovod._control.rpc import LOOPBACK, address_of, interface_problem, is_loopback, outward_addresses, route_to
from horovod.runner._agent import AgentReady, PreflightRequest, PreflightResult
from horovod.runner._driver.job import Job, StartError
from horovod.runner._hosts import AgentConnection


class Preflight:
    """Finds an address of the launcher that every host reaches, and sets `address` to it.

    The likeliest address is tried alone first, so that unreachable ones cost time only if that one fails.
    """

    def __init__(self, job: Job, credentials: Credentials, hosts: Mapping[AgentConnection, AgentReady]) -> None:
        self._job, self._credentials = job, credentials
        self._remote = [host for host in hosts if not host.info.is_local]
        self._answers: dict[AgentConnection, PreflightResult] = {}
        self._failures: list[str] = []
        self.address: str | None = None
        problem = interface_problem(job.interfaces)
        if problem and (local := [host for host in hosts if host.info.is_local]):
            raise StartError(f"cannot start on {local[0].name}: {problem}")
        if not self._remote:
            self.address = credentials.host if is_loopback(credentials.host) else LOOPBACK
            return
        if is_loopback(credentials.host):
            addresses = [credentials.host]
        else:
            chosen = [address_of(job.interfaces)] if job.interfaces and not problem else []
            # On a machine with no network, an ssh alias can only lead back to it, as to one of its containers.
            addresses = outward_addresses([*chosen, *self._hints(hosts)]) or [LOOPBACK]
        self._untried = addresses[1:]
        self._ask(addresses[:1])

    def source_of(self, host: AgentConnection) -> str:
        """Return a host's own address on the network that was chosen."""
        assert self.address is not None
        return self._answers[host].sources[self.address] if host in self._answers else self.address

    def handle_report(self, host: AgentConnection, answer: PreflightResult) -> None:
        if answer.problem:
            raise StartError(f"cannot start on {host.name}: {answer.problem}")
        self._answers[host] = answer
        self._failures += [f"\n  {host.name} to {address}: {error}" for address, error in answer.errors.items()]
        if len(self._answers) < len(self._remote):
            return
        shared = [address for address in self._asked if all(address in each.sources for each in self._answers.values())]
        if shared:
            self.address = shared[0]
        elif self._untried:
            self._ask(self._untried)
            self._untried = []
        else:
            failures = "".join(self._failures)
            raise StartError(
                f"no address of this host is reached by all others, on port {self._credentials.port}:{failures}\n"
                "  fix: let the hosts open TCP connections to each other on any port, or launch from one of them"
            )

    def _hints(self, hosts: Mapping[AgentConnection, AgentReady]) -> list[str]:
        hints: list[str] = []
        for host in self._remote:
            ssh = hosts[host].ssh_connection.split()  # the client's address and port, then the server's
            hints += [*host.info.routes, *ssh[:1], *route_to(ssh[2] if ssh[2:] else host.name)]
        return hints

    def _ask(self, addresses: list[str]) -> None:
        self._asked, self._answers = addresses, {}
        paths = [self._job.directory, *_script_of(self._job)]
        for host in self._remote:
            credentials = host.info.redact(self._credentials)
            host.send(PreflightRequest(paths, self._job.interfaces, addresses, credentials.port, credentials.secret))


def _script_of(job: Job) -> list[str]:
    """Return the script in a command such as `python train.py`. Other files may be needed on one host only."""
    path = os.path.join(job.directory, next((word for word in job.command[1:] if not word.startswith("-")), ""))
    return [path] if path.endswith((".py", ".sh")) and os.path.isfile(path) else []
