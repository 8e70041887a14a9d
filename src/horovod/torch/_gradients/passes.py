"""Noticing when a backward pass, as the user sees it, has ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from horovod._torch_private import after_backward, current_autograd_node, current_graph_task


class PassWatcher:
    """A reentrant checkpoint runs a graph task inside another. Only the end of the outermost one counts."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        # By task, and not one flag, because a task that raises never runs its callbacks.
        self._watched: set[int] = set()
        self.task: int | None = None

    def watch(self) -> None:
        """Call from inside a pass, whenever the current graph task is not `task`."""
        self.task = task = current_graph_task()
        if task not in self._watched and task >= 0:
            self._watched.add(task)
            after_backward(self._task_ended)

    def forget(self) -> None:
        self._watched.clear()
        self.task = None

    def _task_ended(self) -> None:
        if (node := current_autograd_node()) is None:
            self.forget()
            self._on_end()
            return

        def resume_watching(_: Any) -> None:
            for hook in hooks:
                hook.remove()
            self.watch()

        hooks = [later.register_prehook(resume_watching) for later, _ in node.next_functions if later is not None]
