"""The messages between a launcher and an agent.

Each message is one frame, which holds a line of JSON and then a raw payload, so that output travels without being
decoded. A worker is identified by a number that the launcher chooses. An agent knows nothing about ranks.
"""

from __future__ import annotations

import json
from typing import NamedTuple, get_args

from horovod._control import FrameDecoder, FrameError, encode_frame

READ_SIZE = 1 << 16
HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 12.0
STANDBY_SECONDS = 60.0  # An agent that stands by exits after this long.
_MAX_FRAME_BYTES = 1 << 26


class Start(NamedTuple):
    """Start a worker.

    `environment` overrides the agent's own variables, and None unsets one. `defaults` applies to the variables that are
    still unset or empty after that.
    """

    worker: int
    command: list[str]
    directory: str
    environment: dict[str, str | None]
    defaults: dict[str, str]
    takes_input: bool = False  # Otherwise its standard input is empty.


class Input(NamedTuple):
    """More of a worker's standard input, in answer to InputWanted. An empty payload ends it."""

    worker: int
    payload: bytes


class InputWanted(NamedTuple):
    """The agent has room for a worker's next Input."""

    worker: int


class Signal(NamedTuple):
    """Signal a worker, as [Note: Recipients] says. Signals go by name, since their numbers differ between hosts."""

    worker: int
    name: str


class Probe(NamedTuple):
    """A worker has sent no heartbeat for this long. The agent answers with Frozen if a signal has stopped it."""

    worker: int
    pid: int
    seconds: float


class Frozen(NamedTuple):
    worker: int
    seconds: float


class Stop(NamedTuple):
    """End every process of the job on this host, and exit. A relaying launcher uses the fields for its own exit."""

    exit_code: int = 0
    message: str = ""
    is_final: bool = True
    stands_by: bool = False  # The agent keeps its spares, answers with StandingBy, and waits for Resume.


class StandingBy(NamedTuple):
    """Only spares are left on this host, and all output has been sent. The agent is silent until Resume."""


class Resume(NamedTuple):
    """Begin the job's next attempt. The agent answers with AgentReady."""

    job: str


class KeepSpares(NamedTuple):
    """The job is under way. Keep a spare for each worker of a restart, or one for a worker that replaces another."""

    for_restart: bool
    for_newcomer: bool


class SpareNews(NamedTuple):
    """What has become of a spare, for the launcher's log."""

    text: str


class Heartbeat(NamedTuple):
    """Sent in both directions across a network.

    After the first one arrives, an agent sends its own, and ends the job on its host if the launcher goes silent.
    """


class PreflightRequest(NamedTuple):
    """Look for these paths and interfaces, and try to reach the coordinator at each address."""

    paths: list[str]
    interfaces: str
    addresses: list[str]
    port: int
    secret: str


class PreflightResult(NamedTuple):
    """The agent's answer. For each address, it has the local address that reached it, or the error."""

    problem: str
    sources: dict[str, str]
    errors: dict[str, str]


class Interrupt(NamedTuple):
    """The launcher that relays for this host has received a signal."""

    name: str


class AgentReady(NamedTuple):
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


_Request = Start | Input | Signal | Probe | Stop | Resume | KeepSpares | PreflightRequest
_Report = AgentReady | PreflightResult | InputWanted | Output | StartFailed | Frozen | Exited | Interrupt
AgentMessage = _Request | _Report | StandingBy | SpareNews | Heartbeat
_KINDS = {kind.__name__: kind for kind in get_args(AgentMessage)}


def encode_message(message: AgentMessage) -> bytes:
    fields = message._asdict()
    payload = fields.pop("payload", b"")
    return encode_frame(json.dumps([type(message).__name__, fields]).encode() + b"\n", payload)


class MessageDecoder:
    """Turns a stream, which may arrive in pieces of any size, back into messages. Raises FrameError for other data."""

    def __init__(self) -> None:
        self._frames = FrameDecoder(_MAX_FRAME_BYTES)

    def feed(self, data: bytes) -> list[AgentMessage]:
        return [_decode(body) for body in self._frames.feed(data)]


def _decode(body: bytes) -> AgentMessage:
    header, _, payload = body.partition(b"\n")
    try:
        name, fields = json.loads(header)
        kind = _KINDS[name]
        if "payload" in kind._fields:
            fields["payload"] = payload
        return kind(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise FrameError(f"expected a message, got {header[:80]!r}") from error
