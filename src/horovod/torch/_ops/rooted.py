"""Gather, scatter and reduce. `root_rank` is a rank of the job, even in a process set. None is differentiable."""

from __future__ import annotations

from torch import Tensor

from horovod._core import (
    Gather,
    ProcessSet,
    Reduce,
    ReduceOp,
    Scatter,
    engine_of,
    global_process_set,
    reduction_of,
    root_in,
)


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
