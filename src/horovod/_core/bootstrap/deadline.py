"""The limit on every wait of init()."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from horovod._control.rpc import TICK_SECONDS

_log = logging.getLogger(__name__)
_REMINDER_SECONDS = 30


class StartDeadline:
    def __init__(
        self, seconds: float, call: str = "hvd.init()", setting: str = "--start-timeout or HOROVOD_START_TIMEOUT"
    ) -> None:
        self.seconds, self.call, self._setting = seconds, call, setting
        self._start, self._reminders = time.monotonic(), 0

    def check(self, describe: Callable[[], str | None], should_log: Callable[[], bool]) -> None:
        """Log a reminder now and then, and raise TimeoutError once the time is up.

        `describe` says what is being waited for, or returns None if the wait is about to end. `should_log` picks the
        one rank that logs.
        """
        waited = time.monotonic() - self._start
        if waited < min(self.seconds, (self._reminders + 1) * _REMINDER_SECONDS):
            return
        self._reminders += 1
        if (state := describe()) is None:
            return
        if waited >= self.seconds:
            raise TimeoutError(
                f"{self.call} timed out after {self.seconds:g} s: {state}. Check that every rank calls "
                f"{self.call}, or allow more time with {self._setting}."
            )
        if should_log():
            _log.warning("%s has waited %.0f s: %s.", self.call, waited, state)

    def pause(self, state: str, should_log: bool) -> None:
        self.check(lambda: state, lambda: should_log)
        time.sleep(TICK_SECONDS)
