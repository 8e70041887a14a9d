"""The forms of allgather, broadcast, alltoall and reducescatter, and gather, scatter, reduce and barrier.

Calls are matched across ranks by `name`, or by their order if they have none. A MismatchError is raised on every
rank if they disagree. `root_rank` is a rank of the job, even in a process set. The blocking forms that return new
tensors are differentiable, except gather, scatter and reduce.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from horovod._core import (
    Allgather,
    Alltoall,
    Barrier,
    Broadcast,
    Gather,
    ProcessSet,
    Reduce,
    ReduceOp,
    Reducescatter,
    Scatter,
    engine_of,
    global_process_set,
    reduction_of,
    root_in,
)
from horovod.torch._ops import derivatives
from horovod.torch._ops.handles import FIRST, Handle, start
from horovod.torch.compression import Compression, _while_compressed


def allgather(tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set) -> Tensor:
    """Concatenate every rank's `tensor` along the first dimension, in which they may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


def allgather_async(tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set) -> Handle:
    """Start an allgather()."""
    engine = engine_of(process_set)
    return start(engine, Allgather(engine.communicator, [tensor], name), FIRST)


def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """allgather() for a list of tensors, as one operation."""
    return list(derivatives.allgather(engine_of(process_set), list(tensors), name))


def grouped_allgather_async(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Start a grouped_allgather()."""
    engine = engine_of(process_set)
    return start(engine, Allgather(engine.communicator, list(tensors), name), list)


def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return a copy of the root's `tensor`. `root_rank` is a rank of the job, even in a process set."""
    engine = engine_of(process_set)
    return derivatives.broadcast(engine, tensor, name, root_in(engine, root_rank))


def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """broadcast() in place. Returns `tensor`."""
    engine = engine_of(process_set)
    engine.run(Broadcast(engine.communicator, [tensor], name, root_in(engine, root_rank), in_place=True))
    return tensor


def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Start a broadcast()."""
    engine = engine_of(process_set)
    operation = Broadcast(engine.communicator, [tensor], name, root_in(engine, root_rank), in_place=False)
    return start(engine, operation, FIRST)


def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle:
    """Start a broadcast_()."""
    engine = engine_of(process_set)
    operation = Broadcast(engine.communicator, [tensor], name, root_in(engine, root_rank), in_place=True)
    return start(engine, operation, lambda _: tensor)


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to each rank r, or equal shares, and concatenate the rows received.

    With `splits`, returns that tensor and the number of rows that came from each rank.
    """
    outputs = derivatives.alltoall(engine_of(process_set), tensor, name, splits)
    return outputs[0] if splits is None else _with_counts_beside(splits, outputs)


def _with_counts_beside(splits: Any, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return an alltoall's result, with the received counts on the device of `splits`."""
    rows, counts = outputs
    return rows, counts.to(splits.device) if isinstance(splits, Tensor) else counts


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start an alltoall(). Its result is always the pair."""
    engine = engine_of(process_set)
    finish = functools.partial(_with_counts_beside, splits)
    return start(engine, Alltoall(engine.communicator, tensor, name, splits), finish)


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Return this rank's rows of the reduction of every rank's `tensor`. The first ranks get any spare rows."""
    return grouped_reducescatter([tensor], name, compression, op, process_set, prescale_factor, postscale_factor)[0]


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Start a reducescatter()."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    engine = engine_of(process_set)
    return start(engine, Reducescatter(engine.communicator, [tensor], name, reduction), FIRST)


def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """reducescatter() for a list of tensors, as one operation."""
    engine, reduction = engine_of(process_set), reduction_of(op, prescale_factor, postscale_factor)
    return _while_compressed(
        compression, tensors, lambda each: derivatives.reducescatter(engine, each, name, reduction)
    )


def grouped_reducescatter_async(
    tensors: Iterable[Tensor],
    name: str | None = None,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Start a grouped_reducescatter()."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    engine = engine_of(process_set)
    return start(engine, Reducescatter(engine.communicator, list(tensors), name, reduction), list)


def gather(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor | None:
    """Return every rank's `tensor` on the root, concatenated along the first dimension, and None elsewhere."""
    engine = engine_of(process_set)
    return engine.run(Gather(tensor, name, root_in(engine, root_rank)))[0]


def scatter(
    tensor: Tensor | None, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Return this rank's share of the rows of the root's `tensor`. The first ranks get any spare rows.

    The other ranks pass None, or on a GPU any tensor of the device on which they want their share.
    """
    engine = engine_of(process_set)
    return engine.run(Scatter(engine.communicator, tensor, name, root_in(engine, root_rank)))[0]


def reduce(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    op: int = ReduceOp.Average,
    process_set: ProcessSet = global_process_set,
) -> Tensor | None:
    """Return the reduction of every rank's `tensor` on the root, and None elsewhere."""
    engine = engine_of(process_set)
    root = root_in(engine, root_rank)
    return engine.run(Reduce(engine.communicator, [tensor], name, reduction_of(op), root, in_place=False))[0]


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called barrier(), or has joined."""
    engine_of(process_set).run(Barrier())
