"""What every job's supervisor does: hear its agents and its coordinator, and turn their news into failures."""

from __future__ import annotations

import abc
import contextlib
import signal
import time

from horovod._control import Credentials, new_job_id
from horovod._control.coordinator import Coordinator
from horovod._control.health import Error, Event, Failed, Fault, Notice, Silent
from horovod._settings import REPORT
from horovod.runner import _status
from horovod.runner._console import Console
from horovod.runner._crew import Crew, describe_exit
from horovod.runner._ending import Ending
from horovod.runner._host import AgentGone, Host
from horovod.runner._job import Job, Verdict
from horovod.runner._loop import Loop
from horovod.runner._protocol import Checked, Exited, Frozen, Interrupt, Message, Probe, Ready, StartFailed, Stop
from horovod.runner._signals import stop_signals_sent_to
from horovod.runner._survey import StartError

_FROZEN_SECONDS = 8.0


class Supervisor(abc.ABC):
    """Runs one job. Every decision is taken on the thread that calls `run`.

    A subclass decides where workers start and what a failure means. It hears nothing once the job is ending.
    """

    def __init__(self, job: Job, console: Console, coordinator: Coordinator) -> None:
        self._job, self._console, self._coordinator = job, console, coordinator
        self._credentials = Credentials(coordinator.host, coordinator.port, coordinator.secret, new_job_id())
        self._loop = loop = Loop()
        self._crew = Crew(console, lambda host, report: loop.soon(lambda: self._on_report(host, report)), self._tell)
        self._ending = Ending(self._crew, loop, self._blame, console.say)
        coordinator.on_event = lambda event: loop.soon(lambda: self._on_event(event))
        self.members: list[int] = []  # the workers in rank order

    @property
    def stopped_by(self) -> signal.Signals | None:
        return self._ending.stopped_by

    def run(self) -> Verdict:
        """Return once nothing of the job is left."""
        verdict = Verdict(1, "the launcher failed; see its output")
        with stop_signals_sent_to(self._interrupt), contextlib.ExitStack() as stack:
            stack.callback(lambda: self._crew.close(Stop(verdict.exit_code, verdict.message)))
            stack.enter_context(
                _status.serving(self._job.title, self._coordinator.describe_progress, self._console.say)
            )
            self._begin(stack)
            while self._crew.running or not (self._ending.has_begun or self._is_complete()):
                try:
                    self._loop.next_action()()
                except StartError as error:
                    self._ending.fail(Verdict(1, str(error)))
            verdict = self._ending.verdict()
        self._console.finish()
        if REPORT in self._job.variables and self.members:
            self._console.say(self._coordinator.describe_usage())
        return verdict

    def report_error(self, worker: int, error: Error) -> None:
        """From any thread: a worker has raised, perhaps before it met the coordinator."""
        self._loop.soon(lambda: self._on_event(Failed(Fault(worker, None, "", "", 0, error))))

    def abort(self, message: str) -> None:
        """From any thread: end the job, unless it is ending already."""
        self._loop.soon(lambda: self._ending.fail(Verdict(1, message)))

    def name_of(self, worker: int) -> str:
        return self._crew.name_of(worker)

    def is_lost(self, worker: int) -> bool:
        """Whether a job that succeeded did so without this member."""
        return False

    @abc.abstractmethod
    def _begin(self, stack: contextlib.ExitStack) -> None:
        """Set the start going. `stack` is closed when the job ends."""

    @abc.abstractmethod
    def _is_complete(self) -> bool:
        """Whether no more workers will start."""

    @abc.abstractmethod
    def _on_host_news(self, host: Host, news: Ready | Checked) -> None: ...

    @abc.abstractmethod
    def _on_host_lost(self, host: Host, reason: str, workers: list[int]) -> None: ...

    @abc.abstractmethod
    def _on_start_failure(self, worker: int, verdict: Verdict) -> None: ...

    @abc.abstractmethod
    def _on_failure(self, fault: Fault) -> None:
        """May come more than once for a worker, which may still be running."""

    @abc.abstractmethod
    def _on_exit(self, worker: int, succeeded: bool) -> None:
        """Comes after `_on_failure`, if it did not succeed."""

    @abc.abstractmethod
    def _on_job_news(self, event: Event) -> None: ...

    def _give_up(self, worker: int, how: str) -> None:
        """Kill a worker that would not notice anything less."""
        self._coordinator.worker_exited(worker, how)
        self._crew.signal([worker], signal.SIGKILL)
        self._on_failure(self._crew.fault_of(worker, how))

    def _blame(self, worker: int) -> Fault:
        return self._crew.complete(self._coordinator.blame(worker))

    def _tell(self, step: str) -> None:
        if self._job.verbose:
            self._console.say(step)

    def _interrupt(self, number: int) -> None:
        now = time.monotonic()
        self._loop.soon(lambda: self._ending.interrupt(signal.Signals(number), now))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Failed) and event.fault.worker in self._crew.records:
            record = self._crew.records[event.fault.worker]
            record.error = record.error or event.fault.error
            if not self._ending.has_begun:
                self._on_failure(self._crew.complete(event.fault))
        elif self._ending.has_begun:
            return
        elif isinstance(event, Notice):
            self._console.say(event.text)
        elif isinstance(event, Silent):
            if self._job.checks_stalls and event.seconds >= _FROZEN_SECONDS and event.worker in self._crew.running:
                self._crew.records[event.worker].host.send(Probe(*event))
        else:
            self._on_job_news(event)

    def _on_report(self, host: Host, report: Message | AgentGone) -> None:
        ended = self._note_ends(host, report)
        if isinstance(report, Interrupt) and not self.stopped_by:  # a scheduler signals every host
            self._ending.interrupt(signal.Signals[report.name], time.monotonic())
        elif self._ending.has_begun:
            return
        elif isinstance(report, Ready | Checked):
            if isinstance(report, Ready):
                self._tell(f"{host.name} answered, with {report.cores} cores")
            self._on_host_news(host, report)
        elif isinstance(report, AgentGone):
            self._on_host_lost(host, report.reason, ended)
        elif isinstance(report, StartFailed):
            message = f"cannot run {self._job.command[0]!r} on {host.name}: {report.reason}"
            self._on_start_failure(report.worker, Verdict(report.exit_code, message))
        elif isinstance(report, Frozen) and report.worker in self._crew.running:
            self._give_up(report.worker, f"froze: stopped by a signal for {report.seconds:.0f} s")
        elif isinstance(report, Exited):
            if report.status:
                fault = self._blame(report.worker)  # which has its last words, if they are behind this news
                is_own = fault.worker == report.worker
                self._on_failure(fault if is_own else self._crew.fault_of(report.worker, describe_exit(report.status)))
            self._on_exit(report.worker, not report.status)

    def _note_ends(self, host: Host, report: Message | AgentGone) -> list[int]:
        """Return the workers that, by this report, no longer run."""
        if isinstance(report, Exited):
            self._crew.records[report.worker].status = report.status
            workers, how = [report.worker], describe_exit(report.status)
        elif isinstance(report, StartFailed):
            workers, how = [report.worker], "could not be started"
        elif isinstance(report, AgentGone):
            workers, how = self._crew.running_on(host), "was lost with its host"
        else:
            return []
        for worker in workers:
            self._crew.running.discard(worker)
            self._coordinator.worker_exited(worker, how, self._crew.records[worker].status == 0)
        return workers
