"""The collectives and the questions about a job, at Horovod's path for them. No MPI is involved."""

from horovod._core import exports as _exports
from horovod._core.exports import *  # noqa: F403
from horovod._errors import HorovodInternalError
from horovod.common import process_sets as _process_sets  # noqa: F401 (see [Note: Pickled names])
from horovod.common import reduce_ops as _reduce_ops  # noqa: F401
from horovod.torch._allreduce import (
    allreduce,
    allreduce_,
    allreduce_async,
    allreduce_async_,
    grouped_allreduce,
    grouped_allreduce_,
    grouped_allreduce_async,
    grouped_allreduce_async_,
    sparse_allreduce_async,
)
from horovod.torch._collectives import (
    allgather,
    allgather_async,
    alltoall,
    alltoall_async,
    barrier,
    broadcast,
    broadcast_,
    broadcast_async,
    broadcast_async_,
    grouped_allgather,
    grouped_allgather_async,
    grouped_reducescatter,
    grouped_reducescatter_async,
    join,
    reducescatter,
    reducescatter_async,
)
from horovod.torch._handles import poll, synchronize
from horovod.torch._point_to_point import recv, recv_async, send, send_async
from horovod.torch._rooted import gather, reduce, scatter

__all__ = [
    "HorovodInternalError",
    "allgather",
    "allgather_async",
    "allreduce",
    "allreduce_",
    "allreduce_async",
    "allreduce_async_",
    "alltoall",
    "alltoall_async",
    "barrier",
    "broadcast",
    "broadcast_",
    "broadcast_async",
    "broadcast_async_",
    "gather",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "poll",
    "recv",
    "recv_async",
    "reduce",
    "reducescatter",
    "reducescatter_async",
    "scatter",
    "send",
    "send_async",
    "sparse_allreduce_async",
    "synchronize",
]
__all__ += _exports.__all__
