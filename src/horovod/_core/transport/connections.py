"""Opening authenticated TCP connections between the ranks of a group."""

from __future__ import annotations

import contextlib
import errno
import selectors
from collections.abc import Callable, Sequence

from horovod._control import rpc
from horovod._core.transport.rendezvous import Rendezvous

# It takes over a new link, and is given the index of the rank at its other end and the frames that have already come.
AddLink = Callable[[int, rpc.Link, Sequence[bytes]], None]


def dial(rendezvous: Rendezvous, peer: int, add: AddLink) -> None:
    """Connect to a rank that calls accept()."""
    host, port = rendezvous.get(f"listener{peer}")
    try:
        add(peer, link := rpc.connect(host, port, rendezvous.store.secret), ())
        link.send_frame(str(rendezvous.index).encode())
    except OSError as error:
        raise rendezvous.unreachable(peer, host, error) from None


def accept(rendezvous: Rendezvous, count: int, add: AddLink) -> None:
    """Publish an address, and wait until `count` ranks have dialled it."""
    if not count:
        return
    store = rendezvous.store
    with selectors.DefaultSelector() as selector:

        def identify(link: rpc.Link) -> None:
            nonlocal count
            if frames := link.receive_frames():
                selector.unregister(link.socket)
                add(int(frames[0]), link, frames[1:])
                count -= 1

        def admit(link: rpc.Link) -> None:
            selector.register(link.socket, selectors.EVENT_READ, lambda: identify(link))

        with contextlib.closing(rpc.Listener(store.address, 0, store.secret, selector, admit)) as listener:
            rendezvous.set(f"listener{rendezvous.index}", [store.address, listener.port])
            while count:
                for key, _ in selector.select(rpc.TICK_SECONDS):
                    key.data()
                if (error := listener.accept_error) and error.errno in (errno.EMFILE, errno.ENFILE):
                    raise error
                rendezvous.keep_waiting()
