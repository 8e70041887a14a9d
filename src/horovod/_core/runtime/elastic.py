"""The parts of elastic training that every framework's API uses. In a fixed job, the membership never changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from horovod._core.ops import Barrier, HostUpdateCheck
from horovod._core.runtime import session
from horovod._core.runtime.process_sets import connected_engines, engine_of, global_process_set

_is_resetting = False  # It is not per thread, since a graph runs its collectives on threads of its own.


def is_elastic() -> bool:
    return session.current().membership.is_elastic


def is_newcomer() -> bool:
    """Whether this worker was started for a job that is under way, and has not joined it yet."""
    return session.current().membership.is_provisional


def is_awaiting_sync() -> bool:
    """Whether this worker is a newcomer, or is running its reset callbacks.

    Its peers may not be running the same code, so it must set up and warm up without collectives. The state sync that
    follows makes all ranks equal.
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
    """Raise unless every rank's GPU has finished its collectives without a fault. All ranks call it before saving.

    A collective on a GPU returns before its work is done, and a peer that aborts its kernels can leave a partial sum
    here.
    """
    engine = engine_of(global_process_set)
    devices, current = engine.communicator.devices, session.current()
    if devices.is_asynchronous or devices.orders_launches or current.default_group:  # All ranks agree on these.
        for connection in [*connected_engines(), *current.groups]:
            connection.wait_for_devices()
        engine.run(Barrier())


def has_membership_changed(is_ready: bool = True) -> bool:
    """Whether workers are to be added or removed. All ranks call it together, and get the same answer.

    The answer stays false until every rank passes `is_ready`.
    """
    engine, current = engine_of(global_process_set), session.current()
    has_heard = current.watchdog is not None and current.watchdog.outdated_generation == current.membership.generation
    if has_changed := engine.run(HostUpdateCheck(has_heard, is_ready)):
        confirm_results()  # The present state is about to be saved.
    return has_changed
