"""Carrying a function to the workers of horovod.run, and its outcome back, over authenticated links."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

import horovod.common.exceptions  # noqa: F401 (or its errors are pickled by value, and arrive as other classes)
from horovod._control import last_words, wire
from horovod._control.attendance import Error
from horovod._control.placement import ELASTIC_WORKER, Ticket
from horovod.runner._network import wait_for_frames

_CHUNK_BYTES = 1 << 18


class Failure(NamedTuple):
    error: Error
    pickled: bytes


class Exchange:
    """The caller's side. `outcomes` holds each worker's pickled result or its Failure, in order of arrival."""

    def __init__(self, call: bytes, search_path: list[str], on_error: Callable[[int, Error], None]) -> None:
        self.outcomes: dict[int, bytes | Failure] = {}
        self._parcels, self._on_error = [pickle.dumps(search_path), call], on_error

    def admit(self, link: wire.Link, visit: wire.Message) -> None:
        threading.Thread(target=self._serve, args=(link, visit["worker"]), name="roundel-call", daemon=True).start()

    def _serve(self, link: wire.Link, worker: int) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError):  # the supervisor reports a worker that dies
            send_parcels(link, self._parcels)
            outcome = self.outcomes[worker] = pickle.loads(receive_parcels(link, 1)[0])
            if isinstance(outcome, Failure):
                self._on_error(worker, outcome.error)
            send_parcels(link, [b""])


def work() -> None:
    """A worker's whole life."""
    ticket = Ticket.from_environment(os.environ)
    assert ticket is not None
    with contextlib.closing(wire.connect(ticket.host, ticket.port, ticket.secret)) as link:
        worker = int(os.environ.get(ELASTIC_WORKER) or os.environ["HOROVOD_RANK"])
        link.send({"type": "visit", "purpose": "call", "worker": worker})
        parcels = receive_parcels(link, 2)
        sys.path[:] = dict.fromkeys([*pickle.loads(parcels.pop(0)), *sys.path])
        outcome: bytes | Failure
        try:
            function, args, kwargs = pickle.loads(parcels.pop())
            outcome = cloudpickle.dumps(function(*args, **kwargs))
        except SystemExit as error:
            outcome = _report(error) if error.code else pickle.dumps(None)
        except Exception as error:
            outcome = _report(error)
        send_parcels(link, [pickle.dumps(outcome)])
        receive_parcels(link, 1)  # the caller must have the outcome before it hears of the exit
    sys.exit(isinstance(outcome, Failure))


def _report(error: BaseException) -> Failure:
    last_words.report(error)
    return describe_failure(error)


def describe_failure(error: BaseException) -> Failure:
    """Call while handling the error."""
    pickled = b""
    # An error whose __init__ takes other arguments than its `args` does not survive plain pickling.
    for parts in ((type(error), error.args, vars(error)), (type(error), (), {})):
        with contextlib.suppress(Exception):
            pickled = pickled or cloudpickle.dumps(parts)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Failure(
        Error(type(error).__name__, summary, traceback.format_exc(), last_words.is_consequence(error)), pickled
    )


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


def send_parcels(link: wire.Link, parcels: list[bytes]) -> None:
    """An empty frame ends each parcel, so that its size has no limit."""
    for parcel in parcels:
        for start in range(0, len(parcel), _CHUNK_BYTES):
            link.send_frame(parcel[start : start + _CHUNK_BYTES], keep_waiting=lambda: None)
        link.send_frame(b"", keep_waiting=lambda: None)


def receive_parcels(link: wire.Link, count: int) -> list[bytearray]:
    parcels = [bytearray()]
    while len(parcels) <= count:
        for frame in wait_for_frames(link):
            parcels[-1] += frame
            if not frame:
                parcels.append(bytearray())
    return parcels[:count]
