"""The launcher's end of the connection to one host's agent."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, NamedTuple, cast

import horovod
from horovod.runner._protocol import READ_SIZE, Decoder, Message, ProtocolError, Stop, encode


class AgentGone(NamedTuple):
    """The last thing heard from a host."""

    reason: str


def start_local_agent(job: str) -> subprocess.Popen[bytes]:
    # Starting beside the package finds this very copy of it, and keeps the user's modules from shadowing any.
    # Without `site` the start is quicker, and no start-up hook can print into the stream.
    return subprocess.Popen(
        [sys.executable, "-S", "-m", "horovod.runner._agent", job],
        cwd=os.path.dirname(os.path.dirname(horovod.__file__)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


class Host:
    """Talks to an agent through the stdin and stdout of `process`, and passes its reports to `receive` on a thread."""

    def __init__(self, process: subprocess.Popen[bytes], receive: Callable[[Message | AgentGone], None]) -> None:
        self._process = process
        self._orders = cast(IO[bytes], process.stdin)
        self._reports = cast(IO[bytes], process.stdout)
        self._receive = receive
        self._listener = threading.Thread(target=self._listen, name="roundel-host", daemon=True)
        self._listener.start()

    def send(self, order: Message) -> None:
        # A dead agent is reported once, by the listener.
        with contextlib.suppress(ConnectionError):
            self._orders.write(encode(order))
            self._orders.flush()

    def close(self) -> None:
        """Return once every process of the job on this host has ended, and its output has been received."""
        self.send(Stop())
        with contextlib.suppress(ConnectionError):
            self._orders.close()
        self._listener.join()
        self._process.wait()

    def _listen(self) -> None:
        decoder = Decoder()
        reason = "the connection failed"
        try:
            with self._reports:
                while data := os.read(self._reports.fileno(), READ_SIZE):
                    for report in decoder.feed(data):
                        self._receive(report)
            reason = f"it ended with status {self._process.wait()}"
        except ProtocolError as error:
            reason = str(error)
        finally:
            self._receive(AgentGone(reason))
