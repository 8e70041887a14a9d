"""The signals that a launcher receives for its job."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from horovod.runner._agent import WARNING_SIGNALS

_ROUND_SECONDS = 5.0


@contextlib.contextmanager
def signals_sent_to(receiver: Callable[[int], None]) -> Iterator[None]:
    """Pass the signals that stop or warn a job to `receiver`. Python allows that only on the main thread."""
    numbers = [signal.SIGINT, signal.SIGTERM, *WARNING_SIGNALS]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks for the job to outlive its terminal.
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.getsignal(number) for number in numbers}

    def handle(number: int, frame: FrameType | None) -> None:
        receiver(number)
        # The caller of horovod.run may have a use of its own for a warning.
        if number in WARNING_SIGNALS and callable(earlier := previous[signal.Signals(number)]):
            earlier(number, frame)

    for number in numbers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def outlive_warnings() -> None:
    """Keep a warning from ending this process while it has no workers. Unlike SIG_IGN, children do not inherit this."""
    for number in WARNING_SIGNALS:
        signal.signal(number, lambda *_: None)


class WarningRounds:
    """Tells a new warning from the same one at another host's launcher, since a scheduler signals all of them."""

    def __init__(self) -> None:
        self._rounds: dict[int, tuple[float, set[object]]] = {}

    def is_new(self, number: int, source: object, now: float) -> bool:
        began, sources = self._rounds.get(number, (-math.inf, set()))
        if source in sources or now - began > _ROUND_SECONDS:
            self._rounds[number] = now, {source}
            return True
        sources.add(source)
        return False
