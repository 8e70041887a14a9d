"""The state between init() and shutdown()."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import logging
import os
import threading
from collections.abc import Iterable
from typing import Any

from horovod import _logging
from horovod._control import Placement
from horovod._control.health import StallLimits, error_report
from horovod._core.bootstrap import (
    Membership,
    hold_rank,
    is_multiprocessing_child,
    meet,
    meet_next_generation,
    mpi,
    own_host,
    parents_placement,
)
from horovod._core.diagnostics import SampleSender, Timeline, watchdog_of
from horovod._core.ops import Agreement, commit_tracker
from horovod._core.runtime import process_sets
from horovod._core.runtime.process_set_table import ProcessSetTable, disconnect
from horovod._core.runtime.process_sets import NOT_INITIALIZED, ProcessSet, engine_of, global_process_set, registered
from horovod._core.transport import prepare_devices
from horovod._errors import ArgumentError, HorovodInternalError
from horovod._settings import Settings

_log = logging.getLogger(__name__)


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
        self.sets = ProcessSetTable(settings, membership, self.watchdog)
        if self.watchdog and not membership.is_provisional:
            limits = StallLimits(not settings.is_stall_check_off, settings.stall_warning, settings.stall_limit)
            self.watchdog.enter(membership.key, membership.workers, own_host(), limits, membership.is_elastic)


_session: Session | None = None
_lifecycle = threading.RLock()
was_in_first_generation = False  # This worker has been in an elastic job's first generation.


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
        if (parent := parents_placement()) is None:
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
            # In Horovod, DYNAMIC means that only start_timeline() starts it.
            if settings.timeline not in (None, "DYNAMIC"):
                start_timeline(str(settings.timeline), settings.marks_cycles)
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
        membership = meet_next_generation(settings, has_state, commit_tracker.missed)
        _begin(Session(settings, membership, current().timeline))
        current().sets.carry_over()
        placement = membership.placement
        _log.info("joined generation %s as rank %d of %d", membership.generation, placement.rank, placement.size)


def shutdown() -> None:
    """Leave the job. Operations in flight fail, here and on the ranks that wait for this one."""
    _leave("called hvd.shutdown()")


def _leave(how: str) -> None:
    with _lifecycle:
        if _session is not None:
            if not process_sets.is_fork:
                _finish_gpu_work()
                if _session.samples:
                    _session.samples.finish()
                _session.timeline.stop(for_followers_too=False)
                if _session.watchdog:
                    _session.watchdog.leave(how)
            for number in list(registered):
                _session.sets.remove(number)
            _begin(None)


def _finish_gpu_work() -> None:
    """Wait for the kernels while the watchdog can still name a rank that holds them up. Abort all if one fails."""
    engines = process_sets.connected_engines()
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


os.register_at_fork(after_in_child=_disown_after_fork)
atexit.register(_exit)
