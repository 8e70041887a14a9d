"""The control channel between hosts: a star of TCP connections whose root, the group's first rank, relays messages.

Gloo cannot serve, because a rank could not listen for a cycle without starting one. The root decides nothing. It need
not relay while it is idle, because no operation can complete without it.
"""

from __future__ import annotations

import collections
import contextlib
import marshal
import select
import selectors
import socket
from collections.abc import Collection

from horovod._control import rpc
from horovod._core.transport.base import ControlChannel
from horovod._core.transport.rendezvous import Rendezvous

_WAKE_UP = b""


def connect_star(rendezvous: Rendezvous) -> ControlChannel:
    secret = rendezvous.store.secret
    if rendezvous.index:
        host, port = rendezvous.get("root")
        try:
            link = rpc.connect(host, port, secret)
            link.send_frame(str(rendezvous.index).encode())
        except OSError as error:
            raise rendezvous.unreachable(0, host, error) from None
        return _Leaf(rendezvous, {0: link})

    links: dict[int, rpc.Link] = {}
    early: dict[int, list[bytes]] = {}
    with selectors.DefaultSelector() as selector:

        def identify(link: rpc.Link) -> None:
            if frames := link.receive_frames():
                selector.unregister(link.socket)
                links[int(frames[0])], early[int(frames[0])] = link, frames[1:]

        def admit(link: rpc.Link) -> None:
            selector.register(link.socket, selectors.EVENT_READ, lambda: identify(link))

        with contextlib.closing(rpc.Listener(rendezvous.store.address, 0, secret, selector, admit)) as listener:
            rendezvous.set("root", [rendezvous.store.address, listener.port])
            while len(links) < rendezvous.size - 1:
                for key, _ in selector.select(rpc.TICK_SECONDS):
                    key.data()
                rendezvous.keep_waiting()
    return _Root(rendezvous, links, early)


class _Star(ControlChannel):
    def __init__(self, rendezvous: Rendezvous, links: dict[int, rpc.Link], early: dict[int, list[bytes]] | None = None):
        # The root sends every payload to every rank, except in a pair, where each rank sends only its own.
        self.payload_bytes = 2**16 if rendezvous.size == 2 else 2**16 // rendezvous.size**2
        self._rendezvous, self._links = rendezvous, links
        for link in links.values():
            link.probe_when_idle(is_always_read=False)
        self._frames = {peer: collections.deque((early or {}).get(peer, ())) for peer in links}
        self._peer_of = {link.socket.fileno(): peer for peer, link in links.items()}
        self._wake_writer, self._wake_reader = socket.socketpair()
        self._woken = False
        self._poller = select.poll()
        for descriptor in (*self._peer_of, self._wake_reader.fileno()):
            self._poller.register(descriptor, select.POLLIN)

    def listen(self) -> None:
        while not self._woken and not any(self._frames.values()):
            self._receive()
        self._woken = False

    def wake(self) -> None:
        self._wake_writer.send(b"!")

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._wake_writer.close()
        self._wake_reader.close()

    def _send(self, peer: int, frame: bytes) -> None:
        try:
            self._links[peer].send_frame(frame, lambda: self._wait_for_room(peer))
        except (BrokenPipeError, ConnectionResetError):
            raise self._rendezvous.lost(peer) from None

    def _wait_for_room(self, peer: int) -> None:
        """Keep receiving while the socket is full, since the peer may be stuck in a send of its own."""
        if self._links[peer].wait(select.POLLIN | select.POLLOUT, rpc.TICK_SECONDS):
            self._read(peer)
        else:
            self._rendezvous.keep_waiting()

    def _receive(self) -> list[int]:
        """Wait a moment for frames, and return the peers that sent any."""
        events, heard = self._poller.poll(rpc.TICK_SECONDS * 1000), []
        for descriptor, _ in events:
            if (peer := self._peer_of.get(descriptor)) is None:
                self._wake_reader.recv(4096)
                self._woken = True
            elif self._read(peer):
                heard.append(peer)
        if not events:
            self._rendezvous.keep_waiting()
        return heard

    def _read(self, peer: int) -> bool:
        try:
            frames = self._links[peer].receive_frames()
        except OSError:
            raise self._rendezvous.lost(peer) from None
        self._frames[peer].extend(frames)
        return bool(frames)


class _Leaf(_Star):
    def exchange(self, message: bytes, listeners: Collection[int] = ()) -> list[bytes]:
        self._send(0, message)
        frames = self._frames[0]
        while not frames or frames[0] == _WAKE_UP:
            if frames:
                frames.popleft()
            else:
                self._receive()
        return unpack_table(frames.popleft(), self._rendezvous.size, self._rendezvous.index, message)


class _Root(_Star):
    def exchange(self, message: bytes, listeners: Collection[int] = ()) -> list[bytes]:
        frames = self._frames
        missing = {peer for peer, queued in frames.items() if not queued}
        for peer in missing.intersection(listeners) if len(missing) > 1 else ():
            self._send(peer, _WAKE_UP)
            if frames[peer]:
                missing.remove(peer)
        while len(missing) > 1:
            missing.difference_update(self._receive())
        # The last rank to arrive lacks only its own message, so it gets the others early and saves a round trip.
        last = min(missing, default=1)
        messages = [message if peer in (0, last) else frames[peer][0] for peer in range(self._rendezvous.size)]
        self._send(last, pack_table(messages))
        while not frames[last]:
            self._receive()
        messages[last] = frames[last].popleft()
        if others := [peer for peer in frames if peer != last]:
            table = pack_table(messages)
            for peer in others:
                frames[peer].popleft()
                self._send(peer, table)
        return messages


def pack_table(messages: list[bytes]) -> bytes:
    """Encode all ranks' messages. Most are equal, so the root's is sent once, followed by those that differ."""
    return marshal.dumps((messages[0], [(at, other) for at, other in enumerate(messages) if other != messages[0]]), 2)


def unpack_table(table: bytes, size: int, index: int, own: bytes) -> list[bytes]:
    common, exceptions = marshal.loads(table)
    messages = [common] * size
    for at, message in exceptions:
        messages[at] = message
    messages[index] = own
    return messages
