"""Batch normalization over the rows of all ranks, on TensorFlow."""

from __future__ import annotations

from typing import Any

import torch

from horovod._core import SUM, elastic, global_process_set
from horovod._errors import ArgumentError
from horovod._keras import host
from horovod._keras.backends.tensorflow import BACKEND, tf
from horovod._keras.differentiable import differentiable
from horovod._keras.library import keras

_BatchNormalization: Any = keras.layers.BatchNormalization


class SyncBatchNormalization(_BatchNormalization):
    """In training, takes its mean and variance over every rank's batch. Batches may differ in size.

    It is saved as BatchNormalization(synchronized=True), which loads anywhere; hvd.load_model() turns it back.
    """

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ArgumentError("SyncBatchNormalization cannot be fused. Leave fused=False.")
        super().__init__(**kwargs | {"synchronized": True})
        self.supports_jit = False

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"synchronized": True}  # Keras 2 leaves this key out.

    @BACKEND.unconverted
    def _moments(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_exporting():
            return super()._moments(inputs, *args, **kwargs)
        if hasattr(keras, "ops"):
            return _global_moments(inputs, self._reduction_axes, False, *args, **kwargs)
        return _global_moments(inputs, *args, **kwargs)


SyncBatchNormalization.__name__ = _BatchNormalization.__name__
SyncBatchNormalization.__module__ = _BatchNormalization.__module__


def _is_exporting() -> bool:
    """Whether a SavedModel is being written, which cannot hold a call into Python."""
    from tensorflow.python.saved_model import save_context

    return save_context.in_save_context()


def _global_moments(inputs: Any, axes: Any, keep_dims: bool, mask: Any = None) -> tuple[Any, Any]:
    weights = tf.ones_like(inputs)
    if mask is not None:
        weights *= tf.cast(mask, inputs.dtype)[..., None]
    count = tf.reduce_sum(weights, axes, keepdims=True)
    mean = tf.math.divide_no_nan(tf.reduce_sum(inputs * weights, axes, keepdims=True), count)
    spread = tf.reduce_sum(tf.square(inputs - mean) * weights, axes, keepdims=True)
    # Each rank centres its own rows, and the results are combined in double precision. That keeps the variance accurate
    # when the mean is far from zero.
    count, mean, spread = (tf.cast(value, tf.float64) for value in (count, mean, spread))
    count, total, squares = tf.unstack(_sum(tf.stack([count, count * mean, spread + count * mean * mean])), 3)
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - mean * mean, 0)
    mean, variance = (
        tf.cast(value if keep_dims else tf.squeeze(value, axes), inputs.dtype) for value in (mean, variance)
    )
    return mean, variance


def _sum_on_host(tensors: list[torch.Tensor]) -> Any:
    if elastic.is_awaiting_sync():
        return [tensors[0].clone()]
    return host.allreduce(SUM, None, global_process_set)(tensors)


def _sum(tensor: Any) -> Any:
    def backward(gradients: Any, _: Any) -> list[Any]:
        return [_sum(gradients[0])]

    return differentiable(_sum_on_host, [tensor], [(tensor.dtype, tensor.shape)], backward, None, global_process_set)[0]


def synchronize_again(model: Any) -> None:
    for layer in model._flatten_layers():
        if type(layer) is _BatchNormalization and layer.synchronized:
            object.__setattr__(layer, "__class__", SyncBatchNormalization)
            layer.supports_jit = False
