"""What a worker that keeps checkpoints does about SIGTERM, and about a scheduler's warning."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_WAIT_FOR_COMMIT_SECONDS = 2.0


class SaveRequests:
    """A signal asks for a checkpoint at the next commit. If none comes soon, the last commit is written instead.

    After SIGTERM the worker then exits, unless the script has a handler of its own, which runs at once.
    """

    def __init__(self, write_last_commit: Callable[[], None]) -> None:
        self._write_last_commit = write_last_commit
        self.is_pending = False
        self.is_deferred = False  # set while a commit is being saved, which nothing may interrupt
        self._must_exit = self._is_overdue = False
        self._timer: threading.Timer | None = None
        self._previous: dict[int, Any] = {}
        self._pid = os.getpid()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Python runs signal handlers only on the main thread, so elsewhere this does nothing."""
        if self._previous or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        try:
            yield
        finally:
            self._cancel_timer()
            for number, handler in self._previous.items():
                if signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._previous = {}
        self.exit_if_asked()

    def fulfil(self) -> None:
        self.is_pending = False
        self._cancel_timer()

    def exit_if_asked(self) -> None:
        if self._must_exit:
            self._must_exit = False
            raise SystemExit(128 + signal.SIGTERM)

    def _on_signal(self, number: int, frame: Any) -> None:
        previous = self._previous.get(number)
        if os.getpid() != self._pid:  # A forked child has inherited this handler.
            if number == signal.SIGTERM and not callable(previous):
                os._exit(128 + number)
        elif self._is_overdue:
            self._is_overdue = False
            self._on_overdue(number)
            return
        else:
            self._must_exit |= number == signal.SIGTERM and previous == signal.SIG_DFL
            if not self.is_pending:
                self.is_pending = True
                self._start_timer(number)
        if callable(previous):
            previous(number, frame)

    def _on_overdue(self, number: int) -> None:
        if self.is_pending and self.is_deferred:
            self._start_timer(number)
        elif self.is_pending:
            self.is_pending = False
            self.exit_if_asked()  # The last commit is written on the way out.
            self._write_last_commit()

    def _start_timer(self, number: int) -> None:
        def interrupt_main_thread() -> None:
            self._is_overdue = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)

        self._timer = threading.Timer(_WAIT_FOR_COMMIT_SECONDS, interrupt_main_thread)
        self._timer.start()

    def _cancel_timer(self) -> None:
        if (timer := self._timer) is not None:
            timer.cancel()
            timer.join()
