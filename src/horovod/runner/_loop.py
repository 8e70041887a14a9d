"""One queue of things to do, so that a supervisor takes every decision on one thread."""

from __future__ import annotations

import dataclasses
import heapq
import queue
import time
from collections.abc import Callable


@dataclasses.dataclass(order=True)
class Timer:
    at: float
    action: Callable[[], None] = dataclasses.field(compare=False)

    def cancel(self) -> None:
        self.action = lambda: None


class Loop:
    def __init__(self) -> None:
        self._actions: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._timers: list[Timer] = []

    def soon(self, action: Callable[[], None]) -> None:
        """Safe from any thread, and from a signal handler."""
        self._actions.put(action)

    def after(self, seconds: float, action: Callable[[], None]) -> Timer:
        """Only from the loop's own thread."""
        timer = Timer(time.monotonic() + seconds, action)
        heapq.heappush(self._timers, timer)
        return timer

    def next_action(self) -> Callable[[], None]:
        """News comes before timers, since it may be what a timer gives up on."""
        while True:
            wait = max(0.0, self._timers[0].at - time.monotonic()) if self._timers else None
            try:
                return self._actions.get(timeout=wait if wait is None else min(wait, 3600))
            except queue.Empty:
                if self._timers[0].at <= time.monotonic():
                    return heapq.heappop(self._timers).action
