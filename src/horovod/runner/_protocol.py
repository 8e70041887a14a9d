"""The messages between a launcher and an agent, and their framing on a byte stream.

A frame is two lengths, a JSON header and a raw payload, so that output travels without being decoded.
A worker is known by a number that the launcher chooses; an agent knows nothing of ranks.
"""

from __future__ import annotations

import json
import struct
from typing import NamedTuple, get_args

READ_SIZE = 1 << 16
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 12.0
_LENGTHS = struct.Struct("!II")
_MAX_FRAME_BYTES = 1 << 26


class Start(NamedTuple):
    """Start a worker. `environment` is laid over the agent's own, where None unsets a variable.

    `defaults` fill what is then unset or empty.
    """

    worker: int
    command: list[str]
    directory: str
    environment: dict[str, str | None]
    defaults: dict[str, str]


class Signal(NamedTuple):
    """Signal a worker's process group. Signals go by name, since their numbers differ between hosts."""

    worker: int
    name: str


class Probe(NamedTuple):
    """A worker's process has been silent this long. Answer with Frozen if a signal has stopped it."""

    worker: int
    pid: int
    seconds: float


class Frozen(NamedTuple):
    worker: int
    seconds: float


class Stop(NamedTuple):
    """End every process of the job on this host, and leave. The rest is for a launcher that relays this."""

    exit_code: int = 0
    message: str = ""


class Heartbeat(NamedTuple):
    """Sent both ways across a network. An agent that has had one sends its own, and ends the job at silence."""


class Check(NamedTuple):
    """Look for these paths and interfaces, and try to reach the coordinator at each address."""

    paths: list[str]
    interfaces: str
    addresses: list[str]
    port: int
    secret: str


class Checked(NamedTuple):
    """For each address of the Check, the host's own address on the way there, or what went wrong."""

    problem: str
    sources: dict[str, str]
    errors: dict[str, str]


class Interrupt(NamedTuple):
    """The launcher that relays for this host has had a signal."""

    name: str


class Ready(NamedTuple):
    """An agent's first message: what the launcher needs to know about the host."""

    machine: str
    cores: int
    free_port: int
    ssh_connection: str


class Output(NamedTuple):
    worker: int
    stream: str
    payload: bytes


class StartFailed(NamedTuple):
    worker: int
    reason: str
    exit_code: int


class Exited(NamedTuple):
    """A worker has ended, and all that it wrote has been sent. A negative status is the signal that killed it."""

    worker: int
    status: int


_Order = Start | Signal | Probe | Stop | Check
_Report = Ready | Checked | Output | StartFailed | Frozen | Exited | Interrupt
Message = _Order | _Report | Heartbeat
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


class ProtocolError(Exception):
    """The stream holds something other than frames."""


def encode(message: Message) -> bytes:
    fields = message._asdict()
    payload = fields.pop("payload", b"")
    header = json.dumps([type(message).__name__, fields]).encode()
    return _LENGTHS.pack(len(header), len(payload)) + header + payload


class Decoder:
    """Turns a stream, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTHS.size:
            header_size, payload_size = _LENGTHS.unpack_from(self._buffer)
            header_end = _LENGTHS.size + header_size
            end = header_end + payload_size
            if end > _MAX_FRAME_BYTES:
                raise ProtocolError(f"expected a message, got {bytes(self._buffer[:80])!r}")
            if len(self._buffer) < end:
                break
            messages.append(_decode(self._buffer[_LENGTHS.size : header_end], self._buffer[header_end:end]))
            del self._buffer[:end]
        return messages


def _decode(header: bytearray, payload: bytearray) -> Message:
    try:
        name, fields = json.loads(header)
        kind = _KINDS[name]
        if "payload" in kind._fields:
            fields["payload"] = bytes(payload)
        return kind(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise ProtocolError(f"expected a message, got {bytes(header[:80])!r}") from error
