"""A job of a fixed size: it starts when every host is there, and ends at the first failure."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Protocol

from horovod._control import name_ranks
from horovod._control.coordinator import Coordinator
from horovod._control.health import Event, Fault, Stuck
from horovod._errors import DeadlockError
from horovod.runner._console import Console
from horovod.runner._host import Host, Line, Seat
from horovod.runner._job import Job, Verdict
from horovod.runner._lineup import line_up
from horovod.runner._protocol import Checked, Ready
from horovod.runner._supervisor import Supervisor
from horovod.runner._survey import StartError, Survey


class HostSource(Protocol):
    """Where a job's hosts come from."""

    count: int
    patience: float  # how long they may take, where the user has not said

    def open(self, job_id: str, add: Callable[[Seat, Line], object]) -> None:
        """Have `add` called for each host, now or later, from any thread."""

    def explain_absence(self, present: list[Seat]) -> str: ...


class FixedSupervisor(Supervisor):
    def __init__(self, job: Job, console: Console, coordinator: Coordinator, source: HostSource) -> None:
        super().__init__(job, console, coordinator)
        self._source = source
        self._patience = job.start_timeout or source.patience
        self._ready: dict[Host, Ready] = {}
        self._deadlock = ""
        self._survey: Survey  # once all are ready

    def _begin(self, stack: contextlib.ExitStack) -> None:
        self._start_timer = self._loop.after(self._patience, self._on_start_timeout)
        self._source.open(self._credentials.job, self._crew.add_host)

    def _is_complete(self) -> bool:
        return bool(self.members)

    def _on_host_news(self, host: Host, news: Ready | Checked) -> None:
        if isinstance(news, Checked):
            self._survey.hear(host, news)
        else:
            self._ready[host] = news
            if len(self._ready) < self._source.count:
                return
            self._start_timer.cancel()  # heartbeats bound the rest
            self._survey = Survey(self._job, self._credentials, self._ready)
        if self._survey.address is not None:
            self._start_workers(self._survey.address)

    def _start_workers(self, address: str) -> None:
        credentials = self._credentials._replace(host=address)
        self._tell(f"every host reaches the coordinator at {credentials.host}:{credentials.port}")
        for host, order in line_up(self._job, credentials, self._ready, self._survey):
            self._crew.start(host, order, order.worker, self._survey.source_of(host))
            self.members.append(order.worker)

    def _on_start_timeout(self) -> None:
        present = [host.seat for host in self._ready]
        names = ", ".join(seat.name for seat in present) or "no host"
        raise StartError(
            f"the start timed out after {self._patience:g} s: {names} answered, and "
            f"{self._source.explain_absence(present)}, or allow more time with --start-timeout"
        )

    def _on_host_lost(self, host: Host, reason: str, workers: list[int]) -> None:
        if workers:
            self._ending.fail(Verdict(1, f"lost the agent that runs {name_ranks(workers)} on {host.name}: {reason}"))
        elif not self.members:
            raise StartError(f"cannot start on {host.name}: {reason}")

    def _on_start_failure(self, worker: int, verdict: Verdict) -> None:
        self._ending.fail(verdict)

    def _on_failure(self, fault: Fault) -> None:
        if self._deadlock and fault.error and DeadlockError.__name__ in fault.error.traceback:
            self._ending.fail(Verdict(1, self._deadlock))
        self._ending.fail_through(fault.worker)

    def _on_exit(self, worker: int, succeeded: bool) -> None:
        """An early exit is a failure only when another rank fails of it."""

    def _on_job_news(self, event: Event) -> None:
        if isinstance(event, Stuck) and event.is_deadlock:
            self._deadlock = event.text  # the ranks raise it, and may yet catch it
        elif isinstance(event, Stuck):
            self._ending.fail(Verdict(1, event.text))
