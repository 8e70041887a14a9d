"""The job's meeting point and watchman. It takes no part in collectives."""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import selectors
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

from horovod._control.coordinator import timeline_writer
from horovod._control.coordinator.elastic_rendezvous import Roster
from horovod._control.coordinator.store import Board
from horovod._control.health import REVIEW_SECONDS, Event, Fault, Monitor, Notice
from horovod._control.rpc import Link, Listener, Message, Reply

T = TypeVar("T")


def _print_notices(event: Event) -> None:
    if isinstance(event, Notice):
        print(f"Roundel: {event.text}", file=sys.stderr, flush=True)


class Coordinator:
    """Serves a job's workers on a thread of its own. Its public methods may be called from any thread."""

    def __init__(self, secret: str, host: str = "127.0.0.1", port: int = 0) -> None:
        self._selector = selectors.DefaultSelector()
        self._gate = Listener(host, port, secret, self._selector, self._admit)
        self.host, self.port, self.secret = host, self._gate.port, secret
        self._receptions: dict[str, Callable[[Link, Message], None]] = {}
        self.on_event: Callable[[Event], None] = _print_notices  # called on the coordinator's thread; must not block
        self._board = Board()
        self._monitor = Monitor(self._publish, self._on_loss)
        self._traces = timeline_writer.Traces(self._publish, self._tell_others)
        self._roster: Roster | None = None
        self._workers: dict[Link, int | None] = {}
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._bell, self._ear = socket.socketpair()
        self._selector.register(self._ear, selectors.EVENT_READ, self._run_errands)
        self._serving = True
        self._thread = threading.Thread(target=self._serve, name="roundel-coordinator", daemon=True)
        self._thread.start()

    def worker_exited(self, worker: int, how: str, succeeded: bool = False) -> None:
        """Take the launcher's word that a worker has ended or is given up, so that nobody waits for it."""

        def note() -> None:
            self._read_all_from(worker)
            self._monitor.exited(worker, how, succeeded)
            self._on_loss(worker, succeeded)

        self._later(note)

    def blame(self, worker: int) -> Fault:
        """The first failure behind a worker's end: its own, or that of the worker whose going caused it."""
        return self._now(lambda: self._monitor.blame(worker))

    def describe_progress(self) -> str:
        return self._now(self._monitor.describe_progress)

    def describe_usage(self) -> str:
        return self._now(self._monitor.describe_usage)

    def make_elastic(self, least: int) -> None:
        """Call before any worker starts. No generation has fewer than `least` workers, until one has finished."""
        self._monitor.is_elastic = True
        self._roster = Roster(least, self._publish, lambda worker, order: self._monitor.attendance(worker).send(order))

    def expect(self, workers: list[int]) -> None:
        """Call before these workers of an elastic job start. The first generation waits for all that are expected."""
        self._now(lambda: self._elastic_roster().expect(workers))

    def retire(self, worker: int) -> None:
        """Have a worker of an elastic job leave at its next commit."""
        self._later(lambda: self._elastic_roster().retire(worker))

    def welcome(self, purpose: str, receive: Callable[[Link, Message], None]) -> None:
        """Hand over each link that opens with a visit for this purpose. `receive` must not block."""
        self._receptions[purpose] = receive

    def close(self) -> None:
        self._serving = False
        self._later(lambda: None)
        self._thread.join()

    def _publish(self, event: Event) -> None:
        self.on_event(event)

    def _elastic_roster(self) -> Roster:
        if self._roster is None:
            raise ValueError("the job is not elastic")
        return self._roster

    def _on_loss(self, worker: int, succeeded: bool = False) -> None:
        fault = self._monitor.attendance(worker).fault()
        self._board.worker_gone(worker, f"rank {worker if fault.rank is None else fault.rank} {fault.how}")
        if self._roster:
            self._roster.remove(worker, succeeded)

    def _now(self, question: Callable[[], T]) -> T:
        """Not from `on_event`, and not after close()."""
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()

        def errand() -> None:
            try:
                answer.set_result(question())
            except Exception as error:
                answer.set_exception(error)

        self._later(errand)
        return answer.result()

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
            try:
                for key, _ in self._selector.select(REVIEW_SECONDS):
                    key.data()
                if self._monitor.review() and self._roster:
                    self._roster.review()
            except Exception:  # without this thread, the job could hang with nobody to say so
                self._publish(Notice(f"the coordinator met an error, and goes on:\n{traceback.format_exc()}"))
        for link in list(self._workers):
            self._send(link, {"type": "goodbye"})
            self._drop(link)
        self._gate.close()
        for resource in (self._selector, self._bell, self._ear):
            resource.close()

    def _admit(self, link: Link) -> None:
        self._workers[link] = None
        self._selector.register(link.socket, selectors.EVENT_READ, lambda: self._read(link))

    def _read_all_from(self, worker: int) -> None:
        """Its last words may be behind the news of its exit."""
        for link in [link for link, owner in self._workers.items() if owner == worker]:
            self._read(link)

    def _read(self, link: Link) -> None:
        if link not in self._workers:
            return
        try:
            for message in link.receive():
                self._handle(link, message)
        except (OSError, ValueError, KeyError, TypeError):  # a bad message costs its sender the link, not the job
            self._drop(link)

    def _drop(self, link: Link) -> None:
        if link in self._workers:
            worker = self._workers.pop(link)
            self._selector.unregister(link.socket)
            link.close()
            if worker is not None and worker not in self._workers.values():
                self._monitor.link_dropped(worker)

    def _tell_others(self, worker: int, order: Message) -> None:
        for link, other in self._workers.items():
            if other not in (None, worker):
                self._send(link, order)

    @staticmethod
    def _send(link: Link, message: Message) -> None:
        with contextlib.suppress(OSError):  # the next read notices
            link.send(message)

    def _handle(self, link: Link, message: Message) -> None:
        def reply(answer: Message) -> None:
            self._send(link, {"reply_to": message["id"], **answer})

        kind, worker = message["type"], self._workers[link]
        if kind == "hello":
            self._workers[link] = message["worker"]
            link.probe_when_idle()
            self._monitor.greet(message["worker"], message["pid"], lambda order: self._send(link, order))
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
        elif kind in timeline_writer.QUESTIONS:
            reply({"value": self._traces.answer(worker, message)})
        elif kind in ("is_under_way", "absent", "apply"):
            self._consult_roster(worker, message, reply)
        else:
            self._monitor.hear(worker, message, reply)

    def _consult_roster(self, worker: int, message: Message, reply: Reply) -> None:
        roster = self._elastic_roster()
        if message["type"] == "apply":
            self._monitor.attendance(worker).parting = None  # it called shutdown() only to call init()
            roster.apply(worker, message["introduction"], message["has_state"], message["missed_commits"], reply)
        else:
            reply({"value": roster.absent() if message["type"] == "absent" else roster.generations > 0})
