"""Groups of ranks that run collectives together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from horovod._control import name_ranks
from horovod._core.bootstrap import mpi
from horovod._core.engine import Engine
from horovod._core.runtime.groups import Group
from horovod._errors import ArgumentError

NOT_INITIALIZED = "Horovod has not been initialized in this process. Call hvd.init() first."


class ProcessSet:
    """A set of ranks. Register it with init(process_sets=...) or add_process_set() before using it."""

    __module__ = "horovod.common.process_sets"  # See [Note: Pickled names].

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        self._engine: Group | None = None  # is set only on the set's members
        if mpi.is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ArgumentError(
                f"A ProcessSet is made from a list of ranks or an mpi4py communicator, not from {ranks_or_comm!r}."
            ) from None

    def size(self) -> int | None:
        """The number of ranks in the set, or None if it is not registered."""
        if self.process_set_id is None:
            return None
        _own_rank()
        return len(self.ranks or ())

    def rank(self) -> int | None:
        """This rank's place in the set, or None if it is not registered. Raises outside the set."""
        if self.process_set_id is None:
            return None
        if self.ranks is None or not self.included():
            raise _outsider(self)
        return self.ranks.index(_own_rank())

    def included(self) -> bool | None:
        """Whether this rank is in the set, or None if its ranks are not known yet."""
        return None if self.ranks is None else _own_rank() in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm={self.mpi_comm})"

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, or a set that is pickled to another worker, refers to the set with these ranks that is registered
        # there.
        return find_process_set, (None if self is global_process_set else self.ranks,)


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

registered: dict[int, ProcessSet] = {}
own_rank: int | None = None
is_fork = False
# This is set while a newcomer to an elastic job has yet to join it. Its first collective calls it.
join_job: Callable[[], None] | None = None


def find_process_set(ranks: list[int] | None) -> ProcessSet:
    """Return the registered set with these ranks, or else a new one. None means the global set."""
    if ranks is None:
        return global_process_set
    return next((known for known in registered.values() if known.ranks == ranks), None) or ProcessSet(ranks)


find_process_set.__module__ = ProcessSet.__module__


def _own_rank() -> int:
    if own_rank is None:
        raise ValueError(NOT_INITIALIZED)
    return own_rank


def _outsider(process_set: ProcessSet) -> ArgumentError:
    return ArgumentError(
        f"rank {own_rank} is not in this process set ({name_ranks(process_set.ranks or ())}). "
        "Make the call only where process_set.included() is true."
    )


def unregistered_error(process_set: ProcessSet) -> ArgumentError:
    return ArgumentError(f"{process_set} is not registered. Pass it to hvd.add_process_set() on every rank.")


def check_process_set(argument: Any) -> None:
    if not isinstance(argument, ProcessSet):
        raise ArgumentError(f"process_set must be an hvd.ProcessSet, not {argument!r}.")


def engine_if_member(process_set: ProcessSet) -> Group | None:
    """Return a process set's engine, or None unless this rank is a connected member of the set."""
    return process_set._engine


def engine_of(process_set: ProcessSet) -> Group:
    """Return a process set's engine, or raise an error that says why this rank cannot use the set."""
    if (engine := getattr(process_set, "_engine", None)) is not None:
        return engine
    _own_rank()
    check_process_set(process_set)
    if is_fork:
        raise ArgumentError("A forked process, such as a data loader's worker, cannot run collectives. Its parent can.")
    if join_job is not None:
        join_job()
        return engine_of(process_set)
    if process_set.process_set_id is None:
        raise unregistered_error(process_set)
    raise _outsider(process_set)


def connected_engines() -> list[Engine]:
    """The engine of each process set that this rank is in, and of each of their pairs."""
    groups = (process_set._engine for process_set in registered.values())
    return [engine for group in groups if group is not None for engine in group.engines]


def root_in(engine: Engine, root_rank: Any) -> tuple[int, int]:
    """Return a root's hvd.rank(), and its index in the process set."""
    index = index_in(engine, root_rank, "root_rank")
    return engine.ranks[index], index


def index_in(engine: Engine, rank: Any, argument: str) -> int:
    """Return the index in the process set of the hvd.rank() that the caller gave as `argument`."""
    try:
        return engine.ranks.index(operator.index(rank))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{argument} {rank!r} is out of range: it must be one of this process set's {name_ranks(engine.ranks)}."
        ) from None
