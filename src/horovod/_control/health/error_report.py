"""Telling the coordinator of an uncaught error, so that the job can name its first failure."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

from horovod._control.health.worker_state import Error
from horovod._control.rpc import Client
from horovod._errors import HorovodInternalError

_LONGEST_SUMMARY = 2_000
_LONGEST_TRACEBACK = 20_000
# Gloo and NCCL give only the text of their errors.
_LOST_PEER = re.compile(r"HorovodInternalError|gloo/transport.*Connection (closed|reset) by peer|ncclRemoteError")

# There are several if a process group has a coordinator of its own. Each function sends its client a snapshot.
_recipients: dict[Client, Callable[[], None]] = {}


def address_to(client: Client, send_snapshot: Callable[[], None]) -> None:
    _recipients[client] = send_snapshot
    earlier_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            earlier_hook(kind, error, trace)
        finally:
            report(error)

    sys.excepthook = hook


def report(error: BaseException) -> None:
    """Report an error that is about to end this worker. Only the first call after hvd.init() has any effect."""
    is_interactive = sys.flags.inspect or hasattr(sys, "ps1")
    if not _recipients or is_interactive:
        return
    whole = record_of(error)
    brief = whole._replace(summary=whole.summary[:_LONGEST_SUMMARY], traceback=whole.traceback[-_LONGEST_TRACEBACK:])
    while _recipients:
        client, send_snapshot = _recipients.popitem()
        with contextlib.suppress(OSError):  # A forked child gets this error too, since the client is its parent's.
            client.tell("raised", error=brief)
            send_snapshot()


def report_if_crashed() -> None:
    """Report an uncaught error at exit, in case the script has replaced our sys.excepthook."""
    error = getattr(sys, "last_value", None)
    if error is not None and getattr(sys.excepthook, "__module__", "") != __name__:
        report(error)


def record_of(error: BaseException) -> Error:
    summary = "".join(traceback.format_exception_only(error)).strip()
    return Error(type(error).__name__, summary, "".join(traceback.format_exception(error)), _is_consequence(error))


def _is_consequence(error: BaseException) -> bool:
    """Return whether the loss of another worker caused this error, which a framework may have wrapped."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__
    return any(isinstance(cause, HorovodInternalError) or _LOST_PEER.search(str(cause)) for cause in chain)
