"""What a worker that keeps checkpoints does about a signal to stop, and about a scheduler's warning."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_STOPS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT
_WARNINGS = signal.SIGUSR1, signal.SIGUSR2
_WAIT_FOR_COMMIT_SECONDS = 2.0
_WAIT_FOR_RANKS_SECONDS = 10.0
_REPEAT_AFTER_SECONDS = 0.1


class SaveRequests:
    """A signal asks for a checkpoint at the next commit. If none comes soon, the last commit is written instead.

    After a signal to stop the worker then exits, unless the signal has a handler in Python, as Ctrl-C does. Such a
    handler runs at once, but never in the middle of a commit or of the last write.
    """

    def __init__(self, write_last_commit: Callable[[], None]) -> None:
        self._write_last_commit = write_last_commit
        self.is_pending = False
        self.wait_seconds = _WAIT_FOR_COMMIT_SECONDS
        self.is_waiting_for_ranks = False  # This part of a commit can take any time, so a signal may end it.
        self._asked_at = 0.0
        self._exit_signal: int | None = None
        self._is_overdue = False
        self._postponed: list[Callable[[], object]] | None = None  # a list while handlers must not run
        self._timer: threading.Timer | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Python runs signal handlers only on the main thread, so elsewhere this does nothing."""
        if self._previous or not _is_main_thread():
            yield
            return
        ignored = [number for number in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(number) == signal.SIG_IGN]
        self._previous = {number: signal.getsignal(number) for number in (*_STOPS, *_WARNINGS) if number not in ignored}
        try:
            for number in self._previous:
                signal.signal(number, self._on_signal)
            with _repeating_dropped_stops():
                yield
        finally:
            self.fulfil()
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._previous = {}
        self.exit_if_asked()

    @contextlib.contextmanager
    def postponing_handlers(self) -> Iterator[None]:
        """That includes the handler with which a DataLoader raises when one of its processes has died."""
        if self._postponed is not None or not _is_main_thread():
            yield
            return
        postponed: list[Callable[[], object]] = []
        on_child = signal.getsignal(signal.SIGCHLD)
        try:
            self._postponed = postponed
            if callable(on_child):
                signal.signal(signal.SIGCHLD, lambda number, frame: postponed.append(lambda: on_child(number, frame)))
            yield
        finally:
            self._postponed = None
            if callable(on_child):
                signal.signal(signal.SIGCHLD, on_child)
            _run_all(postponed)  # after an error too, or an elastic job would recover from it and miss a Ctrl-C

    def fulfil(self) -> None:
        self.is_pending = False
        timer = self._timer
        if timer is not None:
            timer.cancel()
            timer.join()

    def exit_if_asked(self) -> None:
        number, self._exit_signal = self._exit_signal, None
        if number is not None:
            raise StoppedBySignal(128 + number)

    def _on_signal(self, number: int, frame: Any) -> None:
        previous = self._previous.get(number)
        if os.getpid() != self._pid:  # A forked child has inherited this handler.
            if callable(previous):
                previous(number, frame)
            elif number in _STOPS:
                os._exit(128 + number)
            return
        if self._is_overdue:
            self._is_overdue = False
            self._on_overdue(number)
            return
        if number in _STOPS and previous == signal.SIG_DFL:
            self._exit_signal = self._exit_signal or number
        if not self.is_pending:
            self.is_pending, self._asked_at = True, time.monotonic()
            self._start_timer(number)
        if callable(previous) and self._postponed is not None:
            self._postponed.append(lambda: previous(number, frame))
        elif callable(previous):
            previous(number, frame)

    def _on_overdue(self, number: int) -> None:
        if not self.is_pending:
            return
        if self._postponed is None:
            self.is_pending = False
            self.exit_if_asked()  # The last commit is written on the way out.
            self._write_last_commit()
            return
        self._start_timer(number)
        if self.is_waiting_for_ranks and time.monotonic() - self._asked_at > _WAIT_FOR_RANKS_SECONDS:
            _run_all(self._postponed)
            self.exit_if_asked()

    def _start_timer(self, number: int) -> None:
        def interrupt_main_thread() -> None:
            self._is_overdue = True
            _signal_main_thread(number)

        self._timer = threading.Timer(self.wait_seconds, interrupt_main_thread)
        self._timer.start()


class StoppedBySignal(SystemExit):
    """Ends the worker with the exit code that the signal itself would have given."""


@contextlib.contextmanager
def _repeating_dropped_stops() -> Iterator[None]:
    """Python drops an exception in a destructor or a fork's hook. A stop that is lost there is signalled again."""
    previous, pid = sys.unraisablehook, os.getpid()

    def on_dropped(dropped: sys.UnraisableHookArgs) -> None:
        error = dropped.exc_value
        if os.getpid() == pid and isinstance(error, StoppedBySignal | KeyboardInterrupt):
            number = error.args[0] - 128 if isinstance(error, StoppedBySignal) else signal.SIGINT
            threading.Timer(_REPEAT_AFTER_SECONDS, _signal_main_thread, [number]).start()
        else:
            previous(dropped)

    sys.unraisablehook = on_dropped
    try:
        yield
    finally:
        if sys.unraisablehook is on_dropped:
            sys.unraisablehook = previous


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _run_all(handlers: list[Callable[[], object]]) -> None:
    while handlers:
        handlers.pop(0)()
