"""Starting a session, renewing it in an elastic job, and ending it. See [Note: Dormant sessions]."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from typing import Any

from horovod import _logging
from horovod._control.health import error_report
from horovod._core.bootstrap import (
    Membership,
    ParentWorker,
    close_coordinators,
    comes_from_fork_server,
    export_placement,
    hold_rank,
    is_multiprocessing_child,
    meet,
    meet_next_generation,
    mpi,
    own_host,
    parent_worker,
    release_rank,
)
from horovod._core.diagnostics import EXITED
from horovod._core.progress import progress
from horovod._core.runtime import process_sets
from horovod._core.runtime.process_set_table import disconnect
from horovod._core.runtime.process_sets import ProcessSet, global_process_set, registered
from horovod._core.runtime.registration import add_process_set
from horovod._core.runtime.session import (
    Session,
    all_sessions,
    current,
    dormant,
    finish_gpu_work,
    is_initialized,
    set_current,
)
from horovod._errors import ArgumentError, HorovodInternalError, MismatchError
from horovod._settings import NO_CHECKPOINTS, Settings

_log = logging.getLogger(__name__)
_lock = threading.RLock()
_has_inherited_rank = False  # The current session comes from _inherit_rank().
was_in_first_generation = False  # This worker has been in an elastic job's first generation.


def init(comm: Any = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Meet the job's other ranks. A script started with plain `python` is a job of size 1.

    `comm` limits the job to a list of ranks, or to an mpi4py communicator. `process_sets` are registered at once;
    "dynamic" is accepted, though add_process_set() always works. A second call does nothing until shutdown().
    """
    _logging.configure()
    with _lock:
        drop_inherited_rank()
        if is_initialized():
            return
        if isinstance(process_sets, str):
            if process_sets.lower() != "dynamic":
                raise ArgumentError(
                    f'process_sets must be a list of hvd.ProcessSet or "dynamic", not {process_sets!r}.'
                )
            process_sets = None
        settings = Settings.from_environment()
        shared = next((session for session in dormant if session.membership.launcher and session.is_usable), None)
        if shared is not None and comm is None:
            dormant.remove(shared)
            shared.settings = settings
            export_placement(shared.membership)
            _begin(shared)
        elif (parent := parent_worker()) is None:
            _begin(Session(settings, meet(comm, settings)))
        elif is_multiprocessing_child():  # Like a forked one, it may ask for its rank, and runs no collectives.
            _begin_as_loader(settings, parent)
            return
        else:
            _log.warning(
                "rank %d started this process, so hvd.init() makes it a job of its own, of size 1",
                parent.placement.rank,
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
        idle_flags = settings.flags_without_a_folder()
        if idle_flags and current().placement.rank == 0:
            _log.warning("WARNING: no checkpoint is kept, because %s needs a --checkpoint-dir", idle_flags[0])
        _log.info("rank %d of %d is initialized on %s", current().placement.rank, current().placement.size, own_host())


def _begin_as_loader(settings: Settings, parent: ParentWorker) -> None:
    _begin(Session(settings, Membership(parent.placement, is_homogeneous=parent.is_homogeneous)))
    global_process_set.ranks, process_sets.is_fork = list(range(parent.placement.size)), True


def _inherit_rank() -> None:
    """Give a worker's child its parent's rank without a call of init(), whichever way multiprocessing started it."""
    global _has_inherited_rank
    if is_multiprocessing_child() and (parent := parent_worker()):
        _begin_as_loader(current().settings if is_initialized() else Settings.from_environment(), parent)
        _has_inherited_rank = True


def drop_inherited_rank() -> None:
    """Call this before joining a job. Since its start, the child may have set the variables of a job of its own."""
    global _has_inherited_rank
    if _has_inherited_rank:
        _has_inherited_rank = process_sets.is_fork = False
        _begin(None)


def _add_global_set() -> None:
    try:
        current().sets.add(global_process_set)
    except HorovodInternalError:
        if not current().membership.is_elastic:
            raise
        registered[0] = global_process_set
        renew(has_state=True)


def _begin(session: Session | None) -> None:
    global was_in_first_generation
    set_current(session)
    was_in_first_generation |= session is not None and session.membership.generation == 0
    if session and session.membership.client:
        hold_rank(session.placement, session.membership.is_homogeneous)
    else:
        release_rank()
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
    with _lock:
        settings, watchdog = current().settings, current().watchdog
        if watchdog:
            watchdog.abort_if_broken()
        for process_set in registered.values():
            disconnect(process_set)
        current().close_groups()
        if default_group := current().default_group:
            default_group.destroy()
        membership = meet_next_generation(settings, has_state, progress.missed_commits)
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
    with _lock:
        if not is_initialized():
            return
        session, mismatch = current(), None
        if not process_sets.is_fork:
            finish_gpu_work(process_sets.connected_engines())
            mismatch = session.run_final_checks()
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
    if mismatch is not None:
        raise mismatch


def _exit() -> None:
    error_report.report_if_crashed()
    has_failed = hasattr(sys, "last_value")
    if Session.expects_checkpoints and not (Session.has_checkpointer or has_failed or process_sets.is_fork):
        _log.warning("WARNING: %s", NO_CHECKPOINTS)
    try:
        _leave(EXITED)
    except MismatchError as error:
        exit_with_failure(error)
    while dormant:
        dormant.pop().leave(EXITED)


def exit_with_failure(error: Exception) -> None:
    """End the process with a failure from an atexit handler, where an exception would leave the exit code at 0."""
    if hasattr(sys, "last_value"):  # The script has failed already.
        return
    traceback.print_exception(error.with_traceback(None))
    close_coordinators()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(1)


def leave_when_child_ends() -> None:
    """A process that multiprocessing has forked skips atexit, so it needs another way to leave the job in order."""
    if is_multiprocessing_child():
        multiprocessing.util.Finalize(None, _exit, exitpriority=1)
        multiprocessing.util.Finalize(None, close_coordinators, exitpriority=0)


def _disown_after_fork() -> None:
    """A forked child may ask for its rank, and must leave its parent's transports alone."""
    global _lock
    _lock = threading.RLock()
    process_sets.is_fork = is_initialized()
    for process_set in registered.values():
        process_set._engine = None
    for session in all_sessions():
        for group in session.groups:
            group.disown()
        session.groups = []
    dormant.clear()
    if comes_from_fork_server():  # The worker's rank may have changed since the server began. See [Note: Fork servers].
        drop_inherited_rank()
        _inherit_rank()


os.register_at_fork(after_in_child=_disown_after_fork)
atexit.register(_exit)
_inherit_rank()
