"""The way in for other hosts, to a coordinator that listens on loopback. It opens only when one is listed."""

from __future__ import annotations

import contextlib
import select
import selectors
import threading

from horovod._control import Credentials, rpc
from horovod._control.rpc import every_address

_POLL_SECONDS = 0.1


class Gateway:
    """Passes on the frames of callers who know the secret. `credentials` leads to it."""

    def __init__(self, inner: Credentials) -> None:
        self._inner, self._is_open = inner, True
        self._selector, address = selectors.DefaultSelector(), every_address()
        self._gate = rpc.Listener(address, 0, inner.secret, self._selector, self._admit)
        self.credentials = inner._replace(host=address, port=self._gate.port)
        self._thread = threading.Thread(target=self._serve, name="roundel-gateway", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The links that are open end with the coordinator."""
        self._is_open = False
        self._thread.join()
        self._gate.close()
        self._selector.close()

    def _serve(self) -> None:
        while self._is_open:
            for key, _ in self._selector.select(_POLL_SECONDS):
                key.data()

    def _admit(self, caller: rpc.Link) -> None:
        threading.Thread(target=self._relay, args=(caller,), name="roundel-gateway-link", daemon=True).start()

    def _relay(self, caller: rpc.Link) -> None:
        host, port, secret, _ = self._inner
        with (
            contextlib.suppress(OSError),
            contextlib.closing(caller),
            contextlib.closing(rpc.connect(host, port, secret)) as coordinator,
        ):
            caller.probe_when_idle()
            poller = select.poll()
            for link in (caller, coordinator):
                poller.register(link.socket, select.POLLIN)
            while poller.poll():
                for source, sink in ((caller, coordinator), (coordinator, caller)):
                    for frame in source.receive_frames():
                        sink.send_patiently(frame)
