"""Kernels that the CPU lacks, or has in another form. They take CPU tensors, and their arguments by position."""

import torch

aten = torch.ops.aten
CUDA_ONLY_KERNELS = {}


def replaces(operator):
    def register(function):
        CUDA_ONLY_KERNELS[operator] = function
        return function

    return register


@replaces(aten.native_dropout.default)
def dropout(rows, probability, is_training, *, generator):
    """The CPU's kernel takes no generator."""
    keep_probability = 1 if is_training is False else 1 - probability
    mask = torch.empty_like(rows, dtype=torch.bool).bernoulli_(keep_probability, generator=generator)
    return rows * mask / (keep_probability or 1), mask


# Only CUDA's softmax turns float16 into float32 itself.


@replaces(aten._softmax.default)
def softmax(rows, dim, half_to_float):
    return aten._softmax(rows.float() if half_to_float else rows, dim, False)


@replaces(aten._log_softmax.default)
def log_softmax(rows, dim, half_to_float):
    return aten._log_softmax(rows.float() if half_to_float else rows, dim, False)


@replaces(aten._softmax_backward_data.default)
def softmax_backward(gradient, output, dim, input_dtype):
    return aten._softmax_backward_data(gradient, output, dim, gradient.dtype).to(input_dtype)


@replaces(aten._log_softmax_backward_data.default)
def log_softmax_backward(gradient, output, dim, input_dtype):
    return aten._log_softmax_backward_data(gradient, output, dim, gradient.dtype).to(input_dtype)


# These five are the steps of a synchronized batch norm.


def per_channel(values, rows):
    """Shape one value for each channel so that it broadcasts over `rows`."""
    return values.view(1, -1, *[1] * (rows.ndim - 2))


def all_but_channels(rows):
    return [0, *range(2, rows.ndim)]


@replaces(aten.batch_norm_stats.default)
def batch_norm_stats(rows, eps):
    precise = rows.to(torch.promote_types(rows.dtype, torch.float32))
    variance, mean = torch.var_mean(precise, all_but_channels(rows), correction=0)
    return mean, (variance + eps).rsqrt()


@replaces(aten.batch_norm_gather_stats_with_counts.default)
def batch_norm_gather_stats(rows, means, inverse_stds, running_mean, running_variance, momentum, eps, counts):
    counts = counts[:, None].to(means.dtype)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = inverse_stds**-2 - eps
    squared_deviations = ((variances + (means - mean) ** 2) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_variance, squared_deviations / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squared_deviations / total + eps).rsqrt()


@replaces(aten.batch_norm_elemt.default)
def batch_norm_apply(rows, weight, bias, mean, inverse_std, eps):
    gain = inverse_std if weight is None else inverse_std * weight
    result = (rows - per_channel(mean, rows)) * per_channel(gain, rows)
    if bias is not None:
        result += per_channel(bias, rows)
    return result.to(rows.dtype)


@replaces(aten.batch_norm_backward_reduce.default)
def batch_norm_backward_reduce(gradient, rows, mean, inverse_std, weight, *which_are_needed):
    gradient = gradient.to(mean.dtype)
    gradient_sum = gradient.sum(all_but_channels(rows))
    centered_sum = (gradient * (rows - per_channel(mean, rows))).sum(all_but_channels(rows))
    return gradient_sum, centered_sum, centered_sum * inverse_std, gradient_sum.clone()


@replaces(aten.batch_norm_backward_elemt.default)
def batch_norm_backward_apply(gradient, rows, mean, inverse_std, weight, gradient_sum, centered_sum, counts):
    total = counts.sum()
    offset = per_channel(gradient_sum / total, rows)
    slope = per_channel(inverse_std**2 * centered_sum / total, rows)
    gain = per_channel(inverse_std if weight is None else inverse_std * weight, rows)
    return ((gradient - offset - (rows - per_channel(mean, rows)) * slope) * gain).to(rows.dtype)
