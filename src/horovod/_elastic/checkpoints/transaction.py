"""Saving a state all at once or not at all.

A save overwrites the last commit in place, so an error in its middle would leave a mix of two commits. Inside a
transaction, each part of the state does the work that can fail, and hands the overwriting to on_success().
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_actions: contextvars.ContextVar[list[Callable[[], object]] | None] = contextvars.ContextVar("actions", default=None)


@contextlib.contextmanager
def transaction() -> Iterator[None]:
    """Run what was given to on_success() when this block ends without an error. An inner one is part of the outer."""
    if _actions.get() is not None:
        yield
        return
    actions: list[Callable[[], object]] = []
    token = _actions.set(actions)
    try:
        yield
    finally:
        _actions.reset(token)
    for action in actions:
        action()


def on_success(action: Callable[[], object]) -> None:
    """Outside a transaction, the action runs at once."""
    if (actions := _actions.get()) is None:
        action()
    else:
        actions.append(action)
