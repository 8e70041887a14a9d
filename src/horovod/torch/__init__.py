"""Horovod's PyTorch API: `import horovod.torch as hvd`."""

from horovod import _watch
from horovod._core.exports import *  # noqa: F403 (mypy does not follow these through mpi_ops)
from horovod._patches import accelerate as _accelerate
from horovod._patches import distributed_checkpoint as _distributed_checkpoint
from horovod._patches import lightning as _lightning
from horovod._patches import pytorch as _pytorch
from horovod._watch import loaders as _loaders
from horovod.torch import _backend, amp, elastic, mpi_ops
from horovod.torch._backend import init_process_group
from horovod.torch._evaluation import UnpaddedSampler, average_metrics
from horovod.torch._ops import *  # noqa: F403
from horovod.torch.compression import Compression
from horovod.torch.functions import allgather_object, broadcast_object, broadcast_optimizer_state, broadcast_parameters
from horovod.torch.mpi_ops import *  # noqa: F403
from horovod.torch.optimizer import DistributedOptimizer
from horovod.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "SyncBatchNorm",
    "UnpaddedSampler",
    "allgather_object",
    "amp",
    "average_metrics",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "elastic",
    "init_process_group",
]
__all__ += mpi_ops.__all__

_backend.register()
_accelerate.register()
_lightning.register()
_distributed_checkpoint.register()
_pytorch.register()
_watch.install()
if _watch.is_on():
    _loaders.time_loaders()
