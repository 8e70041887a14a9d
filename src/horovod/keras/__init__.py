"""Horovod's Keras API, on TensorFlow, PyTorch or JAX: `import horovod.keras as hvd`."""

from horovod._core import exports as _exports
from horovod._core.exports import *  # noqa: F403
from horovod._keras.collectives import (
    allgather,
    allgather_object,
    allreduce,
    broadcast,
    broadcast_global_variables,
    broadcast_object,
    reducescatter,
)
from horovod._keras.compression import Compression
from horovod._keras.optimizer import DistributedOptimizer, PartialDistributedOptimizer, load_model
from horovod.common import process_sets as _process_sets  # noqa: F401 (see [Note: Pickled names])
from horovod.common import reduce_ops as _reduce_ops  # noqa: F401
from horovod.keras import callbacks, elastic

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += _exports.__all__
