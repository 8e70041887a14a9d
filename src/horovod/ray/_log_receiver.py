"""The driver's end of ray_logger, which passes each logged value to the user's callbacks."""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from horovod import _variables
from horovod._control import rpc

Callbacks = Sequence[Callable[[Any], Any]] | None
VARIABLES = {_variables.RAY: "1"}


class LogReceiver:
    def __init__(self) -> None:
        self._callbacks: Callbacks = None
        self._errors: list[Exception] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def delivering_to(self, callbacks: Callbacks) -> Iterator[None]:
        """Pass logged values to these callbacks. An error in one does not stop training, and is raised at the end."""
        self._callbacks, self._errors = callbacks, []
        try:
            yield
        finally:
            self._callbacks = None
        if self._errors:
            raise self._errors[0]

    def admit(self, link: rpc.Link, _handoff: rpc.Message) -> None:
        threading.Thread(target=self._serve, args=(link,), name="roundel-log", daemon=True).start()

    def _serve(self, link: rpc.Link) -> None:
        with contextlib.closing(link), contextlib.suppress(OSError):
            # The worker waits for this, or the coordinator could read the value together with the handoff message.
            link.send_blob()
            pickled = link.receive_blob()
            with self._lock:
                try:
                    for callback in self._callbacks or ():
                        callback(pickle.loads(pickled))
                except Exception as error:
                    self._errors.append(error)
            link.send_blob()
