"""What every framework's elastic API stands on. Outside an elastic job, the membership never changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from horovod._core.ops import Barrier, HostUpdateCheck
from horovod._core.runtime import session
from horovod._core.runtime.process_sets import connected_engines, engine_of, global_process_set

_is_resetting = False  # not per thread, since a graph runs its collectives on threads of its own


def is_elastic() -> bool:
    return session.current().membership.is_elastic


def is_newcomer() -> bool:
    """Whether this worker was started for a job that is under way, and has not joined it yet."""
    return session.current().membership.is_provisional


def is_awaiting_sync() -> bool:
    """Whether this worker is a newcomer, or is in its reset callbacks.

    Its peers may not be running the same code, and the sync will make all alike, so it sets up and warms up alone.
    """
    return is_newcomer() or _is_resetting


@contextlib.contextmanager
def resetting() -> Iterator[None]:
    global _is_resetting
    _is_resetting = True
    try:
        yield
    finally:
        _is_resetting = False


def confirm_results() -> None:
    """A collective to call before saving: raise unless every rank's GPU has finished its collectives unharmed.

    NCCL's calls return before their work is done, and a peer that aborts its kernels can leave half a sum here.
    """
    engine = engine_of(global_process_set)
    if (
        engine.communicator.devices.is_asynchronous or engine.communicator.devices.orders_launches
    ):  # both are the same on every rank
        for each in connected_engines():
            each.wait_for_devices()
        engine.run(Barrier())


def has_membership_changed(is_ready: bool = True) -> bool:
    """A collective, with the same answer on every rank. The news waits until all of them are ready for a reset."""
    engine, current = engine_of(global_process_set), session.current()
    has_heard = current.watchdog is not None and current.watchdog.outdated_generation == current.membership.generation
    if has_changed := engine.run(HostUpdateCheck(has_heard, is_ready)):
        confirm_results()  # the present state is about to be saved
    return has_changed
