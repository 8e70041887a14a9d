"""The collectives and the questions about a job, at Horovod's path for them. No MPI is involved."""

from horovod._core import exports as _exports
from horovod._core.exports import *  # noqa: F403
from horovod.common import process_sets as _process_sets  # noqa: F401 (see [Note: Pickled names])
from horovod.common import reduce_ops as _reduce_ops  # noqa: F401
from horovod.tensorflow._collectives import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    broadcast_,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    reducescatter,
)
from horovod.tensorflow._job_ops import local_rank_op, local_size_op, process_set_included_op, rank_op, size_op
from horovod.tensorflow._joining import join

__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "join",
    "local_rank_op",
    "local_size_op",
    "process_set_included_op",
    "rank_op",
    "reducescatter",
    "size_op",
]
__all__ += _exports.__all__
