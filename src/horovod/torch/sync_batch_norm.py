"""Batch normalization over the rows of all ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from horovod._core import ACCELERATOR, ProcessSet, ReduceOp, elastic, global_process_set
from horovod._errors import ArgumentError
from horovod._torch_private import BATCH_NORM_CHECK, BatchNorm
from horovod.torch._ops import allreduce, allreduce_

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(BatchNorm):
    """BatchNorm for inputs of shape (N, C, ...), with the statistics of all ranks' rows. A rank may have none.

    Whenever it uses batch statistics, every rank that has not joined must run it, forward and backward.

    The ranks' statistics are combined in float64 on the CPU, and on CUDA in float32 unless the input is float64. The
    host waits for the device only on a rank with fewer than 2 values per channel, which reads the total count to raise
    an error if that is 1. With `create_graph=True` the backward pass uses ordinary tensor operations, and
    differentiating it costs one more allreduce.
    """

    _process_set: ProcessSet | None = None  # None means all ranks.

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
        momentum: Any = self.momentum
        running: tuple[Tensor | None, Tensor | None] = None, None
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            running = self.running_mean, self.running_var
            self.num_batches_tracked.add_(1)
            if momentum is None:
                momentum = self.num_batches_tracked.to(_kernels_for(input).statistics_dtype(input)).reciprocal()
        return _batch_norm_over(ranks, input, *running, self.weight, self.bias, momentum, self.eps)


setattr(SyncBatchNorm, BATCH_NORM_CHECK, SyncBatchNorm._check_shape)


def _batch_norm_over(
    ranks: ProcessSet,
    rows: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: Any,
    eps: float,
) -> Tensor:
    """torch.nn.functional.batch_norm() in training, with the statistics of all these ranks' rows."""
    kernels = _kernels_for(rows)
    rows = kernels.with_supported_layout(rows)
    counts, means, inverse_stds = _gather_statistics(kernels, rows.detach(), eps, ranks)
    # The total matters here only if it is below 2, which this rank's own count usually rules out without a read.
    own_count = rows.numel() // rows.shape[1]
    known_count = own_count if own_count > 1 else int(counts.sum())
    if known_count == 1 and not elastic.is_awaiting_sync():
        raise ArgumentError("SyncBatchNorm needs more than 1 value per channel, and all ranks together have 1.")
    if known_count == 0:
        counts = torch.ones_like(counts)  # This avoids a division by zero. There is nothing to normalize.
    mean, inverse_std, unbiased_variance = kernels.combine(rows.detach(), counts, means, inverse_stds, eps)
    if known_count > 1:
        _update(running_mean, mean, momentum)
        _update(running_var, unbiased_variance, momentum)
    return _Normalize.apply(rows, weight, bias, _Batch(mean, inverse_std, counts, eps), ranks)


def _update(running: Tensor | None, new: Tensor, momentum: Any) -> None:
    if running is not None and running.dtype == new.dtype:
        running.lerp_(new, momentum)
    elif running is not None:
        running.copy_(running.to(new.dtype).lerp(new, momentum))


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _all_but_channels(values: Tensor) -> list[int]:
    return [0, *range(2, values.ndim)]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.ndim - 2))


def _centered(rows: Tensor, mean: Tensor) -> Tensor:
    wide = _widened(rows)
    return wide - _per_channel(mean, wide)


def _gain(inverse_std: Tensor, weight: Tensor | None) -> Tensor:
    return inverse_std if weight is None else inverse_std * weight


def _cast(values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if values is None else values.to(dtype).contiguous()


class _Batch(NamedTuple):
    """The statistics of all ranks' rows. They are constants to autograd."""

    mean: Tensor
    inverse_std: Tensor
    counts: Tensor  # each rank's number of values per channel
    eps: float


class _PortableKernels:
    """The steps of batch normalization in ordinary tensor operations, for any device.

    Statistics are per channel, and an inverse standard deviation is 1 / sqrt(biased variance + eps).
    Of the methods that compute something, only combine() is called with an empty input.
    """

    def with_supported_layout(self, values: Tensor) -> Tensor:
        return values

    def statistics_dtype(self, rows: Tensor) -> torch.dtype:
        return torch.float64

    def statistics(self, rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the mean and the inverse standard deviation of this rank's rows."""
        variance, mean = torch.var_mean(_widened(rows), _all_but_channels(rows), correction=0)
        return mean.double(), (variance.double() + eps).rsqrt()

    def combine(
        self, rows: Tensor, counts: Tensor, means: Tensor, inverse_stds: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From each rank's statistics, return the overall mean, inverse standard deviation and unbiased variance."""
        total = counts.sum()
        shares = counts / total
        mean = shares @ means
        padded_variance = shares @ (inverse_stds.pow(-2) + (means - mean).square())
        return mean, padded_variance.rsqrt(), (padded_variance - eps).clamp_min(0) * (total / (total - 1))

    def normalize(self, rows: Tensor, weight: Tensor | None, bias: Tensor | None, batch: _Batch) -> Tensor:
        output = _centered(rows, batch.mean)
        output *= _per_channel(_gain(batch.inverse_std, weight), output)
        if bias is not None:
            output += _per_channel(bias, output)
        return output.to(rows.dtype)

    def gradient_sums(self, gradient: Tensor, rows: Tensor, weight: Tensor | None, batch: _Batch) -> tuple[Tensor, ...]:
        """Return this rank's sums of `gradient` and `gradient * (rows - mean)`, and the weight and bias gradients."""
        gradient, dims = _widened(gradient), _all_but_channels(rows)
        plain, centered = gradient.sum(dims), _centered(rows, batch.mean).mul_(gradient).sum(dims)
        return plain.double(), centered.double(), centered * batch.inverse_std, plain

    def input_gradient(
        self, gradient: Tensor, rows: Tensor, weight: Tensor | None, batch: _Batch, sums: Tensor
    ) -> Tensor:
        """`sums` holds the first two results of gradient_sums(), added over all ranks."""
        offset, covariance = sums / batch.counts.sum()
        result = _centered(rows, batch.mean)
        result.mul_(_per_channel(-covariance * batch.inverse_std.square(), result)).sub_(_per_channel(offset, result))
        return result.add_(gradient).mul_(_per_channel(_gain(batch.inverse_std, weight), result))


class _CudaKernels(_PortableKernels):
    """The same steps with PyTorch's fused kernels, which exist only for CUDA."""

    def with_supported_layout(self, values: Tensor) -> Tensor:
        formats = torch.channels_last, torch.channels_last_3d
        return values if any(values.is_contiguous(memory_format=layout) for layout in formats) else values.contiguous()

    def statistics_dtype(self, rows: Tensor) -> torch.dtype:
        return torch.promote_types(rows.dtype, torch.float32)

    def statistics(self, rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return torch.batch_norm_stats(rows, eps)

    def combine(
        self, rows: Tensor, counts: Tensor, means: Tensor, inverse_stds: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The kernel divides by the count so far as it merges the ranks in order, so an empty rank must not be first.
        # Sorting puts the empty ranks last. Removing them would make the host wait for the shape of the result.
        counts, order = counts.sort(descending=True, stable=True)
        # With a momentum of 1, the kernel writes this batch's statistics into the running statistics that it is given.
        # The layer's own buffers would not do: the kernel needs the counts in their dtype, which may be float16.
        batch_mean, unbiased_variance = means.new_zeros((2, means.shape[1]))
        means, inverse_stds = means.index_select(0, order), inverse_stds.index_select(0, order)
        mean, inverse_std = torch.batch_norm_gather_stats_with_counts(
            rows, means, inverse_stds, batch_mean, unbiased_variance, 1.0, eps, counts
        )
        return mean, inverse_std, unbiased_variance

    def normalize(self, rows: Tensor, weight: Tensor | None, bias: Tensor | None, batch: _Batch) -> Tensor:
        mean, inverse_std, _, eps = batch
        return torch.batch_norm_elemt(rows, _cast(weight, mean.dtype), _cast(bias, mean.dtype), mean, inverse_std, eps)

    def gradient_sums(self, gradient: Tensor, rows: Tensor, weight: Tensor | None, batch: _Batch) -> tuple[Tensor, ...]:
        is_affine = weight is not None
        return torch.batch_norm_backward_reduce(
            gradient, rows, batch.mean, batch.inverse_std, _cast(weight, batch.mean.dtype), True, is_affine, is_affine
        )

    def input_gradient(
        self, gradient: Tensor, rows: Tensor, weight: Tensor | None, batch: _Batch, sums: Tensor
    ) -> Tensor:
        mean, inverse_std, counts, _ = batch
        return torch.batch_norm_backward_elemt(
            gradient, rows, mean, inverse_std, _cast(weight, mean.dtype), sums[0], sums[1], counts.int()
        )


def _kernels_for(rows: Tensor) -> _PortableKernels:
    return _CudaKernels() if rows.device.type == ACCELERATOR else _PortableKernels()


def _sum_(values: Tensor, name: str, ranks: ProcessSet) -> Tensor:
    return values if elastic.is_awaiting_sync() else allreduce_(values, name=name, op=ReduceOp.Sum, process_set=ranks)


def _gather_statistics(
    kernels: _PortableKernels, rows: Tensor, eps: float, ranks: ProcessSet
) -> tuple[Tensor, Tensor, Tensor]:
    """Return every rank's count of values per channel, means and inverse standard deviations."""
    # Each rank fills its own row of a table of zeros. Summing the tables gathers the rows, and unlike an allgather it
    # lets a joined rank contribute zeros. Sums of squares would need less space, but lose precision to cancellation.
    channels = rows.shape[1]
    table = rows.new_zeros((ranks.size() or 1, 1 + 2 * channels), dtype=kernels.statistics_dtype(rows))
    if rows.numel():
        count = table.new_full((1,), rows.numel() // channels)
        torch.cat([count, *kernels.statistics(rows, eps)], out=table[ranks.rank()])
    counts, means, inverse_stds = _sum_(table, "SyncBatchNorm.forward", ranks).split([1, channels, channels], dim=1)
    # An empty rank's zeros would stand for an infinite variance, which gives NaN even with a count of zero.
    return counts[:, 0], means, inverse_stds.masked_fill(counts == 0, 1)


class _Normalize(torch.autograd.Function):
    """The gradients of the weight and the bias cover only this rank's rows, because the optimizer reduces them."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor | None, bias: Tensor | None, batch: _Batch, ranks: ProcessSet
    ) -> Tensor:
        ctx.save_for_backward(rows, weight, batch.mean, batch.inverse_std, batch.counts)
        ctx.eps, ctx.ranks = batch.eps, ranks
        if not rows.numel():
            return torch.empty_like(rows)
        return _kernels_for(rows).normalize(rows, weight, bias, batch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd enables grad mode during a backward pass only for create_graph=True.
        gradients = (_differentiable_gradients if torch.is_grad_enabled() else _gradients)(ctx, gradient)
        padded = *gradients, None, None
        return tuple(each if is_needed else None for each, is_needed in zip(padded, ctx.needs_input_grad, strict=True))


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """Return the gradients of the input, the weight and the bias."""
    rows, weight, mean, inverse_std, counts = ctx.saved_tensors
    kernels = _kernels_for(rows)
    arguments = kernels.with_supported_layout(gradient), rows, weight, _Batch(mean, inverse_std, counts, ctx.eps)
    own_sums = kernels.gradient_sums(*arguments) if rows.numel() else [torch.zeros_like(mean) for _ in range(4)]
    plain, centered, of_weight, of_bias = own_sums
    if not ctx.needs_input_grad[0]:
        return None, of_weight, of_bias
    sums = _sum_(torch.stack([plain, centered]), "SyncBatchNorm.backward", ctx.ranks)
    of_rows = kernels.input_gradient(*arguments, sums) if rows.numel() else torch.empty_like(rows)
    return of_rows, of_weight, of_bias


def _differentiable_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """Return the same gradients as _gradients(), from operations that autograd can differentiate again."""
    rows, weight, mean, inverse_std, counts = ctx.saved_tensors
    gradient, centered, dims = _widened(gradient), _centered(rows, mean), _all_but_channels(rows)
    of_rows = None
    if ctx.needs_input_grad[0]:
        # The saved statistics are constants to autograd, so they are computed again as functions of all ranks' rows.
        # The rows are already centered, so their sum of squares does not suffer from cancellation.
        terms = centered, centered.square(), gradient, gradient * centered
        sums = torch.stack([term.sum(dims) for term in terms]).to(mean.dtype)
        if not elastic.is_awaiting_sync():
            sums = allreduce(sums, name="SyncBatchNorm.create_graph", op=ReduceOp.Sum, process_set=ctx.ranks)
        residual_mean, mean_square, offset, mean_product = sums / counts.sum()
        inverse_std = (mean_square - residual_mean.square() + ctx.eps).rsqrt()
        centered = centered - _per_channel(residual_mean, centered)
        slope = (mean_product - residual_mean * offset) * inverse_std.square()
        of_rows = gradient - _per_channel(offset, centered) - centered * _per_channel(slope, centered)
        of_rows = of_rows * _per_channel(_gain(inverse_std, weight), centered)
    return of_rows, (gradient * centered).sum(dims) * inverse_std, gradient.sum(dims)
