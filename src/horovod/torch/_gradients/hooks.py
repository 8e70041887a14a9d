"""Autograd's hooks: attaching them to a parameter, and noticing the end of a backward pass.

[Note: Hooks without Python]
A Python function for each gradient would cost a model of many small tensors a tenth of its step. But a hook must run
Python now and then: at the first gradient of a pass, and for a gradient that is in flight. So each hook is an object
with two classes. In one, `__call__` is a method of a built-in container, which runs no Python frame. In the other it
is a Python function. Assigning to `__class__` switches between the two, far faster than attaching a hook would.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from horovod import _torch_private
from horovod._core import uncompiled
from horovod._errors import ArgumentError
from horovod._torch_private import after_backward, current_autograd_node, current_graph_task
from horovod.torch._gradients.state import ParameterState

_HIDES_COMPILED_PASSES = torch.__version__ < "2.5"
_guard_of = operator.attrgetter("guard")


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


def add(state: ParameterState, key: Hashable, hook: Callable[[torch.Tensor], object]) -> None:
    """Call `hook` each time that autograd has added to the gradient, unless the parameter can have none."""
    parameter = state.parameter()
    is_tracked = key == "after" or "after" in state.hooks
    if parameter is None or not is_tracked or key in state.hooks:
        return
    if parameter.dtype.is_floating_point or parameter.dtype.is_complex:
        with _accepting_hooks(parameter):
            state.hooks[key] = parameter.register_post_accumulate_grad_hook(hook)


def remove(state: ParameterState, key: Hashable) -> None:
    if key in state.hooks:
        state.hooks.pop(key).remove()


def remove_all(state: ParameterState) -> None:
    state.guard = None
    for key in list(state.hooks):
        remove(state, key)


class Uncompiled:
    """A hook that compiled autograd calls as it is. It would otherwise trace the hook, and compile what that calls."""

    def __init__(self, function: Callable[[torch.Tensor], None]) -> None:
        self._function = function

    @torch.compiler.disable
    def __call__(self, parameter: torch.Tensor) -> None:
        self._function(parameter)


class _Guard:
    """A hook on a tensor, which autograd calls when it has computed a gradient. See [Note: Hooks without Python]."""

    __slots__ = ("guards", "state")
    __torch_unserializable__ = True  # Otherwise pickling the parameter would warn.
    guards: Guards
    state: ParameterState


class _DisarmedGuard(_Guard):
    __slots__ = ()
    __call__ = collections.deque[torch.Tensor](maxlen=0).append  # It does nothing.


class _ArmedGuard(_Guard):
    __slots__ = ()

    @torch.compiler.disable
    def __call__(self, _: torch.Tensor) -> None:
        """A hook on the tensor also runs in torch.autograd.grad(), where nothing is added.

        A hook on the AccumulateGrad node does not, but keeping that node would keep the parameter alive, with the shape
        and the stream of an earlier pass. So the first kind attaches the second, for one call.
        """
        if not self.guards.is_needed(self.state):
            return
        node = current_autograd_node()
        if node is None:  # Compiled autograd runs no nodes.
            self.guards.prepare(self.state)
            return

        def run_once(_: Any) -> None:
            handle.remove()
            self.guards.prepare(self.state)

        handle = node.register_prehook(run_once)


class Guards:
    """While a gradient's guard is armed, `prepare` runs just before autograd adds to it, whenever `is_needed`."""

    def __init__(self, is_needed: Callable[[ParameterState], bool], prepare: Callable[[ParameterState], None]) -> None:
        self.is_needed, self.prepare = is_needed, prepare

    def arm(self, states: Sequence[ParameterState]) -> None:
        if not all(map(_guard_of, states)):
            for state in states:
                self._attach(state)
        _set_class(states, _ArmedGuard)

    def disarm(self, states: Sequence[ParameterState]) -> None:
        if not _torch_private.is_in_compiled_autograd():
            _set_class(states, _DisarmedGuard)

    def _attach(self, state: ParameterState) -> None:
        if state.guard is None and "after" in state.hooks and state.parameter() is not None:
            state.guard = guard = _ArmedGuard()
            guard.guards, guard.state = self, state
            with _accepting_hooks(state.parameter()):
                state.hooks["before"] = state.parameter().register_hook(guard)


def _set_class(states: Sequence[ParameterState], kind: type[_Guard]) -> None:
    guards = filter(None, map(_guard_of, states))
    collections.deque(map(setattr, guards, itertools.repeat("__class__"), itertools.repeat(kind)), maxlen=0)


class _ListingHook(list[torch.Tensor]):
    """It lists each parameter to whose gradient autograd has added. See [Note: Hooks without Python]."""

    watcher: PassWatcher
    __call__: Any = list.append


class _WatchingHook(_ListingHook):
    @torch.compiler.disable
    def __call__(self, parameter: torch.Tensor) -> None:
        self.watcher.watch(parameter)
        self.append(parameter)


class PassWatcher:
    """Calls `on_end` when backward() is about to return.

    A reentrant checkpoint runs one graph task inside another, and only the end of the outermost one counts.
    """

    def __init__(self, on_start: Callable[[torch.Tensor | None], None], on_end: Callable[[], None]) -> None:
        """`on_start` is called at the first gradient of each graph task, with the parameter if that has one."""
        self._on_start, self._on_end = on_start, on_end
        self._lock = threading.Lock()  # autograd runs the hooks of each device on a thread of its own
        # The reference is weak because a task that raises never runs its callbacks, and only drops them.
        self.queued: weakref.ref[Any] | None = None
        self.hook: _ListingHook = _WatchingHook()  # One serves all parameters.
        self.hook.watcher = self

    def take_parameters(self) -> list[torch.Tensor]:
        """Return those that the hook has listed since the last call."""
        parameters = self.hook.copy()
        del self.hook[: len(parameters)]
        return parameters

    def watch(self, added_to: torch.Tensor | None = None) -> None:
        """Call from inside a pass. It does nothing if the end of this task is being watched already."""
        if _HIDES_COMPILED_PASSES and _torch_private.is_in_compiled_autograd():
            raise ArgumentError(
                "Compiled autograd in PyTorch 2.4 hides the end of a pass, so gradients could be used before they are "
                "reduced. Upgrade PyTorch, or turn compiled autograd off."
            )
        with self._lock:
            if self.queued is None and current_graph_task() >= 0:
                self._on_start(added_to)
                callback = self._task_ended  # a new object each time
                # Compiled autograd does not run a task's callbacks either. It drops them as backward() returns.
                is_compiled = _torch_private.is_in_compiled_autograd()
                on_drop = torch.compiler.disable(self._task_ended) if is_compiled else self.forget
                self.queued = weakref.ref(callback, on_drop)
                after_backward(callback)
                if not is_compiled:
                    self.hook.__class__ = _ListingHook

    def forget(self, _: object = None) -> None:
        self.queued, self.hook.__class__ = None, _WatchingHook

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
