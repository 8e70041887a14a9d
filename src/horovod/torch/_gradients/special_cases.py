"""Reducing gradients that are missing, sparse, compressed or part of a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core import SUM, Communicator, ReduceOp, Reduction, sum_sparse
from horovod._errors import ArgumentError
from horovod._torch_private import copy_each, foreach_multiply, is_accumulating_everywhere
from horovod.torch._gradients.state import ParameterState, ReduceOptions
from horovod.torch.compression import BF16Compressor, FP16Compressor, _while_compressed

_NARROW_TYPES = {FP16Compressor: torch.float16, BF16Compressor: torch.bfloat16}


def zeros_for(state: ParameterState) -> torch.Tensor:
    parameter = state.parameter()
    return torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))


def writable_gradient(state: ParameterState, is_joined: bool) -> torch.Tensor:
    """This rank's part, in a dense tensor that is to hold the result. A missing gradient counts as zero."""
    parameter = state.parameter()
    if is_joined or (gradient := parameter.grad) is None:
        gradient = zeros_for(state)
    elif gradient.is_sparse:
        gradient = gradient.to_dense()
    elif gradient.requires_grad or not gradient.data_ptr():  # the second is autograd's shorthand for zeros
        gradient = gradient.detach().clone()
    if not is_joined:
        parameter.grad = gradient
    return gradient


def sparse_gradient(state: ParameterState, sparse_dim: int, is_joined: bool) -> torch.Tensor:
    parameter = state.parameter()
    if is_joined or (gradient := parameter.grad) is None:
        indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
        values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
        return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    if not gradient.is_sparse or gradient.sparse_dim() != sparse_dim:
        return gradient.to_dense().to_sparse(sparse_dim)
    return gradient


def reduce_sparse(communicator: Communicator, gradient: torch.Tensor, op: ReduceOp) -> torch.Tensor:
    return sum_sparse(communicator, gradient, Reduction(op).divisor(communicator.size))


def in_memory_order(states: Sequence[ParameterState], gradients: Sequence[Any]) -> list[torch.Tensor]:
    """A channels-last gradient is contiguous once it is permuted, and then needs no copy of its own."""
    pairs = zip(states, gradients, strict=True)
    return [gradient.permute(state.dim_order) if state.dim_order else gradient for state, gradient in pairs]


def reduce_compressed(
    communicator: Communicator,
    reduction: Reduction,
    options: ReduceOptions,
    states: Sequence[ParameterState],
    gradients: list[torch.Tensor],
) -> None:
    def collective(packed: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        reduction.allreduce(communicator, packed, packed)
        return packed

    if isinstance(options.compression, type) and options.compression in _NARROW_TYPES:
        _reduce_narrowed(communicator, reduction, options, in_memory_order(states, gradients))
    else:
        copy_each(gradients, _while_compressed(options.compression, gradients, collective))


def _reduce_narrowed(
    communicator: Communicator, reduction: Reduction, options: ReduceOptions, gradients: list[torch.Tensor]
) -> None:
    """Compress to float16 or bfloat16, with a few kernels for the whole list."""
    narrow, late = _NARROW_TYPES[options.compression], 1.0
    if narrow == torch.float16 and options.op == ReduceOp.Average:
        # Divide first: a mean may fit where a gradient or a sum does not.
        early = options.predivide if options.predivide != 1 else communicator.size
        foreach_multiply(gradients, 1 / early)
        reduction, late = SUM, early / communicator.size
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        alike = [gradient for gradient in gradients if gradient.dtype == dtype]
        if not dtype.is_floating_point or dtype.itemsize <= narrow.itemsize:
            reduction.allreduce(communicator, alike, alike)
            continue
        counts = [gradient.numel() for gradient in alike]
        flat = alike[0].new_empty(sum(counts), dtype=narrow)
        views = [part.view(gradient.shape) for part, gradient in zip(flat.split(counts), alike, strict=True)]
        copy_each(views, alike)
        reduction.allreduce(communicator, [flat], [flat])
        copy_each(alike, views)
    if late != 1:
        foreach_multiply(gradients, late)


class ReducedWithGraph(torch.autograd.Function):
    """Links reduced gradients to the graphs of this rank's own, after backward(create_graph=True)."""

    @staticmethod
    def forward(ctx: Any, allreduce: Callable[..., Any], results: list[torch.Tensor], *local: Any) -> Any:
        ctx.allreduce = allreduce
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        # Below this node the derivative is this rank's part alone. Only accumulating it into .grad completes it.
        if not is_accumulating_everywhere():
            raise ArgumentError(
                "After backward(create_graph=True), a gradient's graph covers this rank's rows only, so "
                "torch.autograd.grad() or backward(inputs=...) through it would differ between ranks. Take both "
                "derivatives with torch.autograd.grad(), and pass the second through hvd.allreduce()."
            )
        results = ctx.allreduce(gradients)
        return (
            None,
            None,
            *[gradient if wanted else None for gradient, wanted in zip(results, ctx.needs_input_grad[2:], strict=True)],
        )
