"""What every framework's elastic API stands on. Outside an elastic job, the membership never changes."""

from __future__ import annotations

from horovod._core import session
from horovod._core.coordination import ChangeCheck
from horovod._core.process_sets import engine_of, global_process_set


def is_elastic() -> bool:
    return session.current().membership.generation is not None


def is_newcomer() -> bool:
    """Whether this worker was started for a job that is under way, and has not joined it yet."""
    return session.current().membership.is_provisional


def has_membership_changed(is_ready: bool = True) -> bool:
    """A collective, with the same answer on every rank. The news waits until all of them are ready for a reset."""
    engine, current = engine_of(global_process_set), session.current()
    has_heard = current.watchdog is not None and current.watchdog.outdated_generation == current.membership.generation
    return engine.run(ChangeCheck(has_heard, is_ready))
