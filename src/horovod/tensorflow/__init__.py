"""Horovod's TensorFlow 2 API: `import horovod.tensorflow as hvd`."""

from horovod._keras.backends.tensorflow import tf as _tf  # noqa: F401 (first, to name the extra if it is missing)
from horovod._keras.collectives import broadcast_global_variables
from horovod._keras.optimizer import PartialDistributedOptimizer
from horovod.tensorflow import elastic, mpi_ops
from horovod.tensorflow._training import (
    BroadcastGlobalVariablesHook,
    DistributedGradientTape,
    DistributedOptimizer,
    PartialDistributedGradientTape,
)
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.functions import allgather_object, broadcast_object, broadcast_object_fn, broadcast_variables
from horovod.tensorflow.mpi_ops import *  # noqa: F403
from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization
from horovod.tensorflow.util import _executing_eagerly  # noqa: F401

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "PartialDistributedOptimizer",
    "SyncBatchNormalization",
    "allgather_object",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_object_fn",
    "broadcast_variables",
    "elastic",
]
__all__ += mpi_ops.__all__
