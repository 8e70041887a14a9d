"""Telling the coordinator of a complete checkpoint, for the job's record and its metrics."""

from __future__ import annotations

import contextlib
import os

from horovod._control.rpc import Client

_recipients: list[Client] = []  # There are several if a process group has a coordinator of its own.


def address_to(client: Client) -> None:
    _recipients[:] = [*(other for other in _recipients if not other.is_over), client]


def report_checkpoint(path: str | os.PathLike[str]) -> None:
    """Call this on one rank, from any thread, once a checkpoint is complete. Outside a job it does nothing."""
    for client in _recipients.copy():
        with contextlib.suppress(OSError):
            client.tell("checkpoint", path=os.fspath(path))
