"""What `breakpoint()` runs in a worker of horovodrun: pdb, with the launcher's terminal for its input and output.

Each time that pdb stops, the worker opens a link to the launcher, and closes it when the program goes on. The launcher
serves one link at a time, so the workers take turns.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any

from horovod import _variables
from horovod._control import Credentials, own_worker_number, rpc

HOOK = f"{__name__}.set_trace"  # the value of PYTHONBREAKPOINT
PURPOSE = "debug"
# The first byte of each message to the launcher. Both carry text to show, and READ also asks for a line.
SHOW, READ = b"s", b"r"
_DIAL_SECONDS = 30.0


class _Terminal(io.TextIOBase):
    """The launcher's terminal. It sends whole lines, and a prompt together with the request for its answer."""

    def __init__(self) -> None:
        self._link: rpc.Link | None = None
        self._unsent = ""

    def write(self, text: str) -> int:
        self._unsent += text
        if text.endswith("\n"):
            with contextlib.suppress(OSError):
                self._send(SHOW)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        try:
            return bytes(self._send(READ).receive_blob()).decode(errors="replace")
        except OSError:
            return ""

    def release(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _send(self, kind: bytes) -> rpc.Link:
        if self._link is None:
            credentials = Credentials.from_environment(os.environ)
            assert credentials is not None
            host, port, secret, _ = credentials
            self._link = rpc.open_handoff(host, port, secret, PURPOSE, {"worker": own_worker_number()}, _DIAL_SECONDS)
            self._link.receive_blob()  # This waits for the worker's turn.
        text, self._unsent = self._unsent, ""
        self._link.send_blob(kind + text.encode(errors="backslashreplace"))
        return self._link


def set_trace(*, header: str | None = None) -> None:
    """Stop in the caller, as `pdb.set_trace` does."""
    import pdb

    terminal: Any = _Terminal()

    class Debugger(pdb.Pdb):
        def interaction(self, *arguments: Any) -> None:
            try:
                super().interaction(*arguments)
            finally:
                terminal.release()

    # A process that was given another environment cannot reach the launcher, and uses its own streams.
    is_worker = _variables.COORDINATOR in os.environ and _variables.RANK in os.environ
    debugger = Debugger(stdin=terminal, stdout=terminal, nosigint=True) if is_worker else pdb.Pdb()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))
