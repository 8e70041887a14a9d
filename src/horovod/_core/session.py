"""The state between init() and shutdown()."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

from horovod._control import last_words
from horovod._control.generation import StallLimits
from horovod._core import process_sets, tracing
from horovod._core.coordination import Agreement, ChangeCheck, broadcast_object
from horovod._core.engine import Engine
from horovod._core.launchers import mpi
from horovod._core.launchers.hosting import finish_step
from horovod._core.membership import Membership, meet, meet_next_generation, own_host
from horovod._core.process_sets import NOT_INITIALIZED, ProcessSet, engine_of, global_process_set, registered
from horovod._core.settings import Settings
from horovod._core.timeline import Timeline
from horovod._core.transport.channels import Channels
from horovod._core.transport.meeting import Meeting
from horovod._core.watchdog import watchdog_of
from horovod._errors import ArgumentError, HorovodInternalError


class Session:
    def __init__(self, settings: Settings, membership: Membership, timeline: Timeline | None = None) -> None:
        self.settings, self.membership, self.placement = settings, membership, membership.placement
        self._serials = itertools.count()
        client, title = membership.client, f"rank {self.placement.rank} on {own_host()}"
        self.timeline = timeline or Timeline(client, client.worker if client else 0, title, settings.is_reported)
        self.watchdog = watchdog_of(membership.client) if membership.client else None
        if self.watchdog and not membership.is_provisional:
            limits = StallLimits(not settings.is_stall_check_off, settings.stall_warning, settings.stall_limit)
            self.watchdog.enter(membership.key, membership.workers, own_host(), limits)

    def add(self, process_set: ProcessSet) -> None:
        """Register a set. Every rank does so in the same order, and the set's members connect."""
        ranks, size = process_set.ranks or [], self.placement.size
        is_too_large = bool(ranks) and ranks[-1] >= size and not self.membership.is_provisional
        if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or is_too_large:
            raise ArgumentError(f"A process set needs one or more distinct ranks below {size}, and got {ranks}.")
        if self.has_set(ranks):
            raise ArgumentError(f"A process set of ranks {ranks} is a duplicate. Use the one that exists.")
        number = next(number for number in itertools.count() if number not in registered)
        if not self.membership.is_provisional:
            self.connect(process_set)
        process_set.process_set_id, registered[number] = number, process_set

    def has_set(self, ranks: list[int] | None) -> bool:
        """A newcomer repeats the sets of the job's start, when the global one may have had another size."""
        sets = [each for number, each in registered.items() if number or not self.membership.is_provisional]
        return any(each.ranks == ranks for each in sets)

    def connect(self, process_set: ProcessSet) -> None:
        key, ranks = f"{self.membership.key}/{next(self._serials)}", process_set.ranks or []

        def open_channels(check_engine: Callable[[], None]) -> Channels:
            def keep_waiting() -> None:
                check_engine()
                if self.watchdog and process_set._engine is None:
                    self.watchdog.check(ranks)

            client, workers = self.membership.client, [self.membership.workers[rank] for rank in ranks]
            meeting = Meeting(client, key, workers, ranks, keep_waiting) if client else None
            return Channels(meeting, only_gloo=self.settings.transport == "gloo", instrument=tracing.instrument)

        if self.placement.rank in ranks:
            process_set._engine = Engine(tuple(ranks), open_channels)
            if self.watchdog:
                self.watchdog.watch(process_set._engine)
        if self.membership.client:
            finish_step(self.membership.client, key, self.membership.workers)

    def add_communicator(self, process_set: ProcessSet) -> None:
        """Register the set of each rank's communicator. After a Split() they differ, and some may be COMM_NULL."""
        client, workers = self.membership.client, list(self.membership.workers)
        members = mpi.world_ranks(process_set.mpi_comm, self.membership.launched)
        groups = [members]
        if client:
            key, ranks = f"{self.membership.key}/{next(self._serials)}", range(len(workers))
            groups = Meeting(client, key, workers, ranks, lambda: None).gather("communicators", members)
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

    def remove(self, number: int) -> None:
        process_set = registered.pop(number)
        if process_set is not global_process_set:
            process_set.process_set_id = None
        _disconnect(process_set)


def _disconnect(process_set: ProcessSet) -> None:
    engine, process_set._engine = process_set._engine, None
    if engine is not None:
        engine.close()


_session: Session | None = None
_lifecycle = threading.RLock()
is_founder = False  # this worker has been in an elastic job's first generation


def current() -> Session:
    if _session is None:
        raise ValueError(NOT_INITIALIZED)
    return _session


def is_initialized() -> bool:
    """Whether init() has been called, and shutdown() has not."""
    return _session is not None


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Meet the job's other ranks. A script started with plain `python` is a job of size 1.

    `comm` limits the job to a list of ranks, or to an mpi4py communicator. `process_sets` are registered at once;
    "dynamic" is accepted, though add_process_set() always works. A second call does nothing until shutdown().
    """
    with _lifecycle:
        if _session is not None:
            return
        if isinstance(process_sets, str):
            if process_sets.lower() != "dynamic":
                raise ArgumentError(
                    f'process_sets must be a list of hvd.ProcessSet or "dynamic", not {process_sets!r}.'
                )
            process_sets = None
        settings = Settings.from_environment()
        _begin(Session(settings, meet(comm, settings)))
        try:
            if settings.timeline not in (None, "DYNAMIC"):  # Horovod's word for "only on start_timeline()"
                start_timeline(str(settings.timeline), settings.marks_cycles)
            global_process_set.ranks = list(range(current().placement.size))
            global_process_set.mpi_comm = comm if mpi.is_communicator(comm) else None
            _add_global_set()
            for process_set in process_sets or ():
                # Horovod leaves a repeated set unregistered, and goes on.
                if process_set.mpi_comm is not None or not current().has_set(process_set.ranks):
                    add_process_set(process_set)
        except BaseException:
            shutdown()
            raise


def _add_global_set() -> None:
    try:
        current().add(global_process_set)
    except HorovodInternalError:
        if current().membership.generation is None:
            raise
        registered[0] = global_process_set
        renew(has_state=True)


def _begin(session: Session | None) -> None:
    global _session, is_founder
    _session = session
    is_founder |= session is not None and session.membership.generation == 0
    process_sets.own_rank = session.placement.rank if session else None
    is_provisional = session is not None and session.membership.is_provisional
    process_sets.join_job = functools.partial(renew, has_state=False) if is_provisional else None


def renew(has_state: bool) -> None:
    """Move to the next generation of an elastic job that loses no worker while it connects."""
    while True:
        with contextlib.suppress(HorovodInternalError):
            return _try_next_generation(has_state)


def _try_next_generation(has_state: bool) -> None:
    """Process sets keep their ranks, and go if the job has too few."""
    with _lifecycle:
        settings = current().settings
        for process_set in registered.values():
            _disconnect(process_set)
        membership = meet_next_generation(settings, has_state, ChangeCheck.missed)
        _begin(session := Session(settings, membership, current().timeline))
        global_process_set.ranks = list(range(size := session.placement.size))
        session.connect(global_process_set)
        # A newcomer has not seen the sets that were added or removed since the start.
        own = {number: each.ranks for number, each in registered.items() if number}
        agreed = dict(broadcast_object(own, 0, "process sets", global_process_set))
        for number, ranks in own.items():
            if agreed.get(number) != ranks or (ranks or [0])[-1] >= size:
                session.remove(number)
        for number, ranks in sorted(agreed.items()):
            if ranks[-1] < size:
                registered.setdefault(number, ProcessSet(ranks)).process_set_id = number
                session.connect(registered[number])


def shutdown() -> None:
    """Leave the job. Operations in flight fail, here and on the ranks that wait for this one."""
    _leave("called hvd.shutdown()")


def _leave(how: str) -> None:
    with _lifecycle:
        if _session is not None:
            if not process_sets.is_fork:
                _session.timeline.stop(for_followers_too=False)
                if _session.watchdog:
                    _session.watchdog.leave(how)
            for number in list(registered):
                _session.remove(number)
            _begin(None)


def _exit() -> None:
    last_words.report_if_crashed()
    _leave("exited")


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record every rank's operations in one Chrome trace. One rank's call is enough."""
    if not isinstance(file_path, str | os.PathLike):
        raise ArgumentError(f"start_timeline needs the name of a file, not {file_path!r}.")
    current().timeline.start(os.fspath(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """Stop recording. This rank's part is in the file when this returns."""
    current().timeline.stop()


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a set and return it. Every rank of the job must make the same call."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    is_listed = process_set.mpi_comm is None
    described = str(process_set.ranks) if is_listed else "a communicator"
    _agree("add_process_set", described)
    if is_listed:
        current().add(process_set)
    else:
        current().add_communicator(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set, and say whether that was possible. Every rank of the job must make the same call."""
    if not (number := process_set.process_set_id):
        return False
    _agree("remove_process_set", str(process_set.ranks))
    current().remove(number)
    return True


def _agree(kind: str, described: str) -> None:
    if not current().membership.is_provisional:  # a newcomer repeats what the others did when they started
        engine_of(global_process_set).run(Agreement(kind, {"the set": described}))


def _disown_after_fork() -> None:
    """A forked child may ask for its rank, and must leave its parent's transports alone."""
    global _lifecycle
    _lifecycle = threading.RLock()
    process_sets.is_fork = _session is not None
    for process_set in registered.values():
        process_set._engine = None


os.register_at_fork(after_in_child=_disown_after_fork)
atexit.register(_exit)
