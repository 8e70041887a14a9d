"""Float32 copies of an optimizer's half-precision parameters."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from horovod._control import grouped
from horovod._errors import ArgumentError
from horovod._torch_private import foreach_clone, foreach_copy, version_of
from horovod.torch._optimizer import parameters_of
from horovod.torch.amp._scaling import Flags, multiply

STATE_KEY = "amp_master_weights"
_BATCH_ELEMENTS = 2**25
_HALF_DTYPES = (torch.float16, torch.bfloat16)


class Master:
    """One parameter's float32 copy, and the tensor versions that show what a script has edited."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.weight = parameter.detach().to(torch.float32, copy=True).requires_grad_()
        self.strides = self.weight.stride()
        self.weight_version = version_of(self.weight)
        # A weak reference to the model's gradient from which the master's gradient was copied.
        self._source: Callable[[], Tensor | None] = lambda: None
        self._source_version = self.gradient_version = -1

    def record_gradient_versions(self) -> None:
        if (gradient := self.parameter.grad) is not None and self.weight.grad is not None:
            self._source, self._source_version = weakref.ref(gradient), version_of(gradient)
            self.gradient_version = version_of(self.weight.grad)

    def has_current_gradient(self) -> bool:
        """Whether the model's gradient has not been edited, replaced or added to since it was copied."""
        gradient = self.parameter.grad
        return gradient is not None and gradient is self._source() and version_of(gradient) == self._source_version

    def drop_gradient(self) -> None:
        self.weight.grad, self._source = None, lambda: None


def set_weights(masters: Sequence[Master], values: Sequence[Tensor]) -> None:
    foreach_copy([master.weight.detach() for master in masters], values)
    for master in masters:
        master.weight_version = version_of(master.weight)


def copy_weights_to_model(masters: Sequence[Master]) -> None:
    foreach_copy([master.parameter.detach() for master in masters], [master.weight.detach() for master in masters])
    for master in masters:
        master.weight_version = version_of(master.weight)


def copy_gradients_from_model(masters: Iterable[Master]) -> None:
    sources = {}
    for master in masters:
        master.weight.grad = None
        if master.parameter.grad is not None:
            sources[master] = master.parameter.grad.detach()
    copies = foreach_clone(list(sources.values()), [torch.float32] * len(sources))
    for master, gradient in zip(sources, copies, strict=True):
        master.weight.grad = gradient
        master.record_gradient_versions()


def refresh_gradients(masters: Iterable[Master]) -> None:
    copy_gradients_from_model(master for master in masters if not master.has_current_gradient())


def move_gradients_to_model(masters: Sequence[Master], scale: float) -> Flags:
    """Replace the model's gradients with the masters', scaled. Return whether there was an inf or a NaN."""
    refresh_gradients(masters)
    sources, targets = [], []
    for master in masters:
        source, target = master.weight.grad, master.parameter.grad
        master.drop_gradient()
        if source is not None and target is not None:
            sources.append(source.detach())
            targets.append(target)
            # The gradient tracker must see that the script edited it.
            if version_of(source) != master.gradient_version:
                torch.autograd.graph.increment_version(target)
    flags = multiply(sources, scale)
    for target, values in zip(targets, foreach_clone(sources, [target.dtype for target in targets]), strict=True):
        target.data = values
    return flags


def _flattened(masters: Sequence[Master], tensors: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Copy one tensor for each master into a flat buffer. Return the buffer and each tensor's view of it."""
    flat, views, offset = tensors[0].new_empty(sum(tensor.numel() for tensor in tensors), dtype=dtype), [], 0
    for master, tensor in zip(masters, tensors, strict=True):
        views.append(flat.as_strided(tensor.shape, master.strides, offset))
        offset += tensor.numel()
    foreach_copy(views, [tensor.detach() for tensor in tensors])
    return flat, views


def _batches(masters: Iterable[Master]) -> Iterator[list[Master]]:
    """Group masters by their parameter's device and dtype, in batches that keep the flat buffers small."""
    kinds = grouped(((master.parameter.device, master.parameter.dtype), master) for master in masters)
    for kind in kinds.values():
        start = size = 0
        for end, master in enumerate(kind, 1):
            size += master.weight.numel()
            if size >= _BATCH_ELEMENTS or end == len(kind):
                yield kind[start:end]
                start, size = end, 0


class Masters:
    """An optimizer's master weights.

    They stay out of param_groups, so that schedulers, the gradient tracker and scripts see the model's own parameters.
    """

    def __init__(self, optimizer: Any, is_enabled: bool) -> None:
        """Call this before the model is cast, so that no precision is lost."""
        self._is_enabled = is_enabled
        floats = [parameter for parameter in parameters_of(optimizer) if is_enabled and parameter.is_floating_point()]
        self._masters = {parameter: Master(parameter) for parameter in floats}
        self.may_differ = is_enabled  # Ranks with equal half-precision weights may still have unequal masters.
        self._overwritten: dict[torch.device, Tensor] = {}

    def of(self, optimizer: Any) -> dict[Tensor, Master]:
        if self._is_enabled:
            halves = [parameter for parameter in parameters_of(optimizer) if parameter.dtype in _HALF_DTYPES]
            self._masters = {half: self._masters.get(half) or Master(half) for half in halves}
        return self._masters

    def compare_with_model(self, optimizer: Any, update: bool) -> None:
        """Record on the device whether any weight in the model was overwritten. `update` copies those to the masters.

        Values are compared, because a broadcast or a write through `.data` does not change a tensor's version.
        """
        masters = self.of(optimizer).values()
        # An edit through amp.master_params() takes precedence over the model's value.
        copy_weights_to_model([master for master in masters if version_of(master.weight) != master.weight_version])
        for batch in _batches(masters):
            dtype = batch[0].parameter.dtype
            actual, _ = _flattened(batch, [master.parameter for master in batch], dtype)
            expected, views = _flattened(batch, [master.weight for master in batch], torch.float32 if update else dtype)
            differs = actual != expected.to(dtype)
            self._overwritten[actual.device] = differs.any() | self._overwritten.get(actual.device, False)
            if update:
                torch.where(differs, actual, expected, out=expected)
                set_weights(batch, views)

    def take_overwritten(self) -> Flags:
        """Return whether compare_with_model() has found an overwritten weight since the last call of this method."""
        flags, self._overwritten = self._overwritten, {}
        return [flag.float().view(1) for flag in flags.values()]

    def follow_model(self, optimizer: Any) -> None:
        """Copy any overwritten weights to the masters, without a read of the device."""
        self.compare_with_model(optimizer, update=True)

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
        with self.swapped_in(optimizer):  # Otherwise PyTorch would cast the state to half precision.
            load(state_dict)
        set_weights(
            [master for master, _ in pairs], [weight.detach().to(master.weight.device) for master, weight in pairs]
        )
        self.may_differ = True

    def _numbered(self, optimizer: Any) -> dict[int, Master]:
        masters = self.of(optimizer)
        return {at: masters[parameter] for at, parameter in enumerate(parameters_of(optimizer)) if parameter in masters}


def _swap(optimizer: Any, replacements: dict[Tensor, Tensor]) -> None:
    if replacements:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(parameter, parameter) for parameter in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
