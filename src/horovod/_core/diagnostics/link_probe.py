"""A worker's part in [Note: Checking the links]: it answers the other hosts' calls, and dials each of them."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Sequence

from horovod._control import EventLoop, rpc
from horovod._control.health import CHECK_SECONDS, DIAL_SECONDS
from horovod._control.rpc import Client, for_at_most

_MOST_CALLS_AT_ONCE = 64


def probe_links(client: Client, key: str, workers: Sequence[int]) -> None:
    """Tell the coordinator which of `workers` cannot be reached from here. All of them must make this call."""
    secret, keep_waiting = client.credentials.secret, for_at_most(CHECK_SECONDS)
    # The coordinator gives up on a check that it hears nothing of.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(EventLoop()))
        listener = rpc.Listener(client.address, 0, secret, loop.selector, rpc.Link.close)
        stack.callback(listener.close)
        loop.start_thread("roundel-link-listener")
        stack.callback(loop.stop)
        places = client.ask("gather", keep_waiting, key=key, workers=workers, value=[client.address, listener.port])
        peers = [
            (peer, host, port) for peer, (host, port) in zip(workers, places, strict=True) if peer != client.worker
        ]
        client.tell("links", key=key, failures=_dial_all(peers, secret))
        client.ask("gather", keep_waiting, key=f"{key}/done", workers=workers, value=None)


def _dial_all(peers: Sequence[tuple[int, str, int]], secret: str) -> list[tuple[int, str]]:
    """Return each worker that did not answer, with its address and the error. Some are left out if time runs short."""
    failures: list[tuple[int, str]] = []
    undialled = collections.deque(peers)
    last_call = time.monotonic() + DIAL_SECONDS / 2

    def dial() -> None:
        with contextlib.suppress(IndexError):
            while time.monotonic() < last_call:
                worker, address, port = undialled.popleft()
                try:
                    rpc.connect(address, port, secret, DIAL_SECONDS).close()
                except OSError as error:
                    failures.append((worker, f"{address} ({error})"))

    threads = [threading.Thread(target=dial, name="roundel-dial", daemon=True) for _ in peers[:_MOST_CALLS_AT_ONCE]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return failures
