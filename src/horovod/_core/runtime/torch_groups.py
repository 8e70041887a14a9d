"""Opening and closing the groups of the torch.distributed back end. See [Note: Dormant sessions]."""

from __future__ import annotations

import torch.distributed as dist

from horovod import _logging
from horovod._control.health import TORCH_GROUP, name_group
from horovod._core.bootstrap import Membership, hold_rank, meet_group, parents_placement, report_connected
from horovod._core.ops import Agreement
from horovod._core.runtime import lifecycle, process_sets, session
from horovod._core.runtime.groups import Group
from horovod._core.runtime.session import Session
from horovod._core.transport import private_store
from horovod._errors import HorovodInternalError
from horovod._settings import Settings

_NOT_JOINED = (
    "this worker has yet to join its elastic job. Make the call inside the function that hvd.elastic.run wraps"
)
_default_store: dist.Store | None = None  # It is kept alive here. See [Note: Private store].


def open_group(store: dist.Store, rank: int, size: int, is_world: bool, title: str, timeout: float) -> Group:
    """Connect a group. All members call this together. `is_world` says that it has all ranks of the default group."""
    _logging.configure()
    lifecycle.drop_inherited_rank()
    if session.is_initialized() and session.current().membership.is_provisional:
        raise HorovodInternalError(f"A process group cannot be made: {_NOT_JOINED}.")
    sessions = [candidate for candidate in session.all_sessions() if candidate.is_usable and not process_sets.is_fork]
    may_be_whole_job = is_world and not session.is_initialized() and parents_placement() is None
    settings, jobs = Settings.from_environment(), [usable.membership for usable in sessions]

    def keep_waiting() -> None:
        for usable in sessions:  # PyTorch's store does not notice a lost rank.
            if usable.watchdog:
                usable.watchdog.check(range(usable.placement.size))

    key, membership, ranks = meet_group(store, rank, size, jobs, may_be_whole_job, settings, timeout, keep_waiting)
    home = next((usable for usable in sessions if usable.membership is membership), None) or _open(settings, membership)
    group = _connect(home, ranks, key, title)
    group.timeout = timeout
    return group


def _connect(home: Session, ranks: list[int], key: str, title: str) -> Group:
    group, membership = _add(home, ranks, key, title), home.membership
    try:
        group.connect()
    except BaseException:
        close_group(group)
        raise
    group.watch()
    if membership.client:
        report_connected(membership.client, key, [membership.workers[rank] for rank in ranks])
    return group


def _open(settings: Settings, membership: Membership) -> Session:
    # A process records one timeline, which belongs to the whole job.
    others = [] if membership.launcher else session.all_sessions()
    opened = Session(settings, membership, others[0].timeline if others else None)
    session.dormant.append(opened)
    lifecycle.leave_when_child_ends()
    if membership.launcher:
        if membership.client:
            hold_rank(membership.placement, membership.is_homogeneous)
        opened.start_timeline_if_asked()
    return opened


def _add(home: Session, ranks: list[int], key: str, title: str) -> Group:
    is_global = ranks == list(range(home.placement.size))
    group = Group(home.context, ranks, key, name_group(ranks, is_global, title, f"{key}/{TORCH_GROUP}"))
    home.groups.append(group)
    return group


def close_group(group: Group) -> None:
    """Close a group unless it is closed already. Its session stays, for the groups that may follow."""
    for open_session in session.all_sessions():
        if group in open_session.groups:
            session.finish_gpu_work(group.engines)
            open_session.groups.remove(group)
            group.close()


def open_default_group() -> tuple[Group, dist.Store]:
    """Connect a group of all ranks of hvd.init()'s job, and a store for PyTorch. All ranks call this together."""
    global _default_store
    current = session.current()
    ranks, key = list(range(current.placement.size)), f"{current.membership.key}/default{next(current.serials)}"
    if current.membership.is_provisional:
        group = _add(current, ranks, key, "")
        group.fail(HorovodInternalError(_NOT_JOINED))
        return group, dist.HashStore()
    process_sets.engine_of(process_sets.global_process_set).run(Agreement("init_process_group", {}))
    group = _connect(current, ranks, key, "")
    _default_store = private_store(group.rendezvous("/store"))
    _default_store.set_timeout(dist.default_pg_timeout)
    return group, _default_store
