"""Autograd's hooks: attaching them to a parameter, and noticing the end of a backward pass."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from horovod import _torch_private
from horovod._core import uncompiled
from horovod._torch_private import after_backward, current_autograd_node, current_graph_task


@contextlib.contextmanager
def _accepting_hooks(parameter: torch.Tensor) -> Iterator[None]:
    """A frozen or lazy parameter refuses hooks, though it may be trained later."""
    with _torch_private.without_subclass_overrides():
        is_frozen = not parameter.requires_grad
        parameter.requires_grad_(True)
        try:
            yield
        finally:
            parameter.requires_grad_(not is_frozen)


def after_accumulating(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> Any:
    """Call `hook` each time that autograd has added to the gradient. Returns a handle that can remove it."""
    with _accepting_hooks(parameter):
        return parameter.register_post_accumulate_grad_hook(hook)


def before_accumulating(parameter: torch.Tensor, is_needed: Callable[[], bool], hook: Callable[[], None]) -> Any:
    """Call `hook` just before autograd adds to the gradient, whenever `is_needed`. Returns a handle.

    A hook on the tensor also runs in torch.autograd.grad(), where nothing is added. A hook on the AccumulateGrad node
    does not, but keeping that node would keep the parameter alive, with the shape and the stream of an earlier pass.
    So the first kind attaches the second, for one call.
    """

    @torch.compiler.disable
    def attach(_: torch.Tensor) -> None:
        if not is_needed():
            return
        if (node := current_autograd_node()) is None:  # compiled autograd runs no nodes
            hook()
            return

        def run_once(_: Any) -> None:
            handle.remove()
            hook()

        handle = node.register_prehook(run_once)

    with _accepting_hooks(parameter):
        return parameter.register_hook(torch.utils.hooks.unserializable_hook(attach))


@functools.cache
def wrap_swap_tensors(around: Callable[[torch.Tensor], contextlib.AbstractContextManager[None]]) -> None:
    """Run torch.utils.swap_tensors inside `around` for each of its tensors.

    Modules use it to convert and load parameters when PyTorch's swap setting is on. It refuses a tensor that has a
    weak reference, drops the tensor's hooks, and offers no hook of its own.
    """
    swap = torch.utils.swap_tensors

    @functools.wraps(swap)
    def swap_tensors(t1: torch.Tensor, t2: torch.Tensor) -> None:
        with around(t1), around(t2):
            swap(t1, t2)

    torch.utils.swap_tensors = swap_tensors


class PassWatcher:
    """Calls `on_end` when backward() is about to return.

    A reentrant checkpoint runs one graph task inside another, and only the end of the outermost one counts.
    """

    def __init__(self, on_start: Callable[[], object], on_end: Callable[[], None]) -> None:
        """`on_start` is called at the first gradient of each graph task."""
        self._on_start, self._on_end = on_start, on_end
        self._lock = threading.Lock()  # autograd runs the hooks of each device on a thread of its own
        # The reference is weak because a task that raises never runs its callbacks, and only drops them.
        self.queued: weakref.ref[Any] | None = None

    def watch(self) -> None:
        """Call from inside a pass, whenever nothing is `queued`."""
        with self._lock:
            if self.queued is None and current_graph_task() >= 0:
                self._on_start()
                callback = self._task_ended  # a new object each time
                # Compiled autograd does not run a task's callbacks either. It drops them as backward() returns.
                is_compiled = _torch_private.is_in_compiled_autograd()
                on_drop = torch.compiler.disable(self._task_ended) if is_compiled else self.forget
                self.queued = weakref.ref(callback, on_drop)
                after_backward(callback)

    def forget(self, _: object = None) -> None:
        self.queued = None

    @uncompiled
    def _task_ended(self, _: object = None) -> None:
        self.forget()
        if (node := current_autograd_node()) is None:
            self._on_end()
            return

        def resume_watching(_: Any) -> None:
            for hook in hooks:
                hook.remove()
            self.watch()

        hooks = [later.register_prehook(resume_watching) for later, _ in node.next_functions if later is not None]
