"""Carrying a function to the workers of horovod.run, and its outcome back, over authenticated links."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from collections.abc import Callable

import cloudpickle

from horovod._control import ELASTIC_WORKER, Credentials, rpc
from horovod._control.health import Error, error_report
from horovod.runner._failures import Failure, describe_failure
from horovod.runner._parcels import receive_parcels, send_parcels


class Exchange:
    """The caller's side. `outcomes` holds each worker's pickled result or its Failure, in order of arrival."""

    def __init__(self, call: bytes, search_path: list[str], on_error: Callable[[int, Error], None]) -> None:
        self.outcomes: dict[int, bytes | Failure] = {}
        self._parcels, self._on_error = [pickle.dumps(search_path), call], on_error

    def admit(self, link: rpc.Link, visit: rpc.Message) -> None:
        threading.Thread(target=self._serve, args=(link, visit["worker"]), name="roundel-call", daemon=True).start()

    def _serve(self, link: rpc.Link, worker: int) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError):  # the supervisor reports a worker that dies
            send_parcels(link, self._parcels)
            outcome = self.outcomes[worker] = pickle.loads(receive_parcels(link, 1)[0])
            if isinstance(outcome, Failure):
                self._on_error(worker, outcome.error)
            send_parcels(link, [b""])


def work() -> None:
    """A worker's whole life."""
    credentials = Credentials.from_environment(os.environ)
    assert credentials is not None
    with contextlib.closing(rpc.connect(credentials.host, credentials.port, credentials.secret)) as link:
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
    error_report.report(error)
    return describe_failure(error)
