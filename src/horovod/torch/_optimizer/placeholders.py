"""The zero gradients that Horovod's broadcast_optimizer_state leaves on a fresh optimizer.

Scripts read them, so they exist. But plain PyTorch skips a parameter without a gradient, and keeps a sparse
gradient sparse, so each goes away again before it can count.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from horovod._torch_private import checkpoint_state_initializer
from horovod.torch._optimizer.arguments import parameters_of
from horovod.torch._optimizer.wrappers import inner_optimizers, takes_hooks

_removers: weakref.WeakKeyDictionary[Any, list[Callable[..., None]]] = weakref.WeakKeyDictionary()


def add_placeholders(optimizer: torch.optim.Optimizer) -> None:
    bare = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad and parameter.grad is None]
    removers = list(map(_add_placeholder, bare))
    # A wrapper may take no hooks. The zeros then go when an optimizer inside it steps.
    for holder in (optimizer, *inner_optimizers(optimizer)):
        if holder not in _removers and takes_hooks(holder):
            holder.register_step_pre_hook(lambda stepped, *_: drop_placeholders(stepped))
            if holder is optimizer:
                holder.register_state_dict_pre_hook(_make_state_for_checkpoint)
        _removers.setdefault(holder, []).extend(removers)


def _make_state_for_checkpoint(optimizer: torch.optim.Optimizer) -> None:
    """torch.distributed.checkpoint loads only into state that exists. It makes some first, unless it sees gradients."""
    if _removers.get(optimizer) and not optimizer.state and (make_state := checkpoint_state_initializer()):
        drop_placeholders(optimizer)
        make_state(optimizer)


def _add_placeholder(parameter: torch.Tensor) -> Callable[..., None]:
    parameter.grad = torch.zeros_like(parameter)
    reference, zeros = weakref.ref(parameter), weakref.ref(parameter.grad)

    def remove(*_: Any) -> None:
        hook.remove()
        held = reference()
        if held is not None and held.grad is not None and held.grad is zeros() and not held.grad.any():
            held.grad = None
        removed.append(True)

    removed: list[bool] = []
    hook = parameter.register_hook(remove)
    return lambda: None if removed else remove()


def drop_placeholders(optimizer: Any) -> None:
    removers = _removers.get(optimizer) if _removers else None
    while removers:
        removers.pop()()
