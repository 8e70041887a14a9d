"""Collectives as host functions. Each finds its engine when it runs, so a traced graph outlives an elastic reset."""

from __future__ import annotations

import weakref

from horovod._core.collectives import Allgather, Allreduce, Alltoall, Broadcast, Reducescatter
from horovod._core.engine import Engine
from horovod._core.process_sets import ProcessSet, engine_of, root_in
from horovod._core.reduction import Reduction
from horovod._keras.arrays import HostFunction


class Tally:
    """Counts that agree across ranks: they start anew after an elastic reset, and after join()."""

    def __init__(self) -> None:
        self._counts: weakref.WeakKeyDictionary[Engine, tuple[int, int]] = weakref.WeakKeyDictionary()

    def next(self, engine: Engine) -> int:
        joins, count = self._counts.get(engine, (0, 0))
        count = count + 1 if joins == engine.joins else 1
        self._counts[engine] = engine.joins, count
        return count


def allreduce(reduction: Reduction, name: str | None, process_set: ProcessSet) -> HostFunction:
    def run(tensors: list) -> list:
        engine = engine_of(process_set)
        return engine.run(Allreduce(engine.channels, tensors, name, reduction, in_place=False))

    return run


def allgather(name: str | None, process_set: ProcessSet) -> HostFunction:
    return lambda tensors: engine_of(process_set).run(Allgather(tensors, name))


def broadcast(root_rank: int, name: str | None, process_set: ProcessSet) -> HostFunction:
    def run(tensors: list) -> list:
        engine = engine_of(process_set)
        return engine.run(Broadcast(tensors, name, root_in(engine, root_rank), in_place=False))

    return run


def alltoall(name: str | None, process_set: ProcessSet) -> HostFunction:
    """Takes a tensor and its splits."""

    def run(tensors: list) -> list:
        engine = engine_of(process_set)
        return engine.run(Alltoall(engine.channels, tensors[0], name, tensors[1]))

    return run


def reducescatter(reduction: Reduction, name: str | None, process_set: ProcessSet) -> HostFunction:
    return lambda tensors: engine_of(process_set).run(Reducescatter(tensors, name, reduction))
