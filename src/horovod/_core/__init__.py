"""Collectives between ranks, for any framework. Code outside this package uses only the names below, and `exports`.

Each layer uses only those after it, through their `__init__`: runtime, bootstrap, diagnostics, ops, engine, transport.
"""

from horovod._core.bootstrap import HOROVODRUN, detect, own_host, parents_placement
from horovod._core.diagnostics import Digests, SampleSeries, user_line
from horovod._core.engine import Engine, Key, Operation, Steps, differences, tracing, uncompiled
from horovod._core.ops import (
    AVERAGE,
    SUM,
    Agreement,
    Allgather,
    AllgatherInto,
    AllgatherIntoLists,
    Allreduce,
    Alltoall,
    AlltoallInto,
    Barrier,
    BitwiseReduction,
    Broadcast,
    CommitVote,
    Gather,
    Join,
    Reduce,
    Reducescatter,
    ReducescatterInto,
    Reduction,
    Scatter,
    SparseAllreduce,
    broadcast_all,
    choose_op,
    commit_tracker,
    loose_form_of,
    overlaps_itself,
    reduction_of,
    sum_sparse,
    usable,
)
from horovod._core.runtime import (
    Group,
    PointToPoint,
    ProcessSet,
    add_process_set,
    allgather_object,
    basics,
    elastic,
    engine_of,
    find_process_set,
    global_process_set,
    index_in,
    is_initialized,
    objects,
    rank,
    registered,
    remove_process_set,
    root_in,
    session,
    size,
    torch_groups,
)
from horovod._core.transport import (
    FUSE_BELOW,
    Communicator,
    HostCopy,
    PlainTensors,
    ReduceOp,
    StreamOrder,
    WriterStreams,
    is_capturing,
    is_plain_memory,
    order_for,
    refuse_capture,
)
