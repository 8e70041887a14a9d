"""Casting models, their inputs and outputs, and the arguments of single functions."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from horovod._core import ACCELERATOR, accelerator
from horovod._torch_private import BatchNorm, map_leaves
from horovod.torch.amp._levels import Level

Function = Callable[..., Any]


def cast_model(model: nn.Module, level: Level, outputs: torch.dtype | None) -> None:
    if (dtype := level.cast_model_type) is not None:
        for module in model.modules():
            if not (level.keep_batchnorm_fp32 and isinstance(module, BatchNorm)):
                _cast_own_tensors(module, dtype)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
    # deepcopy() rebinds a partial but not a closure, so with a partial a copy of the model uses its own weights.
    forward = functools.partial(_forward, model.forward, dtype, level.patch_torch_functions, outputs or torch.float32)
    model.forward = functools.update_wrapper(forward, model.forward)


def _cast_own_tensors(module: nn.Module, dtype: torch.dtype) -> None:
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
            if tensor.grad is not None:
                tensor.grad.data = tensor.grad.data.to(dtype)


def _forward(
    forward: Function, inputs: torch.dtype | None, autocast: bool, outputs: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    if inputs is not None:
        args, kwargs = _cast((args, kwargs), inputs)
    with _autocast(True) if autocast else contextlib.nullcontext():
        return _cast(forward(*args, **kwargs), outputs)


_forward.__module__ = "horovod.torch.amp"  # pickled models refer to this function, so they must store a public path


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda value: value.to(dtype) if _is_float(value) else value, values)


def _device_types() -> list[str]:
    return ["cpu", ACCELERATOR] if accelerator.is_available() else ["cpu"]


@contextlib.contextmanager
def _autocast(enabled: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device_type in _device_types():
            stack.enter_context(torch.autocast(device_type, torch.float16, enabled))
        yield


def disable_casts() -> contextlib.AbstractContextManager[None]:
    """A context, for use inside a model's forward(), in which O1 casts nothing."""
    return _autocast(False)


def _casting(function: Function, choose: Callable[[list[torch.dtype]], torch.dtype]) -> Function:
    @functools.wraps(function)
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(torch.is_autocast_enabled, _device_types())):
            return function(*args, **kwargs)
        leaves: list[Any] = []
        map_leaves(leaves.append, (args, kwargs))
        args, kwargs = _cast((args, kwargs), choose([leaf.dtype for leaf in leaves if _is_float(leaf)]))
        with disable_casts():
            return function(*args, **kwargs)

    return cast_and_call


def half_function(fn: Function) -> Function:
    """Wrap `fn` so that it runs in float16 whenever autocast is on, as it is under O1."""
    return _casting(fn, lambda _: torch.float16)


def float_function(fn: Function) -> Function:
    """Wrap `fn` so that it runs in float32 whenever autocast is on, as it is under O1."""
    return _casting(fn, lambda _: torch.float32)


def promote_function(fn: Function) -> Function:
    """Wrap `fn` so that it runs in its arguments' widest floating type whenever autocast is on, as it is under O1."""
    return _casting(fn, lambda dtypes: functools.reduce(torch.promote_types, dtypes, torch.bool))


def register_half_function(module: Any, name: str) -> None:
    """Apply half_function to a module's attribute."""
    setattr(module, name, half_function(getattr(module, name)))


def register_float_function(module: Any, name: str) -> None:
    """Apply float_function to a module's attribute."""
    setattr(module, name, float_function(getattr(module, name)))


def register_promote_function(module: Any, name: str) -> None:
    """Apply promote_function to a module's attribute."""
    setattr(module, name, promote_function(getattr(module, name)))
