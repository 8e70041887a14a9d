"""The event loop of the coordinator, the supervisor and the agent.

It is built on `selectors` and not on asyncio. A supervisor runs on its caller's thread, where a notebook or a Ray actor
may already be running an asyncio loop, and asyncio allows only one for each thread.
"""

from __future__ import annotations

import contextlib
import heapq
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from horovod._control.open_files import allow_open_files

T = TypeVar("T")
Callback = Callable[[], object]

_LONGEST_WAIT_SECONDS = 3600.0  # a selector cannot wait for an infinite time


class Timer:
    def __init__(self, due: float, callback: Callback) -> None:
        self.due, self.callback = due, callback

    def __lt__(self, other: Timer) -> bool:
        return self.due < other.due

    def cancel(self) -> None:
        self.callback = lambda: None


class EventLoop:
    """Runs callbacks on one thread, so that the state they share needs no lock."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()  # each key's data is the callback for that file
        self._queued: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._timers: list[Timer] = []
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.add_reader(self._wake_reader, lambda: self._wake_reader.recv(4096))

    def add_reader(self, file: int | socket.socket, callback: Callback) -> None:
        # The coordinator and the agents watch a socket or pipes for each worker, so their needs show here.
        allow_open_files(self.selector.register(file, selectors.EVENT_READ, callback).fd)

    def remove_reader(self, file: int | socket.socket) -> None:
        self.selector.unregister(file)

    def call_soon(self, callback: Callback) -> None:
        """Queue a callback. This is safe from any thread, and from a signal handler."""
        self._queued.put(callback)
        with contextlib.suppress(OSError):  # The loop is closed, or has many wake-ups pending already.
            self._wake_writer.send(b"!")

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        """Schedule a callback from the loop's own thread. With `math.inf` it never runs."""
        timer = Timer(time.monotonic() + seconds, callback)
        heapq.heappush(self._timers, timer)
        return timer

    def call_and_wait(self, function: Callable[[], T]) -> T:
        """Run a function on the loop's thread, and return its result. Call it from another thread, before close()."""
        from concurrent.futures import Future  # The agent never needs it, and starts faster without.

        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

        self.call_soon(run)
        return future.result()

    def run_once(self, timeout: float | None = None) -> None:
        """Wait for work, serve the readable files, and then run one queued callback or one timer.

        Queued callbacks come before timers, because a callback may deliver the answer that a timer would give up on.
        An error in a callback is raised to the caller, and leaves the loop usable.
        """
        wait = _LONGEST_WAIT_SECONDS if timeout is None else timeout
        if self._timers:
            wait = min(wait, self._timers[0].due - time.monotonic())
        for key, _ in self.selector.select(wait if self._queued.empty() else 0):
            key.data()
        if not self._queued.empty():
            self._queued.get()()
        elif self._timers and self._timers[0].due <= time.monotonic():
            heapq.heappop(self._timers).callback()

    def start_thread(self, name: str, step: Callback | None = None) -> None:
        """Call `step`, or else run_once(), repeatedly on a daemon thread until stop()."""

        def run() -> None:
            while not self._is_stopped:
                (step or self.run_once)()

        self._thread = threading.Thread(target=run, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the loop's thread, if it has one, after the callbacks that are already queued."""
        if self._thread:
            self.call_soon(lambda: setattr(self, "_is_stopped", True))
            self._thread.join()

    def close(self) -> None:
        self.stop()
        for resource in (self.selector, self._wake_reader, self._wake_writer):
            resource.close()
