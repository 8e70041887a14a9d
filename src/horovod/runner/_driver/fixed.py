"""A job of a fixed size: it starts when every host is there, and ends at the first failure."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Protocol

from horovod._control import name_ranks
from horovod._control.coordinator import Coordinator
from horovod._control.health import Event, Fault, Stuck
from horovod._control.rpc import is_loopback
from horovod._errors import DeadlockError
from horovod.runner._agent import AgentReady, PreflightResult
from horovod.runner._driver.job import Job, JobResult, StartError
from horovod.runner._driver.preflight import Preflight
from horovod.runner._driver.rank_assignment import ReadyHost, assign_ranks
from horovod.runner._driver.supervisor import Supervisor
from horovod.runner._hosts import AgentConnection, AgentStream, HostInfo
from horovod.runner._output import Console


class HostSource(Protocol):
    """Where a job's hosts come from."""

    count: int
    timeout: float  # How long the hosts may take to answer, unless --start-timeout is given.

    def open(self, job_id: str, add: Callable[[HostInfo, AgentStream], object]) -> None:
        """Start connecting. `add` is called for each host, now or later, from any thread."""

    def explain_absence(self, present: list[HostInfo]) -> str: ...


class FixedSupervisor(Supervisor):
    def __init__(self, job: Job, console: Console, coordinator: Coordinator, source: HostSource) -> None:
        super().__init__(job, console, coordinator)
        self._source = source
        self._timeout = job.start_timeout or source.timeout
        self._ready: dict[AgentConnection, AgentReady] = {}
        self._deadlock = ""
        self._preflight: Preflight  # It is set once every agent has answered.

    def _begin(self, stack: contextlib.ExitStack) -> None:
        self._start_timer = self._loop.call_later(self._timeout, self._on_start_timeout)
        self._source.open(self._credentials.job, self._registry.add_host)

    def _is_complete(self) -> bool:
        return bool(self.members)

    def _on_host_report(self, host: AgentConnection, report: AgentReady | PreflightResult) -> None:
        if isinstance(report, PreflightResult):
            self._preflight.handle_report(host, report)
        else:
            self._ready[host] = report
            if len(self._ready) < self._source.count:
                return
            self._start_timer.cancel()  # From here on, missing heartbeats reveal a lost host.
            self._preflight = Preflight(self._job, self._credentials, self._ready)
        if self._preflight.address is not None:
            self._start_workers(self._preflight.address)

    def _start_workers(self, address: str) -> None:
        credentials = self._credentials._replace(host=address)
        self._log.info(f"every host reaches the coordinator at {credentials.host}:{credentials.port}")
        agents = list(self._ready)
        hosts = [ReadyHost(agent.info, self._ready[agent], self._preflight.source_of(agent)) for agent in agents]
        interfaces = "" if is_loopback(address) else self._job.interfaces
        for index, request in assign_ranks(self._job, credentials, hosts, interfaces):
            self._registry.start(agents[index], request, request.worker, hosts[index].address)
            self.members.append(request.worker)

    def _on_start_timeout(self) -> None:
        present = [host.info for host in self._ready]
        names = ", ".join(info.name for info in present) or "no host"
        raise StartError(
            f"the start timed out after {self._timeout:g} s: {names} answered, and "
            f"{self._source.explain_absence(present)}, or allow more time with --start-timeout"
        )

    def _on_host_lost(self, host: AgentConnection, reason: str, workers: list[int]) -> None:
        if workers:
            self._shutdown.fail(
                JobResult(1, f"lost the agent that runs {name_ranks(workers)} on {host.name}: {reason}")
            )
        elif not self.members:
            raise StartError(f"cannot start on {host.name}: {reason}")

    def _on_start_failure(self, worker: int, result: JobResult) -> None:
        self._shutdown.fail(result)

    def _on_failure(self, fault: Fault) -> None:
        if self._deadlock and fault.error and DeadlockError.__name__ in fault.error.traceback:
            self._shutdown.fail(JobResult(1, self._deadlock))
        self._shutdown.fail_because_of(fault.worker)

    def _on_exit(self, worker: int, succeeded: bool) -> None:
        """Do nothing. An early exit with code 0 is a failure only if it makes another rank fail."""

    def _on_job_event(self, event: Event) -> None:
        if not isinstance(event, Stuck):
            return
        self._journal.note("stall", event.text)
        if event.is_deadlock:
            self._deadlock = event.text  # The ranks now raise DeadlockError, and the script may still catch it.
        else:
            self._shutdown.fail(JobResult(1, event.text))
