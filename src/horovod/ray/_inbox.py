"""The driver's end of ray_logger."""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from horovod._control import rpc
from horovod.runner._parcels import receive_parcels, send_parcels

Callbacks = Sequence[Callable[[Any], Any]] | None
VARIABLES = {"ROUNDEL_RAY": "1"}  # tells a worker that there is an inbox


class Inbox:
    def __init__(self) -> None:
        self._callbacks: Callbacks = None
        self._errors: list[Exception] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def delivering_to(self, callbacks: Callbacks) -> Iterator[None]:
        """A callback's error does not stop training, and is raised at the end."""
        self._callbacks, self._errors = callbacks, []
        try:
            yield
        finally:
            self._callbacks = None
        if self._errors:
            raise self._errors[0]

    def admit(self, link: rpc.Link, _visit: rpc.Message) -> None:
        threading.Thread(target=self._serve, args=(link,), name="roundel-log", daemon=True).start()

    def _serve(self, link: rpc.Link) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError):
            send_parcels(link, [b""])  # or the value could reach the coordinator with the visit
            parcel = receive_parcels(link, 1)[0]
            with self._lock:
                try:
                    for callback in self._callbacks or ():
                        callback(pickle.loads(parcel))
                except Exception as error:
                    self._errors.append(error)
            send_parcels(link, [b""])
