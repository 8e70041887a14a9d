"""Packing a worker's error, and raising its like in the caller."""

from __future__ import annotations

import contextlib
import pickle
from typing import Any, NamedTuple

import cloudpickle

import horovod.common.exceptions  # noqa: F401 (or its errors are pickled by value, and arrive as other classes)
from horovod._control.health import Error, error_report


class Failure(NamedTuple):
    error: Error
    pickled: bytes


def describe_failure(error: BaseException) -> Failure:
    pickled = b""
    # An error whose __init__ takes other arguments than its `args` does not survive plain pickling.
    for parts in ((type(error), error.args, vars(error)), (type(error), (), {})):
        with contextlib.suppress(Exception):
            pickled = pickled or cloudpickle.dumps(parts)
    return Failure(error_report.record_of(error), pickled)


def rebuild_error(who: str, failure: Failure) -> RuntimeError:
    """A RuntimeError that is also of the worker's error's type, where that type allows it."""
    message = f"{who} raised {failure.error.summary}\n\n{failure.error.traceback}"
    with contextlib.suppress(Exception):
        kind, args, attributes = pickle.loads(failure.pickled)
        if issubclass(kind, Exception) and not issubclass(RuntimeError, kind):
            bases = (kind,) if issubclass(kind, RuntimeError) else (kind, RuntimeError)
            members = {
                "__module__": kind.__module__,
                "__str__": lambda _: message,
                "__reduce__": lambda _: (RuntimeError, (message,)),
            }
            both: Any = type(kind.__name__, bases, members)
            error: RuntimeError = both.__new__(both, *args)
            if kind.__module__ == "builtins":
                kind.__init__(error, *args)
            error.args = args
            vars(error).update(attributes)
            return error
    return RuntimeError(message)
