"""The life of a job: start its workers, decide when they must end, and say how it went."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import time
from typing import NamedTuple

from horovod._control.coordinator import Coordinator
from horovod._control.placement import Ticket, new_job_id, new_secret, place
from horovod.runner._console import Console
from horovod.runner._environment import worker_environment
from horovod.runner._host import AgentGone, Host, start_local_agent
from horovod.runner._protocol import Exited, Message, Output, Ready, Signal, Start, StartFailed

_LOOPBACK = "127.0.0.1"
# After a failure, the other ranks get a moment to report their own errors, and then to obey SIGTERM.
_GRACE_SECONDS = 1.0
_TERMINATE_SECONDS = 3.0
_SAVE_SECONDS = 30.0
# Under a wrapper that forwards signals, one Ctrl-C arrives twice.
_ECHO_SECONDS = 0.1


class _Interrupt(NamedTuple):
    number: int
    at: float


class _Verdict(NamedTuple):
    exit_code: int
    message: str


class _Escalation(NamedTuple):
    at: float
    to: signal.Signals


class Supervisor:
    """Runs one job. Every decision is taken on the thread that calls `run`, from one queue of events."""

    def __init__(self, command: list[str], size: int, console: Console) -> None:
        self._command = command
        self._size = size
        self._console = console
        self._events: queue.SimpleQueue[Message | AgentGone | _Interrupt] = queue.SimpleQueue()
        self._hostname = "localhost"
        self._running: set[int] = set()
        self._verdict: _Verdict | None = None
        self._escalation: _Escalation | None = None
        self._first_interrupt: _Interrupt | None = None
        self._signalled = False
        self._later_failures: list[int] = []

    def interrupt(self, number: int) -> None:
        """Pass a signal on to the workers and end the job. Safe in a signal handler."""
        self._events.put(_Interrupt(number, time.monotonic()))

    def run(self) -> int:
        """Return the job's exit code, once nothing of the job is left."""
        try:
            self._directory = os.getcwd()
        except FileNotFoundError:
            self._console.say("the working directory no longer exists; change to one that does")
            return 1
        secret, job = new_secret(), new_job_id()
        self._coordinator = Coordinator(secret, _LOOPBACK)
        with contextlib.closing(self._coordinator):
            self._ticket = Ticket(_LOOPBACK, self._coordinator.port, secret, job)
            self._host = Host(start_local_agent(job), self._receive)
            with contextlib.closing(self._host):
                self._handle_next_event()
                while self._running:
                    self._handle_next_event()
        return self._report()

    def _receive(self, report: Message | AgentGone) -> None:
        # Output is written on the host's thread, so that a slow reader holds the agent back and fills no queue.
        if isinstance(report, Output):
            self._console.write(report.worker, report.stream, report.payload)
            return
        if isinstance(report, Exited):
            self._console.finish(report.worker)
        self._events.put(report)

    def _handle_next_event(self) -> None:
        timeout = max(0.0, self._escalation.at - time.monotonic()) if self._escalation else None
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            self._escalate()
            return
        if isinstance(event, Ready):
            self._start_workers(event)
        elif isinstance(event, Exited):
            self._on_exit(event.worker, event.status)
        elif isinstance(event, StartFailed):
            self._on_start_failure(event)
        elif isinstance(event, _Interrupt):
            self._on_interrupt(event)
        elif isinstance(event, AgentGone):
            self._fail(_Verdict(1, f"lost the agent that runs the workers on {self._hostname}: {event.reason}"))
            self._running.clear()

    def _start_workers(self, host: Ready) -> None:
        self._hostname = host.hostname
        for placement in place([host.hostname] * self._size):
            environment = worker_environment(os.environ, placement, self._ticket, host, (_LOOPBACK, host.free_port))
            self._host.send(Start(placement.rank, self._command, self._directory, environment))
            self._running.add(placement.rank)

    def _on_start_failure(self, failure: StartFailed) -> None:
        self._running.discard(failure.worker)
        self._coordinator.worker_exited(failure.worker, "could not be started")
        self._fail(
            _Verdict(failure.exit_code, f"cannot run {self._command[0]!r} on {self._hostname}: {failure.reason}")
        )

    def _on_exit(self, rank: int, status: int) -> None:
        how = describe_exit(status)
        self._running.discard(rank)
        self._coordinator.worker_exited(rank, how)
        if status == 0 or self._signalled:
            return
        if self._verdict:
            self._later_failures.append(rank)
        self._fail(_Verdict(status if status > 0 else 128 - status, f"rank {rank} on {self._hostname} {how}"))

    def _fail(self, verdict: _Verdict) -> None:
        """End the job, unless it is ending already: the first cause stands."""
        if self._verdict is None:
            self._verdict = verdict
            self._escalation = _Escalation(time.monotonic() + _GRACE_SECONDS, signal.SIGTERM)

    def _on_interrupt(self, interrupt: _Interrupt) -> None:
        received = signal.Signals(interrupt.number)
        if self._first_interrupt is None:
            self._first_interrupt = interrupt
            self._verdict = self._verdict or _Verdict(128 + received, f"the job was stopped by {received.name}")
            self._signal_workers(received)
            self._escalation = _Escalation(interrupt.at + _SAVE_SECONDS, signal.SIGKILL)
            self._console.say(f"{received.name}: the workers have {_SAVE_SECONDS:.0f} s to save; Ctrl-C kills them now")
        elif received == signal.SIGINT and interrupt.at - self._first_interrupt.at > _ECHO_SECONDS:
            self._kill_workers()

    def _escalate(self) -> None:
        if self._escalation and self._escalation.to == signal.SIGTERM:
            self._signal_workers(signal.SIGTERM)
            self._escalation = _Escalation(time.monotonic() + _TERMINATE_SECONDS, signal.SIGKILL)
        else:
            self._kill_workers()

    def _kill_workers(self) -> None:
        self._signal_workers(signal.SIGKILL)
        self._escalation = None
        self._console.say(f"killed {_name_ranks(sorted(self._running))}, which had not stopped")

    def _signal_workers(self, which: signal.Signals) -> None:
        self._signalled = True
        for rank in self._running:
            self._host.send(Signal(rank, which.name))

    def _report(self) -> int:
        self._console.finish()
        if self._verdict is None:
            return 0
        if self._later_failures:
            self._console.say(f"{_name_ranks(sorted(self._later_failures))} failed too; the first to fail was:")
        self._console.say(self._verdict.message)
        return self._verdict.exit_code


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    try:
        return f"was killed by {signal.Signals(-status).name} (signal {-status})"
    except ValueError:
        return f"was killed by signal {-status}"


def _name_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))}"
