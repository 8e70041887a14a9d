"""The job to which a torch.distributed script reports, though it may use nothing else of Roundel's.

It is the session of hvd.init() or of the roundel back end, if there is one. Otherwise a worker of horovodrun connects
to the coordinator by itself, and waits for no other rank. Under another launcher, the ranks first meet to start one.
"""

from __future__ import annotations

import atexit
import itertools
import multiprocessing.util
import os
from typing import NamedTuple

import torch.distributed as dist

from horovod import _logging
from horovod._control import ELASTIC_WORKER, Credentials, Placement
from horovod._control.rpc import Client
from horovod._core.bootstrap import (
    HOROVODRUN,
    Membership,
    connect,
    detect,
    hold_rank,
    is_multiprocessing_child,
    meet_group,
    own_host,
    parents_placement,
    report_connected,
)
from horovod._core.diagnostics import EXITED, SampleSender, Watchdog, watchdog_of
from horovod._core.runtime import process_sets, session
from horovod._errors import ArgumentError
from horovod._settings import Settings

_MEETING_SECONDS = 600.0


class WatchedJob(NamedTuple):
    key: str  # It changes whenever the ranks meet again.
    placement: Placement
    settings: Settings
    client: Client
    watchdog: Watchdog
    samples: SampleSender | None  # None where the checks for mistakes are off


_own: WatchedJob | None = None
_serials = itertools.count()


def current() -> WatchedJob | None:
    for candidate in session.all_sessions():
        membership, watchdog = candidate.membership, candidate.watchdog
        if membership.client and watchdog and candidate.is_usable and not process_sets.is_fork:
            settings, samples = candidate.settings, candidate.samples
            return WatchedJob(membership.key, membership.placement, settings, membership.client, watchdog, samples)
    return _own if _own and _own.watchdog.is_generation_usable(_own.key) else None


def join(rank: int, size: int, store: dist.Store | None = None) -> WatchedJob | None:
    """Return the job in which this process has that rank, or None. With a `store`, all ranks call this together."""
    if (job := current()) is not None:
        return job if job.placement[:2] == (rank, size) else None
    if parents_placement() is not None or ELASTIC_WORKER in os.environ:
        return None
    settings, credentials = Settings.from_environment(), Credentials.from_environment(os.environ)
    if credentials is not None and _is_worker_of_horovodrun(rank, size):
        client, key = connect(credentials, rank, settings), f"watched/{next(_serials)}"
        return _enter(settings, Membership(Placement.from_environment(os.environ), client, range(size), key))
    if store is None or size == 1:
        return None
    key, membership, _ = meet_group(store, rank, size, [], False, settings, _MEETING_SECONDS, lambda: None)
    job = _enter(settings, membership)
    report_connected(job.client, key, membership.workers)
    return job


def _is_worker_of_horovodrun(rank: int, size: int) -> bool:
    try:
        launch = detect()
    except ArgumentError:  # The script has changed the launcher's variables, for a job of its own.
        return False
    return launch is not None and (launch.launcher, launch.rank, launch.size) == (HOROVODRUN, rank, size)


def _enter(settings: Settings, membership: Membership) -> WatchedJob:
    global _own
    _logging.configure()
    client, placement = membership.client, membership.placement
    assert client is not None
    samples = SampleSender(client, membership.key, placement.rank) if settings.has_checks else None
    _own = WatchedJob(membership.key, placement, settings, client, watchdog_of(client), samples)
    _own.watchdog.enter(membership.key, membership.workers, settings, own_host(), False, is_only_watched=True)
    hold_rank(placement, is_homogeneous=True)
    if is_multiprocessing_child():  # Such a process skips atexit.
        multiprocessing.util.Finalize(None, _leave, exitpriority=1)
    return _own


@atexit.register
def _leave() -> None:
    if _own is not None and _own.watchdog.is_generation_usable(_own.key):
        if _own.samples is not None:
            _own.samples.finish()
        _own.watchdog.leave(EXITED)


def _forget() -> None:
    global _own
    _own = None


os.register_at_fork(after_in_child=_forget)
