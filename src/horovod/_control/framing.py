"""The one way in which messages are delimited on a byte stream: a frame is a 4-byte length and then a body.

Authenticated links (rpc/wire.py) and the pipes to an agent (runner/_agent/protocol.py) differ only in the body.
"""

from __future__ import annotations

import struct

_LENGTH = struct.Struct("!I")


class FrameError(ConnectionError):
    """The stream holds something other than the expected frames."""


def encode_frame(head: bytes, rest: bytes) -> bytes:
    """Return a frame whose body is `head + rest`."""
    return b"".join((_LENGTH.pack(len(head) + len(rest)), head, rest))


class FrameDecoder:
    """Turns a stream, which may arrive in pieces of any size, back into frame bodies."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the bodies that `data` completes. Raises FrameError as soon as a length is over the limit."""
        buffer, bodies = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self._max_bytes:
                raise FrameError(f"expected a message of at most {self._max_bytes} bytes, got {bytes(buffer[:80])!r}")
            end = _LENGTH.size + length
            if len(buffer) < end:
                break
            bodies.append(bytes(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return bodies
