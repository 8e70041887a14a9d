"""The job's meeting point. It takes no part in collectives."""

from __future__ import annotations

import contextlib
import queue
import selectors
import socket
import threading
from collections.abc import Callable

from horovod._control.board import Board
from horovod._control.wire import Gate, Link, Message


class Coordinator:
    """Serves a job's workers on a thread of its own. Its public methods may be called from any thread."""

    def __init__(self, secret: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self._selector = selectors.DefaultSelector()
        self._gate = Gate(host, port, secret, self._selector, self._admit)
        self.host, self.port, self.secret = host, self._gate.port, secret
        self._receptions: dict[str, Callable[[Link, Message], None]] = {}
        self._board = Board()
        self._workers: dict[Link, int | None] = {}
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._bell, self._ear = socket.socketpair()
        self._selector.register(self._ear, selectors.EVENT_READ, self._run_errands)
        self._serving = True
        self._thread = threading.Thread(target=self._serve, name="roundel-coordinator", daemon=True)
        self._thread.start()

    def worker_exited(self, rank: int, how: str) -> None:
        """Take the launcher's word that a worker has ended, so that nobody waits for it."""
        self._later(lambda: self._board.worker_gone(rank, f"rank {rank} {how}"))

    def welcome(self, purpose: str, receive: Callable[[Link, Message], None]) -> None:
        """Hand over each link that opens with a visit for this purpose. `receive` must not block."""
        self._receptions[purpose] = receive

    def close(self) -> None:
        self._serving = False
        self._later(lambda: None)
        self._thread.join()

    def _later(self, errand: Callable[[], None]) -> None:
        self._errands.put(errand)
        with contextlib.suppress(OSError):  # already closed
            self._bell.send(b"!")

    def _run_errands(self) -> None:
        self._ear.recv(4096)
        while not self._errands.empty():
            self._errands.get()()

    def _serve(self) -> None:
        while self._serving:
            for key, _ in self._selector.select():
                key.data()
        for link in list(self._workers):
            self._drop(link)
        self._gate.close()
        for resource in (self._selector, self._bell, self._ear):
            resource.close()

    def _admit(self, link: Link) -> None:
        self._workers[link] = None
        self._selector.register(link.socket, selectors.EVENT_READ, lambda: self._read(link))

    def _read(self, link: Link) -> None:
        try:
            for message in link.receive():
                self._handle(link, message)
        except (OSError, ValueError, KeyError, TypeError):  # a bad message costs its sender the link, not the job
            self._drop(link)

    def _drop(self, link: Link) -> None:
        if link in self._workers:
            del self._workers[link]
            self._selector.unregister(link.socket)
            link.close()

    def _handle(self, link: Link, message: Message) -> None:
        def reply(answer: Message) -> None:
            with contextlib.suppress(OSError):  # the next read notices
                link.send({"reply_to": message["id"], **answer})

        kind, worker = message["type"], self._workers[link]
        if kind == "hello":
            self._workers[link] = message["worker"]
        elif kind == "visit":
            receive = self._receptions[message["purpose"]]
            del self._workers[link]
            self._selector.unregister(link.socket)
            receive(link, message)
        elif worker is None:
            raise ValueError("a worker must say hello first")
        elif kind == "gather":
            self._board.gather(message["key"], message["workers"], worker, message["value"], reply)
        elif kind == "arrived":
            reply({"value": self._board.arrived_at(message["key"])})
        elif kind == "post":
            self._board.post(message["key"], message["value"])
        elif kind == "read":
            self._board.read(message["key"], reply)
