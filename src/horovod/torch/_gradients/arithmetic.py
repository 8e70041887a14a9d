"""Turning each rank's gradients into the reduced ones, in the user's own tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from horovod._core.reduction import SUM, Reduction, reduction_of
from horovod._core.sparse import sum_sparse
from horovod._core.transport.arithmetic import ReduceOp, divide
from horovod._core.transport.channels import Channels
from horovod._torch_private import copy_each
from horovod.torch._gradients.slots import Policy, Slot, dense_gradients
from horovod.torch.compression import FP16Compressor, NoneCompressor, PowerSGD, _while_compressed

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reduce_dense(channels: Channels, slots: Sequence[Slot], policy: Policy, is_joined: bool) -> list[torch.Tensor]:
    if is_joined or (gradients := dense_gradients(slots)) is None:
        gradients = [_dense_gradient(slot, is_joined) for slot in slots]
    reduction = reduction_of(policy.op, 1 / policy.predivide, policy.predivide)
    if policy.compression is NoneCompressor:
        reduction.allreduce(channels, gradients, gradients)
    elif isinstance(policy.compression, PowerSGD):
        policy.compression._reduce(channels, reduction, slots, gradients, is_joined)
    else:
        _reduce_compressed(channels, reduction, policy, gradients)
    return gradients


def _reduce_compressed(
    channels: Channels, reduction: Reduction, policy: Policy, gradients: Sequence[torch.Tensor]
) -> None:
    if policy.compression is FP16Compressor and policy.op == ReduceOp.Average:
        # Divide first: a mean may fit where a gradient or a sum does not.
        early = policy.predivide if policy.predivide != 1 else channels.size
        for gradient in gradients:
            divide(gradient, early)
        reduction, late = SUM, channels.size / early
    else:
        late = 1

    def collective(packed: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        reduction.allreduce(channels, packed, packed)
        return packed

    results = _while_compressed(policy.compression, gradients, collective)
    copy_each(gradients, [divide(result, late) for result in results])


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


def reduce_sparse(channels: Channels, slot: Slot, policy: Policy, sparse_dim: int, is_joined: bool) -> torch.Tensor:
    parameter = slot.parameter()
    if policy.sparse_as_dense:
        return reduce_dense(channels, [slot], policy, is_joined)[0].to_sparse(sparse_dim)
    gradient = None if is_joined else parameter.grad
    if gradient is None:
        indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
        values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
        gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    elif not gradient.is_sparse or gradient.sparse_dim() != sparse_dim:
        gradient = gradient.to_dense().to_sparse(sparse_dim)
    return sum_sparse(channels, gradient, Reduction(policy.op).divisor(channels.size))


def fingerprints(gradients: Sequence[torch.Tensor]) -> list[int]:
    """A sum of each tensor's bits. Unlike a sum of its values, it is exact on any processor and thread count."""
    sums = []
    for gradient in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient.detach()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        integer = _INTEGERS[values.itemsize]
        sums.append(values.view(integer).sum(dtype=integer))
    if sums and sums[0].is_cuda:  # one wait for the GPU, and not one for each tensor
        return torch.stack([each.to(sums[0].device, torch.int64) for each in sums]).tolist()
    return [int(each) for each in sums]
