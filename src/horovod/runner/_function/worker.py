"""The worker's side of a function job, and the form in which its error travels back to the caller."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

# Without this import, Horovod's errors are pickled by value and arrive as different classes.
import horovod.common.exceptions  # noqa: F401
from horovod._control import Credentials, own_worker_number, rpc
from horovod._control.health import Error, error_report

CALL_FILE = "ROUNDEL_CALL_FILE"  # names the file with the pickled call, if the launcher sends none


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
    """Return a RuntimeError that is also an instance of the worker's error type, if that type allows it."""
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


def main() -> None:
    """Fetch the call from the launcher, run it, send back the outcome, and exit."""
    credentials = Credentials.from_environment(os.environ)
    assert credentials is not None
    link = rpc.open_handoff(
        credentials.host, credentials.port, credentials.secret, "call", {"worker": own_worker_number()}
    )
    with contextlib.closing(link):
        search_path, call = pickle.loads(link.receive_blob()), link.receive_blob()
        sys.path[:] = dict.fromkeys([*search_path, *sys.path])
        outcome: bytes | Failure
        try:
            function, args, kwargs = pickle.loads(call or Path(os.environ.pop(CALL_FILE)).read_bytes())
            del call  # It may be large.
            outcome = cloudpickle.dumps(function(*args, **kwargs))
        except SystemExit as error:
            outcome = _report(error) if error.code else pickle.dumps(None)
        except Exception as error:
            outcome = _report(error)
        link.send_blob(pickle.dumps(outcome))
        link.receive_blob()  # Wait for the acknowledgement, so that the caller has the outcome before it sees the exit.
    sys.exit(isinstance(outcome, Failure))


def _report(error: BaseException) -> Failure:
    error_report.report(error)
    return describe_failure(error)


def root_cause(failures: Mapping[int, object]) -> int:
    """Return the first rank whose failure did not result from another rank's. `failures` is in order of arrival."""
    return min(failures, key=lambda rank: isinstance(each := failures[rank], Failure) and each.error.is_consequence)
