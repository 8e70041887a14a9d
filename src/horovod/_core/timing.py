"""Where the training thread's time goes. It is always measured, at a cost of two clock readings for each wait.

[Note: Transfer and waiting]
A rank that is blocked in a collective either moves data or waits for a slower rank. Roundel's engine knows which, but
PyTorch's back ends do not say, so there all of it counts as transfer at first. The coordinator then compares the ranks:
the one that was blocked least in a step waited for nobody, and what the others spent beyond that was waiting.
"""

from __future__ import annotations

import collections
import contextlib
import mmap
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from horovod._control.health import Memory, StepTime, Usage

_KEPT_STEPS = 4096  # between two heartbeats
_MEMORY_SECONDS = 0.5


class StepTimer:
    """Running totals, and their parts in each step. Only the training thread, or autograd for it, starts a wait."""

    def __init__(self) -> None:
        self.data = self.transfer = self.waiting = 0.0  # seconds
        self.calls = 0  # the waits for collectives that the script made itself
        self.completed = 0  # all collectives
        self.bytes = 0  # in the tensors that this rank gave to them
        self.moved = 0.0  # the seconds for which any thread has run an engine's operations
        self.path = ""
        self.has_gpu_work = False
        self.memory = Memory()
        self.read_gpu_memory: Callable[[], int] = lambda: 0
        self.recent_steps: collections.deque[StepTime] = collections.deque(maxlen=_KEPT_STEPS)
        self.last_step_at: float | None = None
        self._memory_due = 0.0
        self.restart()

    def restart(self) -> None:
        """Begin again with other ranks, so that all of them count the same steps."""
        self.steps = 0
        self._wait_start = self._moved_before_wait = 0.0
        # The totals at the start and at the end of the time that is reported.
        self._first = self._last = self._totals(0.0)
        self.recent_steps.clear()

    @property
    def is_waiting(self) -> bool:
        return bool(self._wait_start)

    def start_wait(self) -> bool:
        """Return whether a wait has begun, which end_wait() must then end. One inside another does not count."""
        if self._wait_start:
            return False
        self._wait_start, self._moved_before_wait = perf_counter(), self.moved
        return True

    def end_wait(self, is_in_engine: bool, is_scripts_call: bool) -> None:
        """See [Note: Transfer and waiting]."""
        start, now, self._wait_start = self._wait_start, perf_counter(), 0.0
        if not start:  # A step or a restart has ended it.
            return
        if not self._first[0]:
            self._first = self._totals(start)
        transfer = min(now - start, self.moved - self._moved_before_wait) if is_in_engine else now - start
        self.transfer += transfer
        self.waiting += now - start - transfer
        self.calls += is_scripts_call
        if not self.steps:  # A job that takes no steps is reported up to its last collective.
            self._last = self._totals(now)

    def end_step(self) -> None:
        now = self.last_step_at = perf_counter()
        before, self._last, self._wait_start = self._last, self._totals(now), 0.0
        self.steps += 1
        if self.steps == 1:  # Start-up and the first step are not typical.
            self._first = self._last
        else:
            data, transfer, waiting = self.data - before[1], self.transfer - before[2], self.waiting - before[3]
            self.recent_steps.append(StepTime(self.steps, now - before[0], data, transfer, waiting))
        if now >= self._memory_due:  # Reading it at the end of a step makes the readings comparable.
            self._memory_due = now + _MEMORY_SECONDS
            self.memory = Memory(_private_bytes(), self.read_gpu_memory())

    def usage(self) -> Usage:
        first, last = self._first, self._last
        seconds, data, transfer, waiting, calls, sent = (end - start for start, end in zip(first, last, strict=True))
        usage = Usage(max(0, self.steps - 1), max(0.0, seconds), transfer, waiting, int(calls), self.path)
        return usage._replace(has_gpu_work=self.has_gpu_work, data=data, bytes=int(sent))

    def _totals(self, now: float) -> tuple[float, ...]:
        return now, self.data, self.transfer, self.waiting, self.calls, self.bytes


def _private_bytes() -> int:
    """The resident memory without that of files, since a mapped dataset would look like a leak."""
    with contextlib.suppress(OSError):
        _, resident, of_files, *_ = Path("/proc/self/statm").read_bytes().split()
        return (int(resident) - int(of_files)) * mmap.PAGESIZE
    return 0


timer = StepTimer()
