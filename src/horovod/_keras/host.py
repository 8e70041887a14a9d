"""Each collective as a Python function on PyTorch tensors, for a graph to call.

A function looks up its engine each time that it runs, so a traced graph stays valid after an elastic reset.
"""

from __future__ import annotations

from collections.abc import Callable

from horovod._core import (
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    Engine,
    Operation,
    ProcessSet,
    Reducescatter,
    Reduction,
    engine_of,
    root_in,
)
from horovod._keras.arrays import HostFunction


def _host_function(process_set: ProcessSet, make: Callable[[Engine, list], Operation]) -> HostFunction:
    def run(tensors: list) -> list:
        engine = engine_of(process_set)  # An elastic reset replaces the engine, so it is not kept.
        return engine.run(make(engine, tensors))

    return run


def allreduce(reduction: Reduction, name: str | None, process_set: ProcessSet) -> HostFunction:
    return _host_function(
        process_set, lambda engine, each: Allreduce(engine.communicator, each, name, reduction, False)
    )


def allgather(name: str | None, process_set: ProcessSet) -> HostFunction:
    return _host_function(process_set, lambda engine, each: Allgather(engine.communicator, each, name))


def broadcast(root_rank: int, name: str | None, process_set: ProcessSet) -> HostFunction:
    return _host_function(
        process_set, lambda engine, each: Broadcast(engine.communicator, each, name, root_in(engine, root_rank), False)
    )


def alltoall(name: str | None, process_set: ProcessSet) -> HostFunction:
    """Takes a tensor and its splits."""
    return _host_function(process_set, lambda engine, each: Alltoall(engine.communicator, each[0], name, each[1]))


def reducescatter(reduction: Reduction, name: str | None, process_set: ProcessSet) -> HostFunction:
    return _host_function(process_set, lambda engine, each: Reducescatter(engine.communicator, each, name, reduction))
