"""Batch normalization over the rows of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from horovod._core import elastic
from horovod._core.process_sets import ProcessSet, global_process_set
from horovod._core.transport.arithmetic import ReduceOp
from horovod._errors import ArgumentError
from horovod._torch_private import BATCH_NORM_CHECK, BatchNorm
from horovod.torch._allreduce import allreduce_

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(BatchNorm):
    """BatchNorm for inputs of shape (N, C, ...), with the statistics of all ranks' rows. A rank may have none.

    Whenever it uses batch statistics, every rank that has not joined must run it, forward and backward.
    """

    _process_set: ProcessSet | None = None  # all ranks

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_shape(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise ArgumentError(
                f"SyncBatchNorm needs an input of shape (N, {self.num_features}, ...), and got {list(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        ranks = global_process_set if self._process_set is None else self._process_set
        if (not self.training and self.running_mean is not None) or ranks.size() == 1 or not ranks.included():
            return super().forward(input)
        self._check_shape(input)
        count, mean, variance = _statistics(input.detach(), ranks)
        if count == 1 and not elastic.is_awaiting_sync():
            raise ArgumentError("SyncBatchNorm needs more than 1 value per channel, and all ranks together have 1.")
        if self.training and self.track_running_stats:
            self._track(count, mean, variance)
        return _Normalize.apply(input, self.weight, self.bias, mean, (variance + self.eps).rsqrt(), count, ranks)

    def _track(self, count: int, mean: Tensor, variance: Tensor) -> None:
        if self.num_batches_tracked is None or self.running_mean is None or self.running_var is None:
            return
        self.num_batches_tracked.add_(1)
        if count > 1:
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            for running, new in (self.running_mean, mean), (self.running_var, variance * count / (count - 1)):
                running.copy_(running.double().lerp(new, momentum))


setattr(SyncBatchNorm, BATCH_NORM_CHECK, SyncBatchNorm._check_shape)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.ndim - 2))


def _sum_(values: Tensor, name: str, ranks: ProcessSet) -> Tensor:
    return values if elastic.is_awaiting_sync() else allreduce_(values, name=name, op=ReduceOp.Sum, process_set=ranks)


def _statistics(rows: Tensor, ranks: ProcessSet) -> tuple[int, Tensor, Tensor]:
    """The count, mean and biased variance over all ranks, in float64."""
    # A gather, done as a sum so that a joined rank can stand in. A sum of squares would be smaller, but would cancel.
    table = rows.new_zeros((3, ranks.size() or 1, rows.shape[1]), dtype=torch.float64)
    if rows.numel():
        own = table[:, ranks.rank()]
        own[0] = rows.numel() // rows.shape[1]
        own[1], own[2] = torch.var_mean(_widened(rows), _all_but_channels(rows), correction=0)
    counts, variances, means = _sum_(table, "SyncBatchNorm.forward", ranks)
    count = int(counts[:, 0].sum())
    shares = counts / max(count, 1)
    mean = (shares * means).sum(0)
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


def _standardized(rows: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    wide = _widened(rows)
    return (wide - _per_channel(mean, wide)).mul_(_per_channel(inverse_std, wide))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
        count: int,
        ranks: ProcessSet,
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, mean, inverse_std)
        ctx.count, ctx.ranks = count, ranks
        output = _standardized(rows, mean, inverse_std if weight is None else inverse_std * weight)
        if bias is not None:
            output += _per_channel(bias, output)
        return output.to(rows.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, mean, inverse_std = ctx.saved_tensors
        standard, gradient, dims = _standardized(rows, mean, inverse_std), _widened(gradient), _all_but_channels(rows)
        # These two stay this rank's own, since the optimizer reduces them.
        of_weight, of_bias, of_rows = (gradient * standard).sum(dims), gradient.sum(dims), None
        if ctx.needs_input_grad[0]:
            sums = _sum_(torch.stack([of_weight, of_bias]).double(), "SyncBatchNorm.backward", ctx.ranks)
            slope, offset = (_per_channel(each, standard) for each in sums / max(ctx.count, 1))
            gain = _per_channel(inverse_std if weight is None else inverse_std * weight, standard)
            of_rows = standard.mul_(-slope).sub_(offset).add_(gradient).mul_(gain)
        _, needs_weight, needs_bias, *rest = ctx.needs_input_grad
        return of_rows, of_weight if needs_weight else None, of_bias if needs_bias else None, *[None] * len(rest)
