"""The state between init() and shutdown().

[Note: Dormant sessions]
A group of the torch.distributed back end needs a session too, for its coordinator and its watchdog. It uses that of
hvd.init() if there is one. Otherwise it opens a dormant session, which Horovod's API does not see. If that session
covers the whole job, a later hvd.init() takes it over, so that one watchdog sees the calls of both APIs. In the same
way, hvd.shutdown() leaves its session dormant while a group of all its ranks is open.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import itertools
import logging
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from horovod import _logging
from horovod._control import Placement
from horovod._control.health import StallLimits, error_report
from horovod._core.bootstrap import (
    Membership,
    close_coordinators,
    export_placement,
    hold_rank,
    is_multiprocessing_child,
    meet,
    meet_next_generation,
    mpi,
    own_host,
    parents_placement,
)
from horovod._core.diagnostics import SampleSender, Timeline, watchdog_of
from horovod._core.engine import Engine
from horovod._core.ops import Agreement, commit_tracker
from horovod._core.runtime import process_sets
from horovod._core.runtime.groups import Group
from horovod._core.runtime.job_engine import JobContext
from horovod._core.runtime.process_set_table import ProcessSetTable, disconnect
from horovod._core.runtime.process_sets import NOT_INITIALIZED, ProcessSet, engine_of, global_process_set, registered
from horovod._core.transport import prepare_devices
from horovod._errors import ArgumentError, HorovodInternalError
from horovod._settings import Settings

_log = logging.getLogger(__name__)


class DefaultGroup(NamedTuple):
    """The group of hvd.init_process_group(), which ends with its session and is made anew in the next generation."""

    destroy: Callable[[], None]
    create: Callable[[], None]


class Session:
    """This process's state in one generation of a job."""

    def __init__(self, settings: Settings, membership: Membership, timeline: Timeline | None = None) -> None:
        self.settings, self.membership, self.placement = settings, membership, membership.placement
        client, title = membership.client, f"rank {self.placement.rank} on {own_host()}"
        self.timeline = timeline or Timeline(client, client.worker if client else 0, title, settings.is_reported)
        self.watchdog = watchdog_of(membership.client) if membership.client else None
        self.samples: SampleSender | None = None  # None where the checks for mistakes are off
        if client and settings.has_checks and self.placement.size > 1 and not membership.is_provisional:
            self.samples = SampleSender(client, membership.key, self.placement.rank)
        address = client.address if client else None
        prepare_devices(address, self.placement.rank, self.placement.local_size, settings.transport)
        self.context = JobContext(settings, membership, self.watchdog)
        self.sets = ProcessSetTable(self.context)
        self.groups: list[Group] = []  # the open groups of the torch.distributed back end
        self.serials = itertools.count()  # numbers the groups of hvd.init_process_group()
        self.default_group: DefaultGroup | None = None
        if self.watchdog and not membership.is_provisional:
            limits = StallLimits(not settings.is_stall_check_off, settings.stall_warning, settings.stall_limit)
            self.watchdog.enter(membership.key, membership.workers, own_host(), limits, membership.is_elastic)

    @property
    def is_usable(self) -> bool:
        """Whether new groups can be connected in it."""
        return self.watchdog is None or self.watchdog.is_in_good_standing(self.membership.key)

    def start_timeline_if_asked(self) -> None:
        # In Horovod, DYNAMIC means that only start_timeline() starts it.
        if self.settings.timeline not in (None, "DYNAMIC"):
            self.timeline.start(str(self.settings.timeline), self.settings.marks_cycles)

    def close_groups(self) -> None:
        while self.groups:
            self.groups.pop().close()

    def leave(self, how: str) -> None:
        finish_gpu_work([engine for group in self.groups for engine in group.engines])
        if self.samples:
            self.samples.finish()
        self.timeline.stop(for_followers_too=False)
        if self.watchdog:
            self.watchdog.leave(how)
        self.close_groups()


_session: Session | None = None
dormant: list[Session] = []  # See [Note: Dormant sessions].
_lifecycle = threading.RLock()
was_in_first_generation = False  # This worker has been in an elastic job's first generation.


def current() -> Session:
    if _session is None:
        raise ValueError(NOT_INITIALIZED)
    return _session


def all_sessions() -> list[Session]:
    return [*([_session] if _session else []), *dormant]


def is_initialized() -> bool:
    """Whether init() has been called, and shutdown() has not."""
    return _session is not None


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Meet the job's other ranks. A script started with plain `python` is a job of size 1.

    `comm` limits the job to a list of ranks, or to an mpi4py communicator. `process_sets` are registered at once;
    "dynamic" is accepted, though add_process_set() always works. A second call does nothing until shutdown().
    """
    _logging.configure()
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
        shared = next((each for each in dormant if each.membership.launcher and each.is_usable), None)
        if shared is not None and comm is None:
            dormant.remove(shared)
            shared.settings = settings
            export_placement(shared.membership)
            _begin(shared)
        elif (parent := parents_placement()) is None:
            _begin(Session(settings, meet(comm, settings)))
        elif is_multiprocessing_child():  # Like a forked one, it may ask for its rank, and runs no collectives.
            _begin_as_loader(settings, parent)
            return
        else:
            _log.warning(
                "rank %d started this process, so hvd.init() makes it a job of its own, of size 1", parent.rank
            )
            _begin(Session(settings := dataclasses.replace(settings, timeline=None), Membership()))
        try:
            current().start_timeline_if_asked()
            global_process_set.ranks = list(range(current().placement.size))
            global_process_set.mpi_comm = comm if mpi.is_communicator(comm) else None
            _add_global_set()
            for process_set in process_sets or ():
                # Horovod leaves a repeated set unregistered, and goes on.
                if process_set.mpi_comm is not None or not current().sets.has_set(process_set.ranks):
                    add_process_set(process_set)
        except BaseException:
            shutdown()
            raise
        _log.info("rank %d of %d is initialized on %s", current().placement.rank, current().placement.size, own_host())


def _begin_as_loader(settings: Settings, parent: Placement) -> None:
    _begin(Session(settings, Membership(parent)))
    global_process_set.ranks, process_sets.is_fork = list(range(parent.size)), True


def _add_global_set() -> None:
    try:
        current().sets.add(global_process_set)
    except HorovodInternalError:
        if not current().membership.is_elastic:
            raise
        registered[0] = global_process_set
        renew(has_state=True)


def _begin(session: Session | None) -> None:
    global _session, was_in_first_generation
    _session = session
    was_in_first_generation |= session is not None and session.membership.generation == 0
    hold_rank(session.placement if session and session.membership.client else None)
    process_sets.own_rank = session.placement.rank if session else None
    is_provisional = session is not None and session.membership.is_provisional
    process_sets.join_job = functools.partial(renew, has_state=False) if is_provisional else None


def renew(has_state: bool) -> None:
    """Move to the next generation of an elastic job. If that one breaks while it connects, try the one after.

    The coordinator hears of each such failure, and the launcher prints it. See [Note: Checking the links].
    """
    while True:
        with contextlib.suppress(HorovodInternalError):
            return _try_next_generation(has_state)


def _try_next_generation(has_state: bool) -> None:
    with _lifecycle:
        settings, watchdog = current().settings, current().watchdog
        if watchdog:
            watchdog.abort_if_broken()
        for process_set in registered.values():
            disconnect(process_set)
        current().close_groups()
        if default_group := current().default_group:
            default_group.destroy()
        membership = meet_next_generation(settings, has_state, commit_tracker.missed)
        _begin(Session(settings, membership, current().timeline))
        current().default_group = default_group
        current().sets.carry_over()
        if default_group:
            default_group.create()
        placement = membership.placement
        _log.info("joined generation %s as rank %d of %d", membership.generation, placement.rank, placement.size)


def shutdown() -> None:
    """Leave the job. Operations in flight fail, here and on the ranks that wait for this one."""
    _leave("called hvd.shutdown()", may_stay_dormant=True)


def _leave(how: str, may_stay_dormant: bool = False) -> None:
    with _lifecycle:
        if (session := _session) is None:
            return
        if not process_sets.is_fork:
            finish_gpu_work(process_sets.connected_engines())
            if may_stay_dormant and session.default_group:
                session.default_group.destroy()
            has_world = any(len(group.ranks) == session.placement.size for group in session.groups)
            if may_stay_dormant and has_world and not session.membership.is_elastic:
                dormant.append(session)
            else:
                session.leave(how)
        for number in list(registered):
            session.sets.remove(number)
        _begin(None)


def finish_gpu_work(engines: Sequence[Engine]) -> None:
    """Wait for the kernels while the watchdog can still name a rank that holds them up. Abort all if one fails."""
    try:
        for engine in engines:
            if engine.communicator.devices.is_asynchronous:
                engine.wait_for_devices()
    except RuntimeError:
        for engine in engines:
            engine.communicator.devices.abort()


def _exit() -> None:
    error_report.report_if_crashed()
    _leave("exited")
    while dormant:
        dormant.pop().leave("exited")


def leave_when_child_ends() -> None:
    """A process that multiprocessing has forked skips atexit, so it needs another way to leave the job in order."""
    if is_multiprocessing_child():
        multiprocessing.util.Finalize(None, _exit, exitpriority=1)
        multiprocessing.util.Finalize(None, close_coordinators, exitpriority=0)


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
        current().sets.add(process_set)
    else:
        current().sets.add_communicator(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a set, and say whether that was possible. Every rank of the job must make the same call."""
    if not (number := process_set.process_set_id):
        return False
    _agree("remove_process_set", str(process_set.ranks))
    if process_set._engine is not None and process_set._engine.communicator.devices.is_asynchronous:
        process_set._engine.wait_for_devices()
    current().sets.remove(number)
    return True


def _agree(kind: str, described: str) -> None:
    if not current().membership.is_provisional:  # A newcomer only repeats what the others did when they started.
        engine_of(global_process_set).run(Agreement(kind, {"the set": described}))


def _disown_after_fork() -> None:
    """A forked child may ask for its rank, and must leave its parent's transports alone."""
    global _lifecycle
    _lifecycle = threading.RLock()
    process_sets.is_fork = _session is not None
    for process_set in registered.values():
        process_set._engine = None
    for session in all_sessions():
        for group in session.groups:
            group.disown()
        session.groups = []
    dormant.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
atexit.register(_exit)
