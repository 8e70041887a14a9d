"""Horovod's path for a question that scripts and libraries ask."""

from horovod._keras.backends.tensorflow import tf as _tf


def _executing_eagerly() -> bool:
    return _tf.executing_eagerly()
