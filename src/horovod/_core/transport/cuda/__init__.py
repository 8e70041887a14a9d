"""CUDA tensors: the NCCL transport, the fallback through the CPU, and the rules of stream order."""

from horovod._core.transport.cuda.backend import CudaBackend
from horovod._core.transport.cuda.streams import (
    HostCopy,
    SideStreams,
    StreamOrder,
    WriterStreams,
    is_capturing,
    order_for,
    refuse_capture,
)
