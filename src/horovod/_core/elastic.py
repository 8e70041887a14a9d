"""What every framework's elastic API stands on. Outside an elastic job, the membership never changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from horovod._core import session
from horovod._core.commits import ChangeCheck
from horovod._core.coordination import Barrier
from horovod._core.process_sets import engine_of, global_process_set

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
    """A collective. NCCL's calls return before their work is done, so raise unless every rank has outlived it."""
    engine = engine_of(global_process_set)
    if engine.channels.nccl:
        torch.cuda.current_stream().synchronize()
        engine.run(Barrier())


def has_membership_changed(is_ready: bool = True) -> bool:
    """A collective, with the same answer on every rank. The news waits until all of them are ready for a reset."""
    engine, current = engine_of(global_process_set), session.current()
    has_heard = current.watchdog is not None and current.watchdog.outdated_generation == current.membership.generation
    return engine.run(ChangeCheck(has_heard, is_ready))
