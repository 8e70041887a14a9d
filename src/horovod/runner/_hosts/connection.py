"""The launcher's end of the connection to one host's agent."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import queue
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple, Protocol, cast

from horovod._control import Credentials, rpc
from horovod._installation import PACKAGE_PARENT
from horovod.runner._agent import (
    HEARTBEAT_SECONDS,
    READ_SIZE,
    SILENCE_SECONDS,
    AgentMessage,
    AgentReady,
    Heartbeat,
    MessageDecoder,
    StandingBy,
    Stop,
    encode_message,
)


class AgentStream(Protocol):
    """A byte stream to an agent. One thread reads, and another writes."""

    def read(self, timeout: float | None) -> bytes:
        """Return some bytes. Raises TimeoutError if none come in time, or another OSError if the stream has ended."""

    def write(self, data: bytes) -> None: ...

    def interrupt(self) -> None:
        """Wake the reader and the writer, without waiting for the other end."""

    def close(self) -> None: ...


class ProcessStream:
    """The stdin and stdout of an agent, or of the ssh process that leads to one."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self._requests, self._reports = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)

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
        self._requests.write(data)
        self._requests.flush()

    def interrupt(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self._reports.close()
        with contextlib.suppress(OSError):
            self._requests.close()
        self.process.wait()


class LinkStream:
    """An agent's byte stream inside the frames of an authenticated link."""

    def __init__(self, link: rpc.Link) -> None:
        self._link = link

    def read(self, timeout: float | None) -> bytes:
        return b"".join(self._link.wait_for_frames(timeout))

    def write(self, data: bytes) -> None:
        self._link.send_chunks(data)

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._link.close()


def start_local_agent(job_id: str, *, site: bool = False) -> ProcessStream:
    # Starting in the package's parent folder imports this same copy, and the user's modules cannot shadow anything.
    # With -S the start is faster, and no start-up hook can print into the stream. The agent is then told where psutil
    # is.
    command = [sys.executable, *([] if site else ["-S"]), "-m", "horovod.runner._agent", job_id]
    if not site and (psutil := importlib.util.find_spec("psutil")) and psutil.origin:
        command.append(os.path.dirname(os.path.dirname(psutil.origin)))
    pipe = subprocess.PIPE
    return ProcessStream(subprocess.Popen(command, cwd=PACKAGE_PARENT, stdin=pipe, stdout=pipe, start_new_session=True))


class HostInfo(NamedTuple):
    """What the launcher knows about a host before its agent answers."""

    name: str
    order: int
    slots: int | None  # None for an even share
    is_local: bool  # its agent is the launcher's own child
    environment: Mapping[str, str] = {}
    routes: Sequence[str] = ()  # the launcher's addresses that this host can probably reach
    # The host has the secret already. We never send it there, because its stream is not encrypted.
    has_secret: bool = False

    def redact(self, credentials: Credentials) -> Credentials:
        return credentials._replace(secret="") if self.has_secret else credentials


class AgentGone(NamedTuple):
    """The final report for a host: its stream has ended."""

    reason: str


class AgentConnection:
    """Passes an agent's reports to `receive` on a thread of its own. Only `close` ever waits for the host."""

    def __init__(
        self, info: HostInfo, stream: AgentStream, receive: Callable[[AgentConnection, AgentMessage | AgentGone], None]
    ) -> None:
        self.info, self.name = info, info.name
        self._stream, self._receive = stream, receive
        self._has_answered = self._stands_by = False
        self._requests: queue.SimpleQueue[AgentMessage] = queue.SimpleQueue()
        self._sender = threading.Thread(target=self._send_loop, name="roundel-requests", daemon=True)
        self._receiver = threading.Thread(target=self._receive_loop, name="roundel-host", daemon=True)
        if not info.is_local:
            self.send(Heartbeat())
        self._sender.start()
        self._receiver.start()

    def send(self, request: AgentMessage) -> None:
        self._requests.put(request)

    def close(self) -> AgentStream | None:
        """Wait until the job has ended on this host and its output has arrived, or the host is lost.

        Send Stop first. If the agent stands by, its stream stays open and is returned.
        """
        if not self._has_answered and not self.info.is_local:
            self._stream.interrupt()
        self._receiver.join()
        self._sender.join()
        if self._stands_by:
            return self._stream
        self._stream.close()
        return None

    def _send_loop(self) -> None:
        request: AgentMessage = Heartbeat()
        with contextlib.suppress(OSError):  # The receiving thread reports a dead agent.
            while not isinstance(request, Stop):
                try:
                    request = self._requests.get(timeout=None if self.info.is_local else HEARTBEAT_SECONDS)
                except queue.Empty:
                    request = Heartbeat()
                self._stream.write(encode_message(request))

    def _receive_loop(self) -> None:
        decoder = MessageDecoder()
        reason = "the connection failed"
        try:
            while True:
                is_watched = self._has_answered and not self.info.is_local
                for report in decoder.feed(self._stream.read(SILENCE_SECONDS if is_watched else None)):
                    self._has_answered |= isinstance(report, AgentReady)
                    if isinstance(report, StandingBy):
                        self._stands_by = True
                        return
                    if not isinstance(report, Heartbeat):
                        self._receive(self, report)
        except TimeoutError:
            reason = f"no word from it for {SILENCE_SECONDS:g} s; check that the host is up, and its network link"
        except OSError as error:
            reason = str(error)
        finally:
            if not self._stands_by:
                self._stream.interrupt()
                self._receive(self, AgentGone(reason))
