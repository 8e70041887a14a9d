"""Stepping large CPU tensors in blocks that fit in the cache.

An optimizer such as Adam makes several passes over one tensor before it turns to the next. Given views of short runs
in place of a large tensor, it computes the same bits, and only its first pass over each has to wait for main memory.

This serves PyTorch's Adam, AdamW, Adamax, NAdam, RAdam, Adadelta, Adagrad and RMSprop, with one thread for each rank.
It does not serve their subclasses, `foreach=True` or `fused=True`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import optim

# These create all of a tensor's state at once, and then update it in place, which views need. A subclass might not.
_KINDS = (
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop,
)  # fmt: skip
_OTHER_IMPLEMENTATIONS = ("foreach", "fused", "capturable", "differentiable")
_BLOCK = 2**17  # elements; a multiple of every vector width, so that kernels treat each element as in the whole tensor


@contextlib.contextmanager
def in_blocks(optimizer: Any) -> Iterator[None]:
    """For the length of one step, list blocks in the optimizer's groups in place of its large tensors."""
    # Several threads would divide a block among them at other places than the tensor, which could change a last bit.
    is_suited = optimizer._undistributed in _KINDS and torch.get_num_threads() == 1
    groups = [
        group for group in optimizer.param_groups if is_suited and not any(map(group.get, _OTHER_IMPLEMENTATIONS))
    ]
    lists, state = [group["params"] for group in groups], optimizer.state
    blocks = {
        parameter: _split(parameter, state[parameter])
        for listed in lists
        for parameter in listed
        if _can_split(parameter, state)
    }
    try:
        for states in blocks.values():
            state.update(states)
        for group in groups:
            group["params"] = [block for parameter in group["params"] for block in blocks.get(parameter, (parameter,))]
        yield
    finally:
        for group, parameters in zip(groups, lists, strict=True):
            group["params"] = parameters
        for states in blocks.values():
            for block in states:
                state.pop(block, None)


def _can_split(parameter: Any, state: dict[torch.Tensor, Any]) -> bool:
    """A tensor's first step is taken whole, since that creates its state."""
    if parameter.numel() < 2 * _BLOCK or not parameter.is_cpu or not state.get(parameter):
        return False
    arrays = [value for value in state[parameter].values() if not _is_scalar(value)]
    return all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and (tensor.layout, tensor.shape, tensor.dtype) == (torch.strided, parameter.shape, parameter.dtype)
        and tensor.is_contiguous()
        for tensor in (parameter, parameter.grad, *arrays)
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0


def _split(parameter: Any, state: dict[str, torch.Tensor]) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
    """Each block with its state. The first advances the real scalars, such as the count of steps, and others copies."""

    def runs(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tensor.detach().view(-1).split(_BLOCK)

    blocks = runs(parameter)
    for block, gradient in zip(blocks, runs(parameter.grad), strict=True):
        block.grad = gradient
    columns = [
        (value, *value.repeat(len(blocks) - 1).unbind()) if _is_scalar(value) else runs(value)
        for value in state.values()
    ]
    return {block: dict(zip(state, values, strict=True)) for block, *values in zip(blocks, *columns, strict=True)}
