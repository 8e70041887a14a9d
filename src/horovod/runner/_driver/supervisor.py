"""What the fixed and elastic supervisors share: the loop that handles agents' reports and coordinator events."""

from __future__ import annotations

import abc
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from horovod._control import Credentials, EventLoop, new_job_id
from horovod._control.coordinator import Coordinator
from horovod._control.health import Error, Event, Failed, Fault, Notice, Silent
from horovod._logging import TRACE
from horovod._settings import REPORT
from horovod.runner._agent import (
    AgentMessage,
    AgentReady,
    Exited,
    Frozen,
    Interrupt,
    PreflightResult,
    Probe,
    StartFailed,
    Stop,
)
from horovod.runner._driver.job import Job, JobResult, StartError
from horovod.runner._driver.shutdown import Shutdown
from horovod.runner._driver.status_server import serve_status
from horovod.runner._driver.worker_registry import WorkerRegistry, describe_exit
from horovod.runner._hosts import AgentConnection, AgentGone
from horovod.runner._output import Console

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
        self._log = console.log
        self._loop = loop = EventLoop()
        self._registry = WorkerRegistry(
            console, lambda host, report: loop.call_soon(lambda: self._on_report(host, report))
        )
        self._shutdown = Shutdown(self._registry, loop, self._blame, self._log)
        coordinator.on_event = lambda event: loop.call_soon(lambda: self._on_event(event))
        self._notices: set[str] = set()  # those that have been printed
        self.members: list[int] = []  # the workers in rank order

    @property
    def stopped_by(self) -> signal.Signals | None:
        return self._shutdown.stopped_by

    def run(self) -> JobResult:
        """Run the job, and return once all of its processes have ended."""
        result = JobResult(1, "the launcher failed; see its output")
        with contextlib.closing(self._loop), stop_signals_sent_to(self._interrupt), contextlib.ExitStack() as stack:
            stack.callback(lambda: self._registry.close(Stop(result.exit_code, result.message)))
            stack.enter_context(serve_status(self._job.title, self._coordinator.describe_progress, self._log.warning))
            self._begin(stack)
            while self._registry.running or not (self._shutdown.has_begun or self._is_complete()):
                try:
                    self._loop.run_once()
                except StartError as error:
                    self._shutdown.fail(JobResult(1, str(error)))
            result = self._shutdown.result()
        # The last samples of the checks can be compared after the last worker has exited.
        for warning in self._coordinator.finish_checks():
            if warning not in self._notices:
                self._log.warning(warning)
        self._console.finish()
        if REPORT in self._job.variables and self.members:
            self._console.print(self._coordinator.describe_usage())
        return result

    def report_error(self, worker: int, error: Error) -> None:
        """Report that a worker has raised, perhaps before it connected to the coordinator. Safe from any thread."""
        self._loop.call_soon(lambda: self._on_event(Failed(Fault(worker, None, "", "", 0, error))))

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
        self._coordinator.worker_exited(worker, how)
        self._registry.signal([worker], signal.SIGKILL)
        self._on_failure(self._registry.fault_of(worker, how))

    def _blame(self, worker: int) -> Fault:
        return self._registry.complete(self._coordinator.blame(worker))

    def _interrupt(self, number: int) -> None:
        now = time.monotonic()
        self._loop.call_soon(lambda: self._shutdown.interrupt(signal.Signals(number), now))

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
            self._log.warning(event.text)
        elif isinstance(event, Silent):
            if self._job.checks_stalls and event.seconds >= _FROZEN_SECONDS and event.worker in self._registry.running:
                self._registry.records[event.worker].host.send(Probe(*event))
        else:
            self._on_job_event(event)

    def _on_report(self, host: AgentConnection, report: AgentMessage | AgentGone) -> None:
        ended = self._record_exits(host, report)
        # A scheduler signals every host, so only the first report counts.
        if isinstance(report, Interrupt) and not self.stopped_by:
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
            self._on_start_failure(report.worker, JobResult(report.exit_code, message))
        elif isinstance(report, Frozen) and report.worker in self._registry.running:
            self._kill_unresponsive(report.worker, f"froze: stopped by a signal for {report.seconds:.0f} s")
        elif isinstance(report, Exited):
            if report.status:
                # A worker's error report can arrive after its exit status. The coordinator reads it before answering.
                fault = self._blame(report.worker)
                is_own = fault.worker == report.worker
                self._on_failure(
                    fault if is_own else self._registry.fault_of(report.worker, describe_exit(report.status))
                )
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


@contextlib.contextmanager
def stop_signals_sent_to(receiver: Callable[[int], None]) -> Iterator[None]:
    """Pass SIGINT, SIGTERM and SIGHUP to `receiver`. Python allows that only on the main thread."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks for the job to outlive its terminal.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, lambda received, _frame: receiver(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
