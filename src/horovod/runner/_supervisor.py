"""The life of a job: gather its hosts, start its workers, decide when they must end, and say how it went."""

from __future__ import annotations

import queue
import signal
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from horovod._control.coordinator import Coordinator
from horovod._control.placement import Ticket, new_job_id
from horovod._control.wording import name_ranks
from horovod.runner._console import Console
from horovod.runner._host import AgentGone, Host, Line, Seat
from horovod.runner._job import Job, Verdict
from horovod.runner._lineup import line_up
from horovod.runner._protocol import Checked, Exited, Interrupt, Message, Output, Ready, Signal, StartFailed, Stop
from horovod.runner._signals import stop_signals_sent_to
from horovod.runner._survey import StartError, Survey

# After a failure, the other ranks get a moment to report their own errors, and then to obey SIGTERM.
_GRACE_SECONDS = 1.0
_TERMINATE_SECONDS = 3.0
_SAVE_SECONDS = 30.0
# Under a wrapper that forwards signals, one Ctrl-C arrives twice.
_ECHO_SECONDS = 0.1


class HostSource(Protocol):
    """Where a job's hosts come from."""

    count: int
    patience: float  # how long they may take, where the user has not said

    def open(self, job_id: str, add: Callable[[Seat, Line], None]) -> None:
        """Have `add` called for each host, now or later, from any thread."""

    def explain_absence(self, present: list[Seat]) -> str: ...


class _Timer(NamedTuple):
    at: float
    action: Callable[[], None]


class Supervisor:
    """Runs one job. Every decision is taken on the thread that calls `run`, from one queue of events."""

    def __init__(self, job: Job, console: Console, coordinator: Coordinator) -> None:
        self._job, self._console, self._coordinator = job, console, coordinator
        self._ticket = Ticket(coordinator.host, coordinator.port, coordinator.secret, new_job_id())
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._hosts: list[Host] = []
        self._ready: dict[Host, Ready] = {}
        self._homes: dict[int, Host] = {}
        self._running: set[int] = set()
        self._verdict: Verdict | None = None
        self._timer: _Timer | None = None
        self._interrupted_at = 0.0
        self._signalled = False
        self._later_failures: list[int] = []
        self.stopped_by: signal.Signals | None = None

    def run(self, source: HostSource) -> Verdict:
        """Return once nothing of the job is left."""
        self._source = source
        self._patience = self._job.start_timeout or source.patience
        self._after(self._patience, self._on_start_timeout)
        with stop_signals_sent_to(self._interrupt):
            try:
                source.open(self._ticket.job, self._add_host)
                while self._running or not (self._homes or self._verdict):
                    self._handle_next_event()
            except BaseException:
                self._verdict = self._verdict or Verdict(1, "the launcher failed; see its output")
                raise
            finally:
                verdict, hosts = self._verdict or Verdict(), list(self._hosts)
                for host in hosts:
                    host.send(Stop(verdict.exit_code, verdict.message))
                for host in hosts:
                    host.close()
        self._console.finish()
        if self._later_failures:
            self._console.say(f"{name_ranks(self._later_failures)} failed too, after the first failure")
        return verdict

    def end(self, verdict: Verdict) -> None:
        """End the job, from any thread."""
        self._events.put(lambda: self._fail(verdict))

    def name_of(self, worker: int) -> str:
        return f"rank {worker} on {self._homes[worker].name}"

    def _interrupt(self, number: int) -> None:
        now = time.monotonic()
        self._events.put(lambda: self._on_interrupt(signal.Signals(number), now))

    def _add_host(self, seat: Seat, line: Line) -> None:
        self._tell(f"starting the agent on {seat.name}")
        self._hosts.append(Host(seat, line, self._receive))

    def _receive(self, host: Host, report: Message | AgentGone) -> None:
        # Output is written on the host's thread, so that a slow reader holds the agent back and fills no queue.
        if isinstance(report, Output):
            self._console.write(report.worker, report.stream, report.payload)
            return
        if isinstance(report, Exited):
            self._console.finish(report.worker)
        self._events.put(lambda: self._on_report(host, report))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self._timer = _Timer(time.monotonic() + seconds, action)

    def _handle_next_event(self) -> None:
        try:
            event = self._events.get(timeout=max(0.0, self._timer.at - time.monotonic()) if self._timer else None)
        except queue.Empty:
            assert self._timer is not None
            event, self._timer = self._timer.action, None
        try:
            event()
        except StartError as error:
            self._fail(Verdict(1, str(error)))

    def _on_report(self, host: Host, report: Message | AgentGone) -> None:
        if isinstance(report, Ready):
            self._on_ready(host, report)
        elif isinstance(report, Checked):
            self._survey.hear(host, report)
            self._start_if_surveyed()
        elif isinstance(report, Exited):
            self._on_exit(report.worker, report.status)
        elif isinstance(report, StartFailed):
            self._forget(report.worker, "could not be started")
            self._fail(
                Verdict(report.exit_code, f"cannot run {self._job.command[0]!r} on {host.name}: {report.reason}")
            )
        elif isinstance(report, Interrupt) and not self.stopped_by:  # a scheduler signals every host
            self._on_interrupt(signal.Signals[report.name], time.monotonic())
        elif isinstance(report, AgentGone):
            self._on_host_lost(host, report.reason)

    def _on_ready(self, host: Host, ready: Ready) -> None:
        self._tell(f"{host.name} answered, with {ready.cores} cores")
        self._ready[host] = ready
        if len(self._ready) == self._source.count:
            self._timer = None  # heartbeats bound the rest
            self._survey = Survey(self._job, self._ticket, self._ready)
            self._start_if_surveyed()

    def _start_if_surveyed(self) -> None:
        if self._survey.address is None:
            return
        ticket = self._ticket._replace(host=self._survey.address)
        self._tell(f"every host reaches the coordinator at {ticket.host}:{ticket.port}")
        for host, order in line_up(self._job, ticket, self._ready, self._survey):
            self._console.begin(order.worker)
            self._homes[order.worker] = host
            self._running.add(order.worker)
            self._tell(f"starting {self.name_of(order.worker)}, at {self._survey.source_of(host)}")
            host.send(order)

    def _on_start_timeout(self) -> None:
        present = [host.seat for host in self._ready]
        names = ", ".join(seat.name for seat in present) or "no host"
        raise StartError(
            f"the start timed out after {self._patience:g} s: {names} answered, and "
            f"{self._source.explain_absence(present)}, or allow more time with --start-timeout"
        )

    def _on_host_lost(self, host: Host, reason: str) -> None:
        lost = [worker for worker in self._running if self._homes[worker] is host]
        for worker in lost:
            self._forget(worker, f"was lost with its host, {host.name}")
        if host not in self._ready:
            self._fail(Verdict(1, f"cannot start on {host.name}: {reason}"))
        elif lost or not self._homes:
            self._fail(Verdict(1, f"lost the agent that runs the workers on {host.name}: {reason}"))

    def _on_exit(self, worker: int, status: int) -> None:
        how = describe_exit(status)
        self._forget(worker, how)
        if status == 0 or self._signalled:
            return
        if self._verdict and self._verdict.worker != worker:
            self._later_failures.append(worker)
        self._fail(Verdict(status if status > 0 else 128 - status, f"{self.name_of(worker)} {how}", worker))

    def _forget(self, worker: int, how: str) -> None:
        self._running.discard(worker)
        self._coordinator.worker_exited(worker, how, how == describe_exit(0))

    def _fail(self, verdict: Verdict) -> None:
        """End the job, unless it is ending already: the first cause stands."""
        if self._verdict is None:
            self._verdict = verdict
            self._after(_GRACE_SECONDS, self._terminate_workers)

    def _on_interrupt(self, received: signal.Signals, at: float) -> None:
        if self.stopped_by is None:
            self.stopped_by, self._interrupted_at = received, at
            self._verdict = self._verdict or Verdict(128 + received, f"the job was stopped by {received.name}")
            self._signal_workers(received)
            self._after(_SAVE_SECONDS, self._kill_workers)
            if self._running:
                advice = f"the workers have {_SAVE_SECONDS:.0f} s to save; Ctrl-C kills them now"
                self._console.say(f"{received.name}: {advice}")
        elif received == signal.SIGINT and at - self._interrupted_at > _ECHO_SECONDS:
            self._kill_workers()

    def _terminate_workers(self) -> None:
        self._signal_workers(signal.SIGTERM)
        self._after(_TERMINATE_SECONDS, self._kill_workers)

    def _kill_workers(self) -> None:
        self._signal_workers(signal.SIGKILL)
        self._timer = None
        self._console.say(f"killed {name_ranks(self._running)}, which had not stopped")

    def _signal_workers(self, which: signal.Signals) -> None:
        self._signalled = True
        for worker in self._running:
            self._homes[worker].send(Signal(worker, which.name))

    def _tell(self, step: str) -> None:
        if self._job.verbose:
            self._console.say(step)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by {signal.Signals(-status).name} (signal {-status})"
    except ValueError:
        return f"was killed by signal {-status}"
