"""The launcher's end of the connection to one host's agent."""

from __future__ import annotations

import contextlib
import os
import queue
import select
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple, Protocol, cast

import horovod
from horovod._control import Credentials
from horovod.runner._protocol import (
    HEARTBEAT_SECONDS,
    READ_SIZE,
    SILENCE_SECONDS,
    Decoder,
    Heartbeat,
    Message,
    ProtocolError,
    Ready,
    Stop,
    encode,
)

PACKAGE_PARENT = os.path.dirname(os.path.dirname(horovod.__file__))


class Line(Protocol):
    """A byte stream to an agent. One thread reads, and another writes."""

    def read(self, timeout: float | None) -> bytes:
        """Return some bytes, or raise: TimeoutError after silence, or another OSError that says why the line ended."""

    def write(self, data: bytes) -> None: ...

    def cut(self) -> None:
        """Wake the reader and the writer, without waiting for the other end."""

    def close(self) -> None: ...


class ProcessLine:
    """The stdin and stdout of an agent, or of a program that leads to one."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self._orders, self._reports = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)

    def read(self, timeout: float | None) -> bytes:
        poller = select.poll()
        poller.register(self._reports, select.POLLIN)
        if not poller.poll(None if timeout is None else timeout * 1000):
            raise TimeoutError
        if not (data := os.read(self._reports.fileno(), READ_SIZE)):
            raise ConnectionError(self.explain_end(self.process.wait()))
        return data

    def explain_end(self, status: int) -> str:
        return f"it ended with status {status}"

    def write(self, data: bytes) -> None:
        self._orders.write(data)
        self._orders.flush()

    def cut(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self._reports.close()
        with contextlib.suppress(OSError):
            self._orders.close()
        self.process.wait()


def start_local_agent(job_id: str, *, site: bool = False) -> ProcessLine:
    # Starting beside the package finds this very copy of it, and keeps the user's modules from shadowing any.
    # Without `site` the start is quicker, and no start-up hook can print into the stream.
    command = [sys.executable, *([] if site else ["-S"]), "-m", "horovod.runner._agent", job_id]
    pipe = subprocess.PIPE
    return ProcessLine(subprocess.Popen(command, cwd=PACKAGE_PARENT, stdin=pipe, stdout=pipe, start_new_session=True))


class Seat(NamedTuple):
    """A host's part in a job."""

    name: str
    order: int
    slots: int | None  # None for an even share
    is_local: bool  # its agent is the launcher's own child
    environment: Mapping[str, str] = {}
    routes: Sequence[str] = ()  # addresses of the launcher's that this host probably reaches
    has_secret: bool = False  # and is never sent it, since its line is not encrypted

    def redact(self, credentials: Credentials) -> Credentials:
        return credentials._replace(secret="") if self.has_secret else credentials


class AgentGone(NamedTuple):
    """The last thing heard from a host."""

    reason: str


class Host:
    """Passes an agent's reports to `receive` on a thread. No method but `close` waits for the host."""

    def __init__(self, seat: Seat, line: Line, receive: Callable[[Host, Message | AgentGone], None]) -> None:
        self.seat, self.name = seat, seat.name
        self._line, self._receive = line, receive
        self._has_answered = False
        self._orders: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._speaker = threading.Thread(target=self._speak, name="roundel-orders", daemon=True)
        self._listener = threading.Thread(target=self._listen, name="roundel-host", daemon=True)
        if not seat.is_local:
            self.send(Heartbeat())
        self._speaker.start()
        self._listener.start()

    def send(self, order: Message) -> None:
        self._orders.put(order)

    def close(self) -> None:
        """After Stop: return once the job has ended on this host and its output has come, or the host is lost."""
        if not self._has_answered and not self.seat.is_local:
            self._line.cut()
        self._listener.join()
        self._speaker.join()
        self._line.close()

    def _speak(self) -> None:
        order: Message = Heartbeat()
        with contextlib.suppress(OSError):  # A dead agent is reported once, by the listener.
            while not isinstance(order, Stop):
                try:
                    order = self._orders.get(timeout=None if self.seat.is_local else HEARTBEAT_SECONDS)
                except queue.Empty:
                    order = Heartbeat()
                self._line.write(encode(order))

    def _listen(self) -> None:
        decoder = Decoder()
        reason = "the connection failed"
        try:
            while True:
                is_watched = self._has_answered and not self.seat.is_local
                for report in decoder.feed(self._line.read(SILENCE_SECONDS if is_watched else None)):
                    self._has_answered |= isinstance(report, Ready)
                    if not isinstance(report, Heartbeat):
                        self._receive(self, report)
        except TimeoutError:
            reason = f"no word from it for {SILENCE_SECONDS:g} s; check that the host is up, and its network link"
        except (OSError, ProtocolError) as error:
            reason = str(error)
        finally:
            self._line.cut()
            self._receive(self, AgentGone(reason))
