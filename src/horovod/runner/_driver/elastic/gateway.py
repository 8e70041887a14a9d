"""A port through which other hosts reach an elastic job's coordinator.

The coordinator listens only on loopback. The gateway opens when the job first needs a remote host.
"""

from __future__ import annotations

import contextlib
import select
import threading

from horovod._control import Credentials, EventLoop, rpc
from horovod._control.rpc import every_address


class Gateway:
    """Forwards frames between authenticated callers and the coordinator. Remote hosts connect with `credentials`."""

    def __init__(self, inner: Credentials) -> None:
        self._inner = inner
        self._loop, address = EventLoop(), every_address()
        self._listener = rpc.Listener(address, 0, inner.secret, self._loop.selector, self._admit)
        self.credentials = inner._replace(host=address, port=self._listener.port)
        self._loop.start_thread("roundel-gateway")

    def close(self) -> None:
        """Stop accepting connections. Those that are already open end when the coordinator closes."""
        self._loop.stop()
        self._listener.close()
        self._loop.close()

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
                        sink.send_blocking(frame)
