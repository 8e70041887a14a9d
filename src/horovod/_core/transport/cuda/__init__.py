"""CUDA tensors: the NCCL transport, the fallback through the CPU, and the rules of stream order."""

from horovod._core.transport.cuda import nccl_settings
from horovod._core.transport.cuda.backend import CudaBackend
from horovod._core.transport.cuda.device import ACCELERATOR, accelerator
from horovod._core.transport.cuda.driver import allow_queries_during_capture
from horovod._core.transport.cuda.launches import LaunchRecorder
from horovod._core.transport.cuda.nccl import create_process_group
from horovod._core.transport.cuda.streams import (
    HostCopy,
    SideStreams,
    StreamOrder,
    WriterStreams,
    is_capturing,
    order_for,
    refuse_capture,
)
from horovod._core.transport.cuda.unpickling import OwnGpuUnpickler, own_gpu, unpickle_on_own_gpu
