"""Turning each rank's gradients into the reduced ones, in the user's own tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch

from horovod._core import SUM, Communicator, ReduceOp, Reduction, reduction_of, sum_sparse
from horovod._torch_private import copy_each, foreach_multiply
from horovod.torch._gradients.slots import Policy, Slot, dense_gradients
from horovod.torch.compression import BF16Compressor, FP16Compressor, NoneCompressor, PowerSGD, _while_compressed

_dim_order_of = operator.attrgetter("dim_order")
_NARROW_TYPES = {FP16Compressor: torch.float16, BF16Compressor: torch.bfloat16}


def reduce_dense(
    communicator: Communicator, slots: Sequence[Slot], policy: Policy, is_joined: bool
) -> list[torch.Tensor]:
    if is_joined or (gradients := dense_gradients(slots)) is None:
        gradients = [_dense_gradient(slot, is_joined) for slot in slots]
    reduction = reduction_of(policy.op, 1 / policy.predivide, policy.predivide)
    if policy.compression is NoneCompressor:
        sent = _in_memory_order(slots, gradients)
        reduction.allreduce(communicator, sent, sent)
    elif isinstance(policy.compression, PowerSGD):
        policy.compression._reduce(communicator, reduction, slots, gradients, is_joined)
    elif isinstance(policy.compression, type) and policy.compression in _NARROW_TYPES:
        _reduce_narrowed(communicator, reduction, policy, _in_memory_order(slots, gradients))
    else:

        def collective(packed: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            reduction.allreduce(communicator, packed, packed)
            return packed

        copy_each(gradients, _while_compressed(policy.compression, gradients, collective))
    return gradients


def _in_memory_order(slots: Sequence[Slot], gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """A channels-last gradient is contiguous once it is permuted, and then needs no copy of its own."""
    if not any(map(_dim_order_of, slots)):
        return gradients
    return [
        each.permute(slot.dim_order) if slot.dim_order else each for slot, each in zip(slots, gradients, strict=True)
    ]


def _reduce_narrowed(
    communicator: Communicator, reduction: Reduction, policy: Policy, gradients: list[torch.Tensor]
) -> None:
    """Compress to float16 or bfloat16, with a few kernels for the whole list."""
    narrow, late = _NARROW_TYPES[policy.compression], 1.0
    if narrow == torch.float16 and policy.op == ReduceOp.Average:
        # Divide first: a mean may fit where a gradient or a sum does not.
        early = policy.predivide if policy.predivide != 1 else communicator.size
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


def _dense_gradient(slot: Slot, is_joined: bool) -> torch.Tensor:
    """This rank's part, in the tensor that is to hold the result. A missing gradient counts as zero."""
    parameter = slot.parameter()
    if is_joined or (gradient := parameter.grad) is None:
        gradient = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
        if not is_joined:
            parameter.grad = gradient
    elif gradient.is_sparse:
        gradient = parameter.grad = gradient.to_dense()
    elif not gradient.data_ptr():  # autograd's shorthand for zeros
        gradient = parameter.grad = gradient.clone()
    return gradient


def reduce_sparse(
    communicator: Communicator, slot: Slot, policy: Policy, sparse_dim: int, is_joined: bool
) -> torch.Tensor:
    parameter = slot.parameter()
    if policy.sparse_as_dense:
        return reduce_dense(communicator, [slot], policy, is_joined)[0].to_sparse(sparse_dim)
    gradient = None if is_joined else parameter.grad
    if gradient is None:
        indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
        values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
        gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    elif not gradient.is_sparse or gradient.sparse_dim() != sparse_dim:
        gradient = gradient.to_dense().to_sparse(sparse_dim)
    return sum_sparse(communicator, gradient, Reduction(policy.op).divisor(communicator.size))
