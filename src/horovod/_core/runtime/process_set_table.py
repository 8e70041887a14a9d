"""Registering the process sets of one generation, and connecting their members."""

from __future__ import annotations

import itertools

from horovod._control.health import name_group
from horovod._core.bootstrap import CoordinatorStore, mpi, report_connected
from horovod._core.ops import AnnounceProcessSet
from horovod._core.runtime.groups import Group
from horovod._core.runtime.job_engine import JobContext
from horovod._core.runtime.objects import broadcast_object
from horovod._core.runtime.process_sets import ProcessSet, engine_of, global_process_set, registered
from horovod._core.transport import Rendezvous
from horovod._errors import ArgumentError


class ProcessSetTable:
    def __init__(self, context: JobContext) -> None:
        self._context, self._membership, self._placement = context, context.membership, context.membership.placement
        self._serials = itertools.count()

    def add(self, process_set: ProcessSet) -> None:
        """Register a set. Every rank does so in the same order, and the set's members connect."""
        ranks, size = process_set.ranks or [], self._placement.size
        is_too_large = bool(ranks) and ranks[-1] >= size and not self._membership.is_provisional
        if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or is_too_large:
            raise ArgumentError(f"A process set needs one or more distinct ranks below {size}, and got {ranks}.")
        if self.has_set(ranks):
            raise ArgumentError(f"A process set of ranks {ranks} is a duplicate. Use the one that exists.")
        number = next(number for number in itertools.count() if number not in registered)
        if not self._membership.is_provisional:
            self.connect(process_set)
        process_set.process_set_id, registered[number] = number, process_set

    def has_set(self, ranks: list[int] | None) -> bool:
        """Whether a set of these ranks is registered.

        On a newcomer the global set does not count. A newcomer repeats the calls of the job's start, when the global
        set may have had another size.
        """
        is_newcomer = self._membership.is_provisional
        return any(known.ranks == ranks for number, known in registered.items() if number or not is_newcomer)

    def connect(self, process_set: ProcessSet) -> None:
        key, ranks = f"{self._membership.key}/{next(self._serials)}", process_set.ranks or []
        is_global = process_set is global_process_set
        if not is_global:
            engine_of(global_process_set).run(AnnounceProcessSet())
        if self._placement.rank in ranks:
            group = Group(self._context, ranks, key, name_group(ranks, is_global))
            group.connect(orders_launches=not is_global)
            process_set._engine = group
            group.watch()
        if self._membership.client:
            report_connected(self._membership.client, key, self._membership.workers)

    def add_communicator(self, process_set: ProcessSet) -> None:
        """Register the set of each rank's communicator. After a Split() they differ, and some may be COMM_NULL."""
        client, workers = self._membership.client, list(self._membership.workers)
        members = mpi.world_ranks(process_set.mpi_comm, self._membership.launched)
        groups = [members]
        if client:
            key, ranks = f"{self._membership.key}/{next(self._serials)}", range(len(workers))
            rendezvous = Rendezvous(CoordinatorStore(client), key, workers, ranks, lambda: None)
            groups = rendezvous.gather("communicators", members)
        if not any(groups) or not {worker for group in groups for worker in group} <= set(workers):
            raise ArgumentError(
                "A process set's communicator needs members, all from the communicator given to init()."
            )
        own = members or next(filter(None, groups))
        for group in sorted({tuple(sorted(group)) for group in groups if group}):
            each = process_set if set(group) == set(own) else ProcessSet([])
            each.ranks = sorted(map(workers.index, group))
            if twin := next((other for other in registered.values() if other.ranks == each.ranks), None):
                each.process_set_id, each._engine = twin.process_set_id, twin._engine
            else:
                self.add(each)

    def carry_over(self) -> None:
        """Reconnect the previous generation's sets. Each keeps its ranks, and is removed if the job now has too few."""
        global_process_set.ranks = list(range(size := self._placement.size))
        self.connect(global_process_set)
        # A newcomer has not seen the sets that were added or removed since the start.
        own = {number: process_set.ranks for number, process_set in registered.items() if number}
        agreed = dict(broadcast_object(own, 0, "process sets", global_process_set))
        for number, ranks in own.items():
            if agreed.get(number) != ranks or (ranks or [0])[-1] >= size:
                self.remove(number)
        for number, ranks in sorted(agreed.items()):
            if ranks[-1] < size:
                registered.setdefault(number, ProcessSet(ranks)).process_set_id = number
                self.connect(registered[number])

    def remove(self, number: int) -> None:
        process_set = registered.pop(number)
        if process_set is not global_process_set:
            process_set.process_set_id = None
        disconnect(process_set)


def disconnect(process_set: ProcessSet) -> None:
    engine, process_set._engine = process_set._engine, None
    if engine is not None:
        engine.close()
