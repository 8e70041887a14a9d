"""Ending a job: signalling its workers in stages, and reporting the failure that came first."""

from __future__ import annotations

import logging
import signal
from collections.abc import Callable

from horovod._control import EventLoop, Timer, name_ranks
from horovod._control.health import Fault
from horovod.runner._driver.job import Job, JobResult
from horovod.runner._driver.worker_registry import WorkerRegistry

# After a failure, the other ranks get a moment to report their own errors.
ERROR_REPORT_SECONDS = 1.0
# Under a wrapper that forwards signals, one Ctrl-C arrives twice.
_ECHO_SECONDS = 0.1
_LEFT_EARLY = (
    ", while other ranks still needed it. If it ran out of data first, call hvd.join() on every rank after the loop."
)


class Shutdown:
    """Ends a job. The first cause is the one that is reported, and only a signal can alter the steps after that."""

    def __init__(
        self,
        registry: WorkerRegistry,
        loop: EventLoop,
        blame: Callable[[int], Fault],
        log: logging.Logger,
        job: Job,
        on_failure: Callable[[str], None],
        before_signals: Callable[[], None],
    ) -> None:
        """`on_failure` gets a failure's text as soon as it is known, and again once its root cause is."""
        self._on_failure, self._before_signals = on_failure, before_signals
        self._has_failed = False
        self._registry, self._loop, self._blame, self._log = registry, loop, blame, log
        self._save_seconds, self._terminate_seconds = job.save_seconds, job.terminate_seconds
        self._cause: JobResult | None = None
        self._root_cause: Fault | None = None
        self._timer: Timer | None = None
        self._interrupted_at = 0.0
        self.stopped_by: signal.Signals | None = None

    @property
    def has_begun(self) -> bool:
        return self._cause is not None

    def fail(self, cause: JobResult, grace: float = ERROR_REPORT_SECONDS) -> None:
        if self._cause is None:
            self._cause, self._has_failed = cause, True
            fault = "" if cause.worker is None else describe_fault(self._blame(cause.worker))
            self._on_failure(f"{cause.message}\n{fault}".strip("\n"))
            self._next(grace, self._terminate)

    def fail_because_of(self, worker: int, preface: str = "") -> None:
        """End the job, and report this worker's failure or the earlier one that caused it."""
        self.fail(JobResult(1, preface, worker))

    def interrupt(self, received: signal.Signals, at: float) -> None:
        if self.stopped_by is None:
            self.stopped_by, self._interrupted_at = received, at
            self._cause = self._cause or JobResult(128 + received, f"the job was stopped by {received.name}")
            self._find_root_cause()
            self._before_signals()
            self._registry.signal(self._registry.running, received)
            self._next(self._save_seconds, self._kill)
            if self._registry.running:
                self._log.warning(
                    f"{received.name}: the workers have {self._save_seconds:g} s to save; Ctrl-C kills them now"
                )
        elif received == signal.SIGINT and at - self._interrupted_at > _ECHO_SECONDS:
            self._kill()

    def result(self) -> JobResult:
        result = self._explain()
        if self._has_failed:
            self._on_failure(result.message)
        return result

    def _explain(self) -> JobResult:
        self._find_root_cause()
        cause, fault = self._cause or JobResult(), self._root_cause
        if fault is None:
            return cause
        code = self._registry.records[fault.worker].own_exit_code
        if code is not None and (latest := self._blame(fault.worker)).worker == fault.worker:
            fault = latest  # The newer record includes the exit status.
        # A worker that is slow to exit is killed before its own code is known.
        has_left_early = fault.has_left if code is None else code == 0 and not fault.error
        text = describe_fault(fault) + (_LEFT_EARLY if has_left_early and not cause.message else "")
        return JobResult(code or 1, f"{cause.message}\n{text}".lstrip("\n"), fault.worker)

    def _find_root_cause(self) -> None:
        """Decide which worker failed first. This must happen before the launcher's own signals end more of them."""
        if self._root_cause is None and self._cause and self._cause.worker is not None:
            self._root_cause = self._blame(self._cause.worker)

    def _next(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action)

    def _terminate(self) -> None:
        self._find_root_cause()
        self._before_signals()
        # A failed worker that is already exiting is spared, so that we learn its real exit code.
        spared = {self._root_cause.worker} if self._root_cause and not self._root_cause.error else set()
        self._registry.signal(self._registry.running - spared, signal.SIGTERM)
        self._next(self._terminate_seconds, self._kill)

    def _kill(self) -> None:
        self._registry.signal(self._registry.running, signal.SIGKILL)
        if ranks := {
            rank for worker in self._registry.running if (rank := self._registry.records[worker].rank) is not None
        }:
            self._log.warning(f"killed {name_ranks(ranks)}, which had not stopped")


def describe_fault(fault: Fault) -> str:
    """Return the traceback, if there is one, followed by a one-line summary."""
    return f"{fault.error.traceback.rstrip()}\n{fault.describe()}" if fault.error else fault.describe()
