"""Starting the threads of a worker, so that each has ended before Python does.

[Note: Threads at exit]
Once Python is shutting down, it ends any other thread that asks for the GIL. If that thread is inside PyTorch, the
process aborts with "terminate called without an active exception". Freeing a tensor is enough, since PyTorch releases
the GIL for it, and a garbage collection can do that on any thread. So these threads are stopped and joined at exit.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable

_JOIN_SECONDS = 5.0
_running: dict[threading.Thread, Callable[[], object]] = {}


def start_thread(
    name: str, target: Callable[[], object], stop: Callable[[], object] = lambda: None, is_daemon: bool = True
) -> None:
    """Run `target` on a new thread. `stop` is called at exit, and must make it return."""

    def run() -> None:
        try:
            target()
        finally:
            _running.pop(thread, None)  # A child that this thread has forked has an empty table.

    thread = threading.Thread(target=run, name=name, daemon=is_daemon)
    _running[thread] = stop
    try:
        thread.start()
    except RuntimeError:
        del _running[thread]
        raise


@atexit.register  # This is registered at import, so that it runs after the worker has left its job.
def _join_threads() -> None:
    running, deadline = _running.copy(), time.monotonic() + _JOIN_SECONDS
    for stop in running.values():
        stop()
    for thread in filter(threading.Thread.is_alive, running):
        thread.join(max(0.0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_running.clear)
