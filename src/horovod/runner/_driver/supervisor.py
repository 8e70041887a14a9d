"""What the fixed and elastic supervisors share: the loop that handles agents' reports and coordinator events."""

from __future__ import annotations

import abc
import contextlib
import signal
import time
from typing import Any

from horovod._control import Credentials, EventLoop, new_job_id
from horovod._control.coordinator import Coordinator
from horovod._control.health import HAD_REPORTS, HAD_SESSION, Checkpointed, Error, Event, Failed, Fault, Notice, Silent
from horovod._logging import TRACE
from horovod._settings import NO_CHECKPOINTS, REPORT, variable_of
from horovod.runner._agent import (
    WARNING_SIGNALS,
    AgentMessage,
    AgentReady,
    Exited,
    Frozen,
    InputWanted,
    Interrupt,
    KeepSpares,
    PreflightResult,
    Probe,
    Signal,
    SpareNews,
    StartFailed,
    Stop,
)
from horovod.runner._debugger import PURPOSE
from horovod.runner._driver.job import Job, JobResult, StartError
from horovod.runner._driver.keyboard import Keyboard
from horovod.runner._driver.shutdown import Shutdown
from horovod.runner._driver.signals import WarningRounds, signals_sent_to
from horovod.runner._driver.spare_orders import SpareOrders
from horovod.runner._driver.status_server import serve_status
from horovod.runner._driver.worker_registry import WorkerRegistry, describe_exit
from horovod.runner._hosts import AgentConnection, AgentGone
from horovod.runner._output import Console
from horovod.runner._record import as_event

_FROZEN_SECONDS = 8.0


class Supervisor(abc.ABC):
    """Runs one job. Every decision is taken on the thread that calls `run`.

    A subclass decides where workers start and what a failure means. Its handlers are not called once shutdown has
    begun.
    """

    def __init__(self, job: Job, console: Console, coordinator: Coordinator) -> None:
        self._job, self._console, self._coordinator = job, console, coordinator
        self._credentials = Credentials(coordinator.host, coordinator.port, coordinator.secret, new_job_id())
        console.configure_log(job.variables)
        console.assign_ranks([])
        if job.is_restart:
            coordinator.continue_timeline()
        self._log, self._journal = console.log, console.journal
        self._loop = loop = EventLoop()
        self._registry = WorkerRegistry(
            console, lambda host, report: loop.call_soon(lambda: self._on_report(host, report))
        )
        self._shutdown = Shutdown(
            self._registry, loop, self._blame, self._log, job, self._journal.note_failure, self._gather_last_stacks
        )
        self._warnings = WarningRounds()
        self._is_interrupted = False  # A signal sets this even if it comes too late for the loop.
        self._keyboard: Keyboard | None = None
        coordinator.on_event = self._receive_event
        if timeline := job.variables.get(variable_of("timeline")):
            coordinator.allow_timeline(timeline)
        self._notices: set[str] = set()  # those that have been printed
        self.members: list[int] = []  # the workers in rank order

    @property
    def stopped_by(self) -> signal.Signals | None:
        return self._shutdown.stopped_by

    def run(self) -> JobResult:
        """Run the job, and return once all of its processes have ended."""
        with self._journal.following(self._coordinator):
            result = self._supervise()
            self._print_conclusions(result)
        self._journal.outcome = result.exit_code, result.message
        return result._replace(is_final=result.is_final or self._is_interrupted)

    def _supervise(self) -> JobResult:
        result = JobResult(1, "the launcher failed; see its output", is_final=True)
        with contextlib.closing(self._loop), signals_sent_to(self._on_signal), contextlib.ExitStack() as stack:
            kept = self._job.kept_agents
            stack.callback(lambda: self._registry.close(Stop(result.exit_code, result.message, result.is_final), kept))
            stack.enter_context(serve_status(self._describe_status, self._log.warning))
            if self._job.is_interactive:
                self._keyboard = Keyboard(self._console, self._coordinator.excuse_lateness)
                stack.callback(self._keyboard.close)
                self._coordinator.register_handler(PURPOSE, self._keyboard.admit)
            self._begin(stack)
            spares = self._order_spares()
            while self._registry.running or not (self._shutdown.has_begun or self._is_complete()):
                try:
                    self._loop.run_once()
                except StartError as error:
                    self._shutdown.fail(JobResult(1, str(error)))
                if spares and self._shutdown.has_begun:
                    spares.cancel()
            result = self._shutdown.result()
            if self.stopped_by or self._is_interrupted or not self._job.may_restart:
                result = result._replace(is_final=True)
        return result

    def _order_spares(self) -> SpareOrders | None:
        order = KeepSpares(self._job.may_restart, self._replaces_workers())
        # The last attempt gives the order too, so that spares which were not used are ended.
        if self._job.kept_agents and (any(order) or self._job.is_restart):
            return SpareOrders(order, self._registry, self._coordinator, self._loop)
        return None

    def _replaces_workers(self) -> bool:
        """Return whether a host may get a new worker in place of one that has failed."""
        return False

    def _print_conclusions(self, result: JobResult) -> None:
        # The last samples of the checks can be compared after the last worker has exited.
        for warning in self._coordinator.finish_checks():
            if warning not in self._notices:
                self._log.warning(warning)
        effects = self._coordinator.effects()
        # A worker that uses Roundel itself gives this warning on its own.
        has_used_roundel = HAD_SESSION in effects if HAD_REPORTS in effects else self._coordinator.has_met_a_worker
        if self._job.keeps_checkpoints and not result.exit_code and not has_used_roundel:
            self._log.warning(NO_CHECKPOINTS)
        self._console.finish()
        # If a sound job's ranks never reported, the line about idle flags says so.
        if REPORT in self._job.variables and self.members and (result.exit_code or HAD_REPORTS in effects):
            self._console.print(self._coordinator.describe_usage())

    def _describe_status(self) -> dict[str, Any]:
        counts = self._journal.counts
        return {
            "command": self._job.title,
            "started": self._journal.started,
            **{f"{kind}s": counts[kind] for kind in ("restart", "reset", "checkpoint")},
            "straggler": self._coordinator.name_straggler(),
            "ranks": self._coordinator.overview(),
        }

    def report_error(self, worker: int, error: Error) -> None:
        """Report that a worker has raised, perhaps before it connected to the coordinator. Safe from any thread."""
        self._loop.call_soon(lambda: self._on_event(Failed(Fault(worker, None, "", "", error))))

    def abort(self, message: str) -> None:
        """End the job, unless it is already shutting down. Safe from any thread."""
        self._loop.call_soon(lambda: self._shutdown.fail(JobResult(1, message)))

    def name_of(self, worker: int) -> str:
        return self._registry.name_of(worker)

    def is_lost(self, worker: int) -> bool:
        """Return whether this member failed in a job that still succeeded."""
        return False

    @abc.abstractmethod
    def _begin(self, stack: contextlib.ExitStack) -> None:
        """Begin starting the job. `stack` is closed when the job ends."""

    @abc.abstractmethod
    def _is_complete(self) -> bool:
        """Whether no more workers will start."""

    @abc.abstractmethod
    def _on_host_report(self, host: AgentConnection, report: AgentReady | PreflightResult) -> None: ...

    @abc.abstractmethod
    def _on_host_lost(self, host: AgentConnection, reason: str, workers: list[int]) -> None: ...

    @abc.abstractmethod
    def _on_start_failure(self, worker: int, result: JobResult) -> None: ...

    @abc.abstractmethod
    def _on_failure(self, fault: Fault) -> None:
        """Handle a worker's failure. This can be called more than once for a worker, which may still be running."""

    @abc.abstractmethod
    def _on_exit(self, worker: int, succeeded: bool) -> None:
        """Handle a worker's exit. If it failed, `_on_failure` was called first."""

    @abc.abstractmethod
    def _on_job_event(self, event: Event) -> None: ...

    def _kill_unresponsive(self, worker: int, how: str) -> None:
        """Kill a worker that cannot react to a gentler signal, and treat it as failed."""
        self._coordinator.await_snapshots()
        self._coordinator.worker_exited(worker, how)
        self._registry.signal([worker], signal.SIGKILL)
        self._on_failure(self._registry.fault_of(worker, how))

    def _gather_last_stacks(self) -> None:
        """A job that hangs is often ended by a signal, so the record gets the ranks' stacks before that too."""
        if self._journal.is_kept:
            if self.stopped_by:
                self._coordinator.ask_for_snapshots("signal")
            self._coordinator.await_snapshots()

    def _blame(self, worker: int) -> Fault:
        return self._registry.complete(self._coordinator.blame(worker))

    def _on_signal(self, number: int) -> None:
        received, now = signal.Signals(number), time.monotonic()
        if received in WARNING_SIGNALS:
            self._loop.call_soon(lambda: self._pass_on(received, None))
        else:
            self._is_interrupted = True
            self._loop.call_soon(lambda: self._shutdown.interrupt(received, now))

    def _pass_on(self, warning: signal.Signals, source: AgentConnection | None) -> None:
        """Send a warning to every worker. The registry is left out, as it takes any signal for an order to end."""
        if self._warnings.is_new(warning, source, time.monotonic()):
            self._log.info(f"passing {warning.name} on to the workers")
            for worker in self._registry.running:
                self._registry.records[worker].host.send(Signal(worker, warning.name))

    def _receive_event(self, event: Event) -> None:
        """This runs on the coordinator's thread. The last checkpoint may be reported after the loop has ended."""
        if isinstance(event, Checkpointed):
            self._journal.note("checkpoint", f"wrote {event.path}")
        else:
            self._loop.call_soon(lambda: self._on_event(event))

    def _on_event(self, event: Event) -> None:
        self._log.log(TRACE, "the coordinator reports %s", event)
        if isinstance(event, Failed) and event.fault.worker in self._registry.records:
            record = self._registry.records[event.fault.worker]
            record.error = record.error or event.fault.error
            if not self._shutdown.has_begun:
                self._on_failure(self._registry.complete(event.fault))
        elif self._shutdown.has_begun:
            return
        elif isinstance(event, Notice):
            self._notices.add(event.text)
            self._log.warning(event.text, extra=as_event("stall" if event.is_stall else "warning"))
        elif isinstance(event, Silent):
            if self._job.checks_stalls and event.seconds >= _FROZEN_SECONDS and event.worker in self._registry.running:
                self._registry.records[event.worker].host.send(Probe(*event))
        else:
            self._on_job_event(event)

    def _on_report(self, host: AgentConnection, report: AgentMessage | AgentGone) -> None:
        ended = self._record_exits(host, report)
        if isinstance(report, InputWanted) and self._keyboard:
            self._keyboard.request(report.worker, host.send)
        elif isinstance(report, SpareNews):
            self._log.info(f"{host.name}: {report.text}")
        elif isinstance(report, Interrupt) and signal.Signals[report.name] in WARNING_SIGNALS:
            self._pass_on(signal.Signals[report.name], host)
        # A scheduler signals every host, so only the first report counts.
        elif isinstance(report, Interrupt) and not self.stopped_by:
            self._shutdown.interrupt(signal.Signals[report.name], time.monotonic())
        elif self._shutdown.has_begun:
            return
        elif isinstance(report, AgentReady | PreflightResult):
            if isinstance(report, AgentReady):
                self._log.info(f"{host.name} answered, with {report.cores} cores")
            self._on_host_report(host, report)
        elif isinstance(report, AgentGone):
            self._on_host_lost(host, report.reason, ended)
        elif isinstance(report, StartFailed):
            message = f"cannot run {self._job.command[0]!r} on {host.name}: {report.reason}"
            self._on_start_failure(report.worker, JobResult(report.exit_code, message, is_final=True))
        elif isinstance(report, Frozen) and report.worker in self._registry.running:
            self._kill_unresponsive(report.worker, f"froze: stopped by a signal for {report.seconds:.0f} s")
        elif isinstance(report, Exited):
            if report.status:
                # A worker's error report can arrive after its exit status. The coordinator reads it before answering.
                fault = self._blame(report.worker)
                if fault.worker != report.worker:
                    fault = self._registry.fault_of(report.worker, describe_exit(report.status))
                self._on_failure(fault)
            self._on_exit(report.worker, not report.status)

    def _record_exits(self, host: AgentConnection, report: AgentMessage | AgentGone) -> list[int]:
        """Record the workers that this report shows to have ended, and return them."""
        if isinstance(report, Exited):
            self._registry.records[report.worker].status = report.status
            workers, how = [report.worker], describe_exit(report.status)
        elif isinstance(report, StartFailed):
            workers, how = [report.worker], "could not be started"
        elif isinstance(report, AgentGone):
            workers, how = self._registry.running_on(host), "was lost with its host"
        else:
            return []
        for worker in workers:
            self._log.debug("%s %s", self.name_of(worker), how)
            self._registry.running.discard(worker)
            self._coordinator.worker_exited(worker, how, self._registry.records[worker].status == 0)
        return workers
