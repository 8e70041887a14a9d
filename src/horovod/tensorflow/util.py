"""`_executing_eagerly`, at the path from which scripts and libraries import it."""

from horovod._keras.backends.tensorflow import tf as _tf


def _executing_eagerly() -> bool:
    return _tf.executing_eagerly()
