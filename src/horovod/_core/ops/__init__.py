"""One operation for each kind of collective."""

from horovod._core.ops import express
from horovod._core.ops.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from horovod._core.ops.commits import ChangeCheck, saves
from horovod._core.ops.coordination import Agreement, AnnounceProcessSet, Barrier, Join, ShareBytes
from horovod._core.ops.reduction import AVERAGE, SUM, Reduction, choose_op, reduction_of
from horovod._core.ops.sparse import SparseAllreduce, sum_sparse
from horovod._core.ops.tensors import overlaps_itself, usable
