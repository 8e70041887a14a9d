"""A worker's connection to the coordinator."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from horovod._control import Credentials, start_thread
from horovod._control.rpc import wire
from horovod._control.rpc.addresses import local_end

_ROUND_TRIP = struct.Struct("68xI")  # tcpi_rtt in Linux's struct tcp_info, in microseconds


def for_at_most(seconds: float) -> Callable[[], None]:
    """Return a `keep_waiting` callback that raises TimeoutError once this many seconds have passed."""
    deadline = time.monotonic() + seconds

    def keep_waiting() -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    return keep_waiting


class Client:
    """A connection that several threads can share. Raises ConnectionError if the coordinator refuses, or is gone."""

    def __init__(self, credentials: Credentials, worker: int, address: str | None = None) -> None:
        self.credentials, self.worker, self._pid = credentials, worker, os.getpid()
        self._link = wire.connect(credentials.host, credentials.port, credentials.secret)
        # The address that routes to the coordinator is the one at which peers can reach this host.
        self.address: str = address or local_end(self._link.socket)
        self._ids = itertools.count()
        self._replies: dict[int, queue.SimpleQueue[wire.Message]] = {}
        self._loss: str | None = None
        # handlers for messages other than replies, by type
        self.handlers: dict[str, Callable[[wire.Message], None]] = {}
        # This is called if the link breaks before the coordinator has said goodbye.
        self.on_loss: Callable[[str], None] = lambda _: None
        self._link.probe_when_idle()
        self.tell("hello", worker=worker, pid=os.getpid())
        start_thread("roundel-control", self._listen, self._stop_listening)

    @property
    def is_over(self) -> bool:
        return self._loss is not None

    def round_trip(self) -> float:
        """The kernel's estimate of this connection's round trip in seconds, or 0 where it gives none."""
        with contextlib.suppress(AttributeError, OSError):
            facts = self._link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _ROUND_TRIP.size)
            return _ROUND_TRIP.unpack(facts)[0] / 1e6
        return 0.0

    def tell(self, kind: str, **fields: Any) -> None:
        if os.getpid() != self._pid:
            raise ConnectionError("a forked process cannot take its parent's place in the job")
        self._link.send({"type": kind, **fields})

    def ask(self, kind: str, keep_waiting: Callable[[], None], **fields: Any) -> Any:
        """Send a question and wait for its answer. `keep_waiting` ends the wait by raising."""
        number = next(self._ids)
        replies = self._replies[number] = queue.SimpleQueue()
        try:
            self.tell(kind, id=number, **fields)
            while True:
                try:
                    reply = replies.get(timeout=wire.TICK_SECONDS)
                    break
                except queue.Empty:
                    if self._loss and replies.empty():
                        raise ConnectionError(self._loss) from None
                keep_waiting()
        finally:
            del self._replies[number]
        if "error" in reply:
            raise ConnectionError(reply["error"])
        return reply["value"]

    def _stop_listening(self) -> None:
        self.on_loss = lambda _: None
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RD)

    def _listen(self) -> None:
        is_expected = False
        try:
            while True:
                for message in self._link.receive(60):
                    if "reply_to" not in message:
                        is_expected |= message["type"] == "goodbye"
                        if handle := self.handlers.get(message["type"]):
                            handle(message)
                    elif replies := self._replies.get(message["reply_to"]):
                        replies.put(message)
        except OSError as error:
            self._loss = f"lost the job's coordinator at {self.credentials.host}:{self.credentials.port} ({error})"
            if not is_expected:
                self.on_loss(self._loss)
