"""How a job ends: the time that its workers get, and the last word on why."""

from __future__ import annotations

import signal
from collections.abc import Callable

from horovod._control import name_ranks
from horovod._control.health import Fault
from horovod.runner._crew import Crew
from horovod.runner._job import Verdict
from horovod.runner._loop import Loop, Timer

# After a failure, the other ranks get a moment to report their own errors, and then to obey SIGTERM.
GRACE_SECONDS = 1.0
TERMINATE_SECONDS = 3.0
SAVE_SECONDS = 30.0
# Under a wrapper that forwards signals, one Ctrl-C arrives twice.
_ECHO_SECONDS = 0.1
_LEFT_EARLY = (
    ", while other ranks still needed it. If it ran out of data first, call hvd.join() on every rank after the loop."
)


class Ending:
    """The first cause stands: once the ending has begun, only a signal changes its course."""

    def __init__(self, crew: Crew, loop: Loop, blame: Callable[[int], Fault], say: Callable[[str], None]) -> None:
        self._crew, self._loop, self._blame, self._say = crew, loop, blame, say
        self._cause: Verdict | None = None
        self._culprit: Fault | None = None
        self._timer: Timer | None = None
        self._interrupted_at = 0.0
        self.stopped_by: signal.Signals | None = None

    @property
    def has_begun(self) -> bool:
        return self._cause is not None

    def fail(self, cause: Verdict, grace: float = GRACE_SECONDS) -> None:
        if self._cause is None:
            self._cause = cause
            self._next(grace, self._terminate)

    def fail_through(self, worker: int, preface: str = "") -> None:
        """End the job, and name the first failure behind this worker's."""
        self.fail(Verdict(1, preface, worker))

    def interrupt(self, received: signal.Signals, at: float) -> None:
        if self.stopped_by is None:
            self.stopped_by, self._interrupted_at = received, at
            self._cause = self._cause or Verdict(128 + received, f"the job was stopped by {received.name}")
            self._settle_blame()
            self._crew.signal(self._crew.running, received)
            self._next(SAVE_SECONDS, self._kill)
            if self._crew.running:
                self._say(f"{received.name}: the workers have {SAVE_SECONDS:.0f} s to save; Ctrl-C kills them now")
        elif received == signal.SIGINT and at - self._interrupted_at > _ECHO_SECONDS:
            self._kill()

    def verdict(self) -> Verdict:
        self._settle_blame()
        cause, fault = self._cause or Verdict(), self._culprit
        if fault is None:
            return cause
        code = self._crew.records[fault.worker].own_exit_code
        if code is not None and (latest := self._blame(fault.worker)).worker == fault.worker:
            fault = latest  # which has its exit status
        text = describe(fault) + (_LEFT_EARLY if code == 0 and not fault.error and not cause.message else "")
        return Verdict(code or 1, f"{cause.message}\n{text}".lstrip("\n"), fault.worker)

    def _settle_blame(self) -> None:
        """Before the launcher's own signals make more casualties."""
        if self._culprit is None and self._cause and self._cause.worker is not None:
            self._culprit = self._blame(self._cause.worker)

    def _next(self, seconds: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.after(seconds, action)

    def _terminate(self) -> None:
        self._settle_blame()
        # A culprit that is on its way out has yet to tell its exit code.
        spared = {self._culprit.worker} if self._culprit and not self._culprit.error else set()
        self._crew.signal(self._crew.running - spared, signal.SIGTERM)
        self._next(TERMINATE_SECONDS, self._kill)

    def _kill(self) -> None:
        self._crew.signal(self._crew.running, signal.SIGKILL)
        if ranks := {rank for worker in self._crew.running if (rank := self._crew.records[worker].rank) is not None}:
            self._say(f"killed {name_ranks(ranks)}, which had not stopped")


def describe(fault: Fault) -> str:
    """Its traceback, if any, and then a line that stands by itself."""
    return f"{fault.error.traceback.rstrip()}\n{fault.describe()}" if fault.error else fault.describe()
