"""Authenticated messages over TCP.

Both ends prove that they know the job's secret before a byte of a message is read. Every frame then
carries an HMAC over its position in the stream, so none can be forged, replayed or reordered.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import select
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

MAX_MESSAGE_BYTES = 16 * 2**20
TICK_SECONDS = 0.05  # how often a wait looks up to see whether it should go on

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_HEADER = struct.Struct(f"!I{_PROOF_BYTES}s")
_HANDSHAKE_SECONDS = 10.0
_DEAD_LINK_SECONDS = 12
_MAX_STRANGERS = 256

Message = dict[str, Any]
Reply = Callable[[Message], None]
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # A forked loader worker would otherwise hide its parent's death from the other end.
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited_sockets)


def _derive(secret: str, purpose: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), purpose + nonces, "sha256")


class Link:
    """One connection. Any thread may send and one may receive. Every fault is an OSError."""

    def __init__(self, connection: socket.socket, send_key: bytes, receive_key: bytes) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _sockets.add(connection)
        self.socket = connection
        self._send_key, self._receive_key = send_key, receive_key
        self._sent = self._received = 0
        self._inbox = bytearray()
        self._send_lock = threading.Lock()

    def send_frame(self, body: bytes, wait_for_room: Callable[[], object] | None = None) -> None:
        """Send `body`. While the socket is full, call `wait_for_room`, or else give up after some seconds."""
        if len(body) > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"a control message of {len(body)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        with self._send_lock:
            rest = memoryview(_HEADER.pack(len(body), self._tag(self._send_key, self._sent, body)) + body)
            self._sent += 1
            stalled = 0.0
            while rest:
                try:
                    rest = rest[self.socket.send(rest) :]
                except BlockingIOError:
                    if wait_for_room:
                        wait_for_room()
                    elif not self.wait(select.POLLOUT, TICK_SECONDS):
                        stalled += TICK_SECONDS
                        if stalled > _HANDSHAKE_SECONDS:
                            raise TimeoutError("the peer does not read") from None

    def send_patiently(self, body: bytes) -> None:
        """Send `body`, however long the peer does not read."""
        self.send_frame(body, lambda: self.wait(select.POLLOUT, TICK_SECONDS))

    def receive_frames(self) -> list[bytes]:
        """Return the frames that have arrived whole, without blocking."""
        try:
            data = self.socket.recv(2**17)
        except BlockingIOError:
            return []
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        inbox, frames = self._inbox, []
        inbox += data
        while len(inbox) >= _HEADER.size:
            length, tag = _HEADER.unpack_from(inbox)
            if length > MAX_MESSAGE_BYTES:
                raise ConnectionError(f"a control message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}")
            end = _HEADER.size + length
            if len(inbox) < end:
                break
            body = bytes(inbox[_HEADER.size : end])
            del inbox[:end]
            if not hmac.compare_digest(tag, self._tag(self._receive_key, self._received, body)):
                raise ConnectionError("a control message failed authentication")
            self._received += 1
            frames.append(body)
        return frames

    def send(self, message: Message) -> None:
        self.send_frame(json.dumps(message).encode())

    def receive(self, timeout: float = 0.0) -> list[Message]:
        if timeout and not self.wait(select.POLLIN, timeout):
            return []
        return [json.loads(frame) for frame in self.receive_frames()]

    def probe_when_idle(self, is_always_read: bool = True) -> None:
        """Break if the other host stops answering. Its kernel answers, so a busy or stopped process is no matter.

        A limit on unanswered data also ends a link whose reader lets its buffer fill, hence `is_always_read`.
        """
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        limit = _DEAD_LINK_SECONDS * 1000 * is_always_read
        for option, value in {
            "TCP_KEEPIDLE": 4,
            "TCP_KEEPINTVL": 2,
            "TCP_KEEPCNT": 4,
            "TCP_USER_TIMEOUT": limit,
        }.items():
            if hasattr(socket, option):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        self.socket.close()

    def wait(self, events: int, timeout: float) -> bool:
        """Whether any of these poll events came in time."""
        if self.socket.fileno() < 0:
            raise ConnectionAbortedError("the connection is closed")
        poller = select.poll()
        poller.register(self.socket, events)
        return bool(poller.poll(timeout * 1000))

    @staticmethod
    def _tag(key: bytes, position: int, body: bytes) -> bytes:
        return hmac.digest(key, position.to_bytes(8, "big") + body, "sha256")


def connect(host: str, port: int, secret: str, timeout: float = _HANDSHAKE_SECONDS) -> Link:
    """Open a link to a Listener. Raises PermissionError if the two ends hold different secrets."""
    connection = socket.create_connection((host, port), timeout)
    try:
        with connection.makefile("rb", buffering=0) as stream:
            challenge = _read_exactly(stream.read, _NONCE_BYTES)
            nonces = challenge + os.urandom(_NONCE_BYTES)
            connection.sendall(nonces[_NONCE_BYTES:] + _derive(secret, b"caller", nonces))
            proof = _read_exactly(stream.read, _PROOF_BYTES)
        if not hmac.compare_digest(proof, _derive(secret, b"gate", nonces)):
            raise PermissionError(f"{host}:{port} holds a different job secret")
    except BaseException:
        connection.close()
        raise
    return Link(connection, _derive(secret, b"up", nonces), _derive(secret, b"down", nonces))


def _read_exactly(read: Callable[[int], bytes | None], count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := read(count - len(data))):
            raise ConnectionResetError("the peer closed the connection")
        data += more
    return data


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)


class Listener:
    """A listening socket that turns callers who know the secret into links. It never blocks on one who does not.

    It puts its sockets into `selector`, each with the function to call when it is readable.
    """

    def __init__(
        self, host: str, port: int, secret: str, selector: selectors.BaseSelector, admit: Callable[[Link], None]
    ) -> None:
        self._listener = listen(host, port)
        self._listener.setblocking(False)
        _sockets.add(self._listener)
        self.port: int = self._listener.getsockname()[1]
        self._secret, self._selector, self._admit = secret, selector, admit
        self._strangers: dict[socket.socket, tuple[float, bytearray]] = {}
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        for connection in list(self._strangers):
            self._dismiss(connection)
        self._selector.unregister(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        now = time.monotonic()
        for oldest, (since, _) in list(self._strangers.items()):
            if len(self._strangers) < _MAX_STRANGERS and now - since < _HANDSHAKE_SECONDS:
                break
            self._dismiss(oldest)
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        connection.setblocking(False)
        challenge = os.urandom(_NONCE_BYTES)
        self._strangers[connection] = (now, bytearray(challenge))
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._hear(connection))
        with contextlib.suppress(OSError):  # the failed read that follows dismisses it
            connection.send(challenge)

    def _hear(self, connection: socket.socket) -> None:
        if connection not in self._strangers:
            return
        heard = self._strangers[connection][1]
        whole = 2 * _NONCE_BYTES + _PROOF_BYTES
        try:
            data = connection.recv(whole - len(heard))
            heard += data
            if data and len(heard) < whole:
                return
            nonces = bytes(heard[: 2 * _NONCE_BYTES])
            known = hmac.compare_digest(heard[2 * _NONCE_BYTES :], _derive(self._secret, b"caller", nonces))
            connection.send(_derive(self._secret, b"gate", nonces) if known else bytes(_PROOF_BYTES))
        except OSError:
            known = False
        if not known:
            self._dismiss(connection)
            return
        del self._strangers[connection]
        self._selector.unregister(connection)
        self._admit(Link(connection, _derive(self._secret, b"down", nonces), _derive(self._secret, b"up", nonces)))

    def _dismiss(self, connection: socket.socket) -> None:
        del self._strangers[connection]
        self._selector.unregister(connection)
        connection.close()
