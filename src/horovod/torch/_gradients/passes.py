"""Noticing when a backward pass, as the user sees it, has ended."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from horovod._torch_private import after_backward, current_autograd_node, current_graph_task


class PassWatcher:
    """A reentrant checkpoint runs a graph task inside another. Only the end of the outermost one counts."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._lock = threading.Lock()
        # Weakly, because a task that raises never runs its callbacks, and only drops them.
        self.queued: weakref.ref[Any] | None = None

    def watch(self) -> None:
        """Call from inside a pass, whenever nothing is `queued`."""
        with self._lock:  # autograd runs the hooks of each device on a thread of its own
            if self.queued is None and current_graph_task() >= 0:
                callback = self._task_ended  # a new object each time
                self.queued = weakref.ref(callback, self.forget)
                after_backward(callback)

    def forget(self, _: object = None) -> None:
        self.queued = None

    def _task_ended(self) -> None:
        self.forget()
        if (node := current_autograd_node()) is None:
            self._on_end()
            return

        def resume_watching(_: Any) -> None:
            for hook in hooks:
                hook.remove()
            self.watch()

        hooks = [later.register_prehook(resume_watching) for later, _ in node.next_functions if later is not None]
