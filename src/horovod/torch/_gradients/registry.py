"""Which optimizer holds each parameter, under which number, and for how long the parameter is hooked."""

from __future__ import annotations

import contextlib
import itertools
import operator
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from horovod._torch_private import forget_hooks, use_count_of
from horovod.torch._gradients import early_edits, hooks
from horovod.torch._gradients.plan import Form
from horovod.torch._gradients.state import ParameterState, ReduceOptions, TrackedOptimizer

_registries: weakref.WeakSet[ParameterRegistry] = weakref.WeakSet()


class ParameterRegistry:
    """Has each parameter of a process set once, however many optimizers hold it, and keeps none of them alive.

    Parameters are numbered in the order of their first wrap, since names collide between models. A parameter keeps
    its number while it lives, so that the moment at which a rank frees an optimizer makes no difference.
    """

    def __init__(self, hook: Callable[[torch.Tensor], None], arm: Callable[[Sequence[ParameterState]], None]) -> None:
        """`hook` runs after autograd adds to a gradient. `arm` arms the guards that run before."""
        self._hook, self._arm = hook, arm
        self.hook_version = 0  # It grows whenever a parameter gains or loses its hooks.
        self.by_id: dict[int, ParameterState] = {}
        self.by_number: dict[int, ParameterState] = {}
        self._numbers = itertools.count()
        self._freed: list[ParameterState] = []  # of the parameters that were freed since this rank's last step
        self._placeholders: list[torch.Tensor] = []
        self.optimizers: list[TrackedOptimizer] = []  # the live ones, oldest first
        self.handovers = 0  # counts the parameters that an optimizer has lost to another
        self.has_new_layout = False  # a parameter has changed hands since the ranks last reduced together
        self.history_starts_at = 0  # the ranks may have seen different reductions before this time
        _registries.add(self)

    def add_optimizer(self, options: ReduceOptions, lifetime: object) -> TrackedOptimizer:
        """Start tracking an optimizer. Its hooks are removed when `lifetime` is freed."""
        self.optimizers.append(optimizer := TrackedOptimizer(options, cleared_at=self.history_starts_at))
        weakref.finalize(lifetime, self._remove_optimizer, optimizer).atexit = False
        return optimizer

    def _remove_optimizer(self, optimizer: TrackedOptimizer) -> None:
        self.optimizers.remove(optimizer)
        self._release(optimizer, optimizer.states)

    def _release(self, optimizer: TrackedOptimizer, states: Iterable[ParameterState]) -> None:
        """Hand parameters to the newest other optimizer that holds them, or else remove their hooks."""
        heirs = {state: other for other in self.optimizers.copy() if other is not optimizer for state in other.states}
        for state in [state for state in states if state.optimizer is optimizer and state.hooks]:
            if state in heirs:
                state.hand_over(heirs[state])
                self.has_new_layout = True
            else:
                self.remove_hooks(state)

    def adopt(
        self, optimizer: TrackedOptimizer, named: Sequence[tuple[str, torch.Tensor]], is_copy: bool = False
    ) -> None:
        """Make these the optimizer's parameters. It never communicates.

        A copy's parameters are numbered only when it is first used, since one rank alone may have made it.
        """
        stop_tracking([parameter for _, parameter in named], but_for=self)
        states = {self._state_of(parameter, name, optimizer): None for name, parameter in named}
        self._release(optimizer, [state for state in optimizer.states if state not in states])
        optimizer.states = list(states)
        for state in states:
            if state.optimizer is not optimizer:
                state.hand_over(optimizer)
                self.has_new_layout = True
                self.handovers += 1
            self._add_hook(state)
        optimizer.is_numbered = False
        if not is_copy:
            self.number(optimizer)

    def adopt_without_hooks(
        self, optimizer: TrackedOptimizer, named: Sequence[tuple[str, torch.Tensor]], is_copy: bool
    ) -> None:
        """Only number the parameters, for an optimizer whose gradients stay local."""
        optimizer.states = list({self._state_of(parameter, name, optimizer): None for name, parameter in named})
        optimizer.is_numbered = False
        if not is_copy:
            self.number(optimizer)

    def number(self, optimizer: TrackedOptimizer) -> None:
        for state in optimizer.states:
            if state.number < 0:
                state.number = next(self._numbers)
                self.by_number[state.number] = state
        optimizer.states.sort(key=lambda state: state.number)
        optimizer.is_numbered = True

    def _state_of(self, parameter: torch.Tensor, name: str, optimizer: TrackedOptimizer) -> ParameterState:
        if id(parameter) not in self.by_id:
            self.by_id[id(parameter)] = ParameterState(name, optimizer)
            self._refer_to(parameter)
        return self.by_id[id(parameter)]

    def _refer_to(self, parameter: torch.Tensor) -> None:
        key = id(parameter)
        self.by_id[key].parameter = weakref.ref(parameter, lambda _: self._note_freed(self.by_id.pop(key)))

    def _note_freed(self, state: ParameterState) -> None:
        if self.by_number.pop(state.number, None) is not None:
            self._freed.append(state)

    def replace_freed(self, forms: Mapping[int, Form]) -> None:
        """Give freed parameters placeholders, since a rank may drop its model and then shadow others in join()."""
        while self._freed:
            if (state := self._freed.pop()).number in forms:
                shape, dtype, device = forms[state.number]
                self._placeholders.append(placeholder := torch.empty(shape, dtype=dtype, device=device))
                self.by_id[id(placeholder)] = self.by_number[state.number] = state
                self._refer_to(placeholder)

    def forget_freed(self) -> None:
        self._placeholders.clear()
        self._freed.clear()

    def parameters(self) -> Iterator[torch.Tensor | None]:
        return map(operator.methodcaller("parameter"), list(self.by_number.values()))

    def _add_hook(self, state: ParameterState) -> None:
        if "after" not in state.hooks:
            hooks.add(state, "after", self._hook)
            self.hook_version += 1
            if state.local_scale != 1:
                self._arm([state])

    def remove_hooks(self, state: ParameterState) -> None:
        self.hook_version += bool(state.hooks)
        hooks.remove_all(state)

    @contextlib.contextmanager
    def letting_go_of(self, tensor: torch.Tensor) -> Iterator[None]:
        """Hold no reference to a parameter or a gradient while its contents are swapped, and hook it again after."""
        state = self.by_id.get(id(tensor))
        holders = [] if state else [known for known in list(self.by_id.values()) if known.reduced() is tensor]
        was_hooked = state is not None and bool(state.hooks)
        if state is not None:
            self.remove_hooks(state)
            state.parameter = lambda: None
        for holder in holders:
            holder.follow(None)
        # A Gloo thread needs the GIL to release a gradient that it has just reduced, so sleep until it has.
        deadline = time.monotonic() + 1
        while holders and use_count_of(tensor) > 1 and time.monotonic() < deadline:
            time.sleep(0.001)
        try:
            yield
        finally:
            for holder in holders:
                holder.follow(tensor)
            if state is not None:
                self._refer_to(tensor)
            if state is not None and was_hooked:
                forget_hooks(tensor)
                self._add_hook(state)


def stop_tracking(parameters: Sequence[torch.Tensor], but_for: ParameterRegistry | None = None) -> None:
    """Remove the hooks of earlier wraps, whose optimizers put them back if they are used again."""
    for registry in [registry for registry in _registries if registry is not but_for]:
        for state in filter(None, map(registry.by_id.get, map(id, parameters))):
            registry.handovers += bool(state.hooks)
            registry.remove_hooks(state)


@contextlib.contextmanager
def while_swapping(tensor: torch.Tensor) -> Iterator[None]:
    if weakref.getweakrefcount(tensor):
        early_edits.drop_references()
    with contextlib.ExitStack() as stack:
        if weakref.getweakrefcount(tensor):
            for registry in list(_registries):
                stack.enter_context(registry.letting_go_of(tensor))
        yield
