"""The collectives, as operations for the engine. There is one module for each kind."""

from horovod._core.ops.allgather import Allgather, AllgatherBytes
from horovod._core.ops.allreduce import Allreduce
from horovod._core.ops.alltoall import Alltoall
from horovod._core.ops.barrier import Agreement, AnnounceProcessSet, Barrier, ReplicaVote
from horovod._core.ops.base import TensorOperation, backward_name, hash_repr, loose_form_of, overlaps_itself, usable
from horovod._core.ops.bitwise import BitwiseReduction
from horovod._core.ops.broadcast import Broadcast, broadcast_all
from horovod._core.ops.commits import CommitVote, HostUpdateCheck
from horovod._core.ops.into import AllgatherInto, AllgatherIntoLists, AlltoallInto, ReducescatterInto
from horovod._core.ops.join import Join
from horovod._core.ops.reducescatter import Reducescatter
from horovod._core.ops.reduction import AVERAGE, SUM, Reduction, choose_op, gradient_op, reduction_of
from horovod._core.ops.rooted import Gather, Reduce, Scatter
from horovod._core.ops.send_recv import OBJECT_TAG, SendRecv
from horovod._core.ops.sparse_allreduce import SparseAllreduce, sum_sparse
