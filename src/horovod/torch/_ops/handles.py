"""Waiting for asynchronous collectives."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from horovod._core import Engine, Operation, PointToPoint
from horovod._errors import ArgumentError

FIRST = operator.itemgetter(0)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Handle:
    """An operation in flight. Pass it to poll() or synchronize()."""

    _engine: Engine | PointToPoint
    _operation: Operation
    _finish: Callable[[Any], Any]


def start(engine: Engine | PointToPoint, operation: Operation, finish: Callable[[Any], Any]) -> Handle:
    engine.submit(operation)
    return Handle(engine, operation, finish)


def poll(handle: Handle) -> bool:
    """Whether synchronize() would return at once."""
    return _checked(handle)._engine.poll(handle._operation)


def synchronize(handle: Handle) -> Any:
    """Wait for an asynchronous collective and return its result, or raise its error."""
    if type(handle) is not Handle:
        _checked(handle)
    return handle._finish(handle._engine.wait(handle._operation))


def _checked(handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise ArgumentError(f"Expected the handle that an asynchronous collective returned, and got {handle!r}.")
    return handle
