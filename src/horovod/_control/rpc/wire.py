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
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from horovod._control import FrameDecoder, encode_frame

MAX_MESSAGE_BYTES = 16 * 2**20
TICK_SECONDS = 0.05  # how often a wait checks whether it should continue

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_CHUNK_BYTES = 1 << 18
_HANDSHAKE_SECONDS = 10.0
_DEAD_LINK_SECONDS = 12
_MAX_UNAUTHENTICATED = 256

Message = dict[str, Any]
Reply = Callable[[Message], None]
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    # A forked DataLoader worker would otherwise keep the sockets open, and hide its parent's death from the peer.
    # It would also keep a listener's port from the script's own store.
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
        self._decoder = FrameDecoder(_PROOF_BYTES + MAX_MESSAGE_BYTES)
        self._unread: deque[bytes] = deque()  # frames that arrived after the end of a blob
        self._send_lock = threading.Lock()

    def send_frame(self, body: bytes, wait_for_room: Callable[[], object] | None = None) -> None:
        """Send `body`. While the socket is full, call `wait_for_room`, or else give up after some seconds."""
        if len(body) > MAX_MESSAGE_BYTES:
            raise ConnectionError(f"a control message of {len(body)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        with self._send_lock:
            rest = memoryview(encode_frame(self._tag(self._send_key, self._sent, body), body))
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

    def send_blocking(self, body: bytes) -> None:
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
        frames = []
        for frame in self._decoder.feed(data):
            tag, body = frame[:_PROOF_BYTES], frame[_PROOF_BYTES:]
            if not hmac.compare_digest(tag, self._tag(self._receive_key, self._received, body)):
                raise ConnectionError("a control message failed authentication")
            self._received += 1
            frames.append(body)
        return frames

    def wait_for_frames(self, timeout: float | None = None) -> list[bytes]:
        """Return at least one frame. Raises TimeoutError if no byte arrives for `timeout` seconds."""
        while not (frames := self.receive_frames()):
            if not self.wait(select.POLLIN, timeout):
                raise TimeoutError(f"no word from it for {timeout:g} s")
        return frames

    def send_chunks(self, data: bytes) -> None:
        """Send `data` in as many frames as it needs."""
        for start in range(0, len(data), _CHUNK_BYTES):
            self.send_blocking(data[start : start + _CHUNK_BYTES])

    def send_blob(self, data: bytes = b"") -> None:
        """Send a value of any size, as a run of frames that ends with an empty one."""
        self.send_chunks(data)
        self.send_blocking(b"")

    def receive_blob(self) -> bytearray:
        """Wait for the value of one send_blob()."""
        blob = bytearray()
        while True:
            if not self._unread:
                self._unread.extend(self.wait_for_frames())
            if not (frame := self._unread.popleft()):
                return blob
            blob += frame

    def send(self, message: Message) -> None:
        self.send_frame(json.dumps(message).encode())

    def receive(self, timeout: float = 0.0) -> list[Message]:
        if timeout and not self.wait(select.POLLIN, timeout):
            return []
        return [json.loads(frame) for frame in self.receive_frames()]

    def probe_when_idle(self, is_always_read: bool = True) -> None:
        """Enable TCP keepalive, so that the link breaks if the other host stops answering.

        The peer's kernel answers the probes, so a busy or stopped process does not break the link. With
        `is_always_read`, unacknowledged data times out too. Pass False if the peer may let its receive buffer fill up,
        because that would trigger the same timeout.
        """
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        limit = _DEAD_LINK_SECONDS * 1000 * is_always_read
        options = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": limit}
        for option, value in options.items():
            if hasattr(socket, option):
                self.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        self.socket.close()

    def wait(self, events: int, timeout: float | None) -> bool:
        """Whether any of these poll events came in time."""
        if self.socket.fileno() < 0:
            raise ConnectionAbortedError("the connection is closed")
        poller = select.poll()
        poller.register(self.socket, events)
        return bool(poller.poll(None if timeout is None else timeout * 1000))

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
        if not hmac.compare_digest(proof, _derive(secret, b"listener", nonces)):
            raise PermissionError(f"{host}:{port} holds a different job secret")
    except BaseException:
        connection.close()
        raise
    return Link(connection, _derive(secret, b"up", nonces), _derive(secret, b"down", nonces))


def open_handoff(
    host: str, port: int, secret: str, purpose: str, fields: Message, timeout: float = _HANDSHAKE_SECONDS
) -> Link:
    """Open a link that the coordinator hands over to the part of the launcher that serves `purpose`."""
    link = connect(host, port, secret, timeout)
    try:
        link.send({"type": "handoff", "purpose": purpose, **fields})
    except BaseException:
        link.close()
        raise
    return link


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
    listener = socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)
    listener.setblocking(False)
    _sockets.add(listener)
    return listener


class Listener:
    """A listening socket that turns callers who know the secret into links. Other callers cannot block it.

    It registers its sockets with `selector`, each with the function to call when it is readable.
    """

    def __init__(
        self, host: str, port: int, secret: str, selector: selectors.BaseSelector, admit: Callable[[Link], None]
    ) -> None:
        self._listener = listen(host, port)
        self.port: int = self._listener.getsockname()[1]
        self.accept_error: OSError | None = None  # the latest reason why a call could not be taken
        self.secret, self._selector, self._admit = secret, selector, admit
        self._unauthenticated: dict[socket.socket, tuple[float, bytearray]] = {}
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        for connection in list(self._unauthenticated):
            self._reject(connection)
        self._selector.unregister(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        now = time.monotonic()
        for oldest, (since, _) in list(self._unauthenticated.items()):
            if len(self._unauthenticated) < _MAX_UNAUTHENTICATED and now - since < _HANDSHAKE_SECONDS:
                break
            self._reject(oldest)
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            self.accept_error = error
            return
        connection.setblocking(False)
        challenge = os.urandom(_NONCE_BYTES)
        self._unauthenticated[connection] = (now, bytearray(challenge))
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._read_handshake(connection))
        with contextlib.suppress(OSError):  # If this fails, so does the next read, which closes the connection.
            connection.send(challenge)

    def _read_handshake(self, connection: socket.socket) -> None:
        if connection not in self._unauthenticated:
            return
        received = self._unauthenticated[connection][1]
        whole = 2 * _NONCE_BYTES + _PROOF_BYTES
        try:
            data = connection.recv(whole - len(received))
            received += data
            if data and len(received) < whole:
                return
            nonces = bytes(received[: 2 * _NONCE_BYTES])
            known = hmac.compare_digest(received[2 * _NONCE_BYTES :], _derive(self.secret, b"caller", nonces))
            connection.send(_derive(self.secret, b"listener", nonces) if known else bytes(_PROOF_BYTES))
        except OSError:
            known = False
        if not known:
            self._reject(connection)
            return
        del self._unauthenticated[connection]
        self._selector.unregister(connection)
        self._admit(Link(connection, _derive(self.secret, b"down", nonces), _derive(self.secret, b"up", nonces)))

    def _reject(self, connection: socket.socket) -> None:
        del self._unauthenticated[connection]
        self._selector.unregister(connection)
        connection.close()
