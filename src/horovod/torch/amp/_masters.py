"""Float32 copies of an optimizer's half-precision parameters."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from horovod._errors import ArgumentError
from horovod._torch_private import version_of
from horovod.torch._optimizer_options import parameters_of
from horovod.torch.amp._scaling import multiply

STATE_KEY = "amp_master_weights"


class Master:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.weight = parameter.detach().to(torch.float32, copy=True).requires_grad_()
        self._weight_version = version_of(self.weight)
        self._origin: Callable[[], Tensor | None] = lambda: None  # the gradient that the master's was taken from
        self._origin_version = self._gradient_version = -1

    def set_weight(self, values: Tensor) -> None:
        self.weight.detach().copy_(values)
        self._weight_version = version_of(self.weight)

    def publish(self) -> None:
        self.parameter.detach().copy_(self.weight.detach())
        self._weight_version = version_of(self.weight)

    def follow_model(self) -> bool:
        """Take over any weights that were overwritten. Values are compared, as a broadcast leaves no other mark."""
        if version_of(self.weight) != self._weight_version:  # edited through master_params()
            self.publish()
        weight, parameter = self.weight.detach(), self.parameter.detach()
        if torch.equal(rounded := weight.to(parameter.dtype), parameter):
            return False
        self.set_weight(torch.where(rounded == parameter, weight, parameter))
        return True

    def widen_gradient(self) -> None:
        gradient = self.parameter.grad
        self.weight.grad = None if gradient is None else gradient.detach().float()

    def note_gradients(self) -> None:
        if (gradient := self.parameter.grad) is not None and self.weight.grad is not None:
            self._origin, self._origin_version = weakref.ref(gradient), version_of(gradient)
            self._gradient_version = version_of(self.weight.grad)

    def _is_current(self) -> bool:
        """The model's gradient is a rounding of the master's, until someone edits, replaces or adds to it."""
        gradient = self.parameter.grad
        return gradient is not None and gradient is self._origin() and version_of(gradient) == self._origin_version

    def follow_gradient(self) -> None:
        if not self._is_current():
            self.widen_gradient()
            self.note_gradients()

    def return_gradient(self, scale: float) -> bool:
        """Move the master's gradient into the model's, scaled. Returns whether it was finite."""
        self.follow_gradient()
        wide, narrow = self.weight.grad, self.parameter.grad
        self.drop_gradient()
        if wide is None or narrow is None:
            return True
        was_edited = version_of(wide) != self._gradient_version
        is_finite = multiply([wide], scale)
        narrow.data = wide.to(narrow.dtype)
        if was_edited:
            torch.autograd.graph.increment_version(narrow)
        return is_finite

    def drop_gradient(self) -> None:
        self.weight.grad, self._origin = None, lambda: None


class Masters:
    """They stay out of param_groups, so that schedulers, the reducer and scripts see the model's own parameters."""

    def __init__(self, optimizer: Any, is_enabled: bool) -> None:
        """Call before the model is cast, so that no bits are lost."""
        self._is_enabled = is_enabled
        floats = [each for each in parameters_of(optimizer) if is_enabled and each.is_floating_point()]
        self._masters = {parameter: Master(parameter) for parameter in floats}
        self.may_differ = is_enabled  # between ranks, in the bits that the model lacks

    def of(self, optimizer: Any) -> dict[Tensor, Master]:
        if self._is_enabled:
            halves = [each for each in parameters_of(optimizer) if each.dtype in (torch.float16, torch.bfloat16)]
            self._masters = {each: self._masters.get(each) or Master(each) for each in halves}
        return self._masters

    def follow_model(self, optimizer: Any) -> None:
        for master in self.of(optimizer).values():
            self.may_differ |= master.follow_model()

    @contextlib.contextmanager
    def swapped_in(self, optimizer: Any) -> Iterator[None]:
        weights = {parameter: master.weight for parameter, master in self.of(optimizer).items()}
        _swap(optimizer, weights)
        try:
            yield
        finally:
            _swap(optimizer, {weight: parameter for parameter, weight in weights.items()})

    def save(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self.follow_model(optimizer)
        saved[STATE_KEY] = {at: master.weight.detach() for at, master in self._numbered(optimizer).items()}

    def load(self, optimizer: Any, load: Callable[[Any], None], state_dict: dict[str, Any]) -> None:
        masters, weights = self._numbered(optimizer), state_dict.get(STATE_KEY, {})
        pairs = [(masters[at], weight) for at, weight in weights.items() if at in masters]
        for master, weight in pairs:
            if weight.shape != master.weight.shape:
                raise ArgumentError(
                    f"The checkpoint has a master weight of shape {list(weight.shape)} for a parameter of shape "
                    f"{list(master.weight.shape)}. It was saved from another model."
                )
        with self.swapped_in(optimizer):  # or the state would be cast to half precision
            load(state_dict)
        for master, weight in pairs:
            master.set_weight(weight)
        self.may_differ = True

    def _numbered(self, optimizer: Any) -> dict[int, Master]:
        masters = self.of(optimizer)
        return {at: masters[each] for at, each in enumerate(parameters_of(optimizer)) if each in masters}


def _swap(optimizer: Any, replacements: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups if replacements else ():
        group["params"][:] = [replacements.get(each, each) for each in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
