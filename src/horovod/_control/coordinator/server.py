"""The coordinator, a server through which workers find each other and which watches their health."""

from __future__ import annotations

import contextlib
import logging
import time
import traceback
from collections.abc import Callable
from typing import Any

from horovod._control import EventLoop
from horovod._control.coordinator import trace_file
from horovod._control.coordinator.elastic_rendezvous import ElasticRendezvous, JoinRequest
from horovod._control.coordinator.store import StoreServer
from horovod._control.health import REVIEW_SECONDS, Event, Fault, Monitor, Notice, WorkerState, mistakes
from horovod._control.rpc import LOOPBACK, Link, Listener, Message, Reply

logger = logging.getLogger(__name__)

_LAST_SAMPLES_SECONDS = 2.0


def _log_notices(event: Event) -> None:
    if isinstance(event, Notice):
        logger.warning("%s", event.text)


class Coordinator:
    """Serves a job's workers on a thread of its own. Its public methods may be called from any thread."""

    has_met_a_worker = False

    def __init__(self, secret: str, host: str = LOOPBACK, port: int = 0) -> None:
        self._loop = EventLoop()
        try:
            self._listener = Listener(host, port, secret, self._loop.selector, self._admit)
        except OSError:
            self._loop.close()
            raise
        self.host, self.port, self.secret = host, self._listener.port, secret
        self._handoff_handlers: dict[str, Callable[[Link, Message], None]] = {}
        # This is called on the coordinator's thread, and must not block.
        self.on_event: Callable[[Event], None] = _log_notices
        self._store = StoreServer()
        self._monitor = Monitor(self._publish, self._on_loss)
        self._mistakes = mistakes.MistakeFinder(self._publish)
        self._timeline = trace_file.TimelineWriter(self._publish, self._send_to_others)
        self._rendezvous: ElasticRendezvous | None = None
        self._workers: dict[Link, int | None] = {}
        self._is_closed = False
        self._loop.start_thread("roundel-coordinator", self._serve_once)

    def change_secret(self, secret: str) -> None:
        """For a secret that depends on the port. Call it before any worker starts."""
        self.secret = self._listener.secret = secret

    def continue_timeline(self) -> None:
        """Add to the timeline of the attempt before this one. Call it before any worker starts."""
        self._timeline.is_restart = True

    def worker_exited(self, worker: int, how: str, succeeded: bool = False) -> None:
        """Record that a worker has exited or was dropped by the launcher, so that nobody waits for it."""

        def note() -> None:
            for link in [link for link, owner in self._workers.items() if owner == worker]:
                self._read(link)  # The worker's error report can arrive after its exit status.
            self._monitor.exited(worker, how, succeeded)
            self._on_loss(worker, succeeded)

        self._loop.call_soon(note)

    def blame(self, worker: int) -> Fault:
        """Return the root cause of a worker's end: its own failure, or the earlier one that led to it."""
        return self._loop.call_and_wait(lambda: self._monitor.blame(worker))

    def excuse_lateness(self) -> None:
        """Count no waiting until now against the stall limits, because a worker is at a debugger's prompt."""
        self._loop.call_soon(self._monitor.excuse_lateness)

    def overview(self) -> list[dict[str, Any]]:
        """Return the figures of each rank that is in the job now."""
        return self._loop.call_and_wait(self._monitor.overview)

    def name_straggler(self) -> str | None:
        return self._loop.call_and_wait(self._monitor.name_straggler)

    def keep_snapshots(self) -> None:
        """Have the ranks asked for their stacks at each stall and failure. Call it before any worker starts."""
        self._monitor.snapshots.is_enabled = True

    def ask_for_snapshots(self, reason: str) -> None:
        self._loop.call_soon(lambda: self._monitor.ask_for_snapshots(reason))

    def await_snapshots(self) -> None:
        """Before ranks are ended, give them a moment to send the stacks that they have been asked for."""
        while self._loop.call_and_wait(self._monitor.snapshots.is_awaiting):
            time.sleep(0.01)

    def describe_attempt(self) -> dict[str, Any]:
        """Return this coordinator's part of the job's record."""
        return self._loop.call_and_wait(
            lambda: {
                "history": self._monitor.history.to_json(),
                "findings": self._mistakes.describe(),
                "snapshots": self._monitor.snapshots.to_json(),
                "ranks": self._monitor.overview(includes_ended=True),
            }
        )

    def effects(self) -> set[str]:
        """Return the fields of Settings that have had an effect, of those that may have none. See Monitor.effects."""
        return self._loop.call_and_wait(
            lambda: self._monitor.effects | ({"timeline"} if self._timeline.has_traced else set())
        )

    def describe_usage(self) -> str:
        """Return the text of `horovodrun --report`."""
        return self._loop.call_and_wait(
            lambda: f"{self._monitor.describe_usage()}\n{self._mistakes.describe()}".rstrip()
        )

    def finish_checks(self) -> list[str]:
        """At the end of a job, wait briefly for samples that are on their way. Return every warning of the checks."""
        deadline = time.monotonic() + _LAST_SAMPLES_SECONDS
        while self._loop.call_and_wait(self._awaits_samples) and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._loop.call_and_wait(self._mistakes.finish)

    def make_elastic(self, min_workers: int) -> None:
        """Call before any worker starts. No generation has fewer than `min_workers` workers, until one has finished."""
        self._monitor.is_elastic = True
        self._rendezvous = ElasticRendezvous(
            min_workers, self._publish, lambda worker, command: self._monitor.state_of(worker).send(command)
        )

    def expect(self, workers: list[int]) -> None:
        """Call before these workers of an elastic job start. The first generation waits for all that are expected."""
        self._loop.call_and_wait(lambda: self._elastic_rendezvous().expect(workers))

    def retire(self, worker: int) -> None:
        """Have a worker of an elastic job leave at its next commit."""
        self._loop.call_soon(lambda: self._elastic_rendezvous().retire(worker))

    def is_finishing(self) -> bool:
        """Whether a member of an elastic job has exited with code 0, and no other has asked to train on."""
        return self._loop.call_and_wait(lambda: self._elastic_rendezvous().is_finishing)

    def give_up_on(self, worker: int, cause: str) -> None:
        """Fail every meeting that awaits a worker which will never connect."""
        self._loop.call_soon(lambda: self._store.worker_gone(worker, cause))

    def has_active_workers(self) -> bool:
        """Whether any connected worker has yet to shut down or fail."""

        return self._loop.call_and_wait(lambda: not all(state.is_gone for state in self._connected()))

    def allow_timeline(self, name: str) -> None:
        """Name the timeline's file, in place of this process's HOROVOD_TIMELINE. Call it before any worker starts."""
        self._timeline.own_name = name.strip()

    def register_handler(self, purpose: str, receive: Callable[[Link, Message], None]) -> None:
        """Pass each link that opens with a handoff message for this purpose to `receive`, which must not block."""
        self._handoff_handlers[purpose] = receive

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._loop.stop()
        for link in list(self._workers):
            self._send(link, {"type": "goodbye"})
            self._drop(link)
        self._listener.close()
        self._loop.close()

    def _publish(self, event: Event) -> None:
        self.on_event(event)

    def _awaits_samples(self) -> bool:
        for link in list(self._workers):
            self._read(link)
        running = (state for state in self._connected() if not (state.leave_reason or state.error))
        return any(self._mistakes.could_await(state.worker) for state in running)

    def _connected(self) -> list[WorkerState]:
        return [self._monitor.state_of(worker) for worker in self._workers.values() if worker is not None]

    def _elastic_rendezvous(self) -> ElasticRendezvous:
        if self._rendezvous is None:
            raise ValueError("the job is not elastic")
        return self._rendezvous

    def _on_loss(self, worker: int, succeeded: bool = False) -> None:
        fault = self._monitor.state_of(worker).fault()
        self._store.worker_gone(worker, f"rank {worker if fault.rank is None else fault.rank} {fault.how}")
        if self._rendezvous:
            self._rendezvous.remove(worker, succeeded)

    def _serve_once(self) -> None:
        try:
            self._loop.run_once(REVIEW_SECONDS)
            if self._monitor.review() and self._rendezvous:
                self._rendezvous.review()
        except Exception:  # If this thread died, the job could hang and nothing would report it.
            self._publish(Notice(f"the coordinator met an error, and goes on:\n{traceback.format_exc()}"))

    def _admit(self, link: Link) -> None:
        self._workers[link] = None
        self._loop.add_reader(link.socket, lambda: self._read(link))

    def _read(self, link: Link) -> None:
        if link not in self._workers:
            return
        try:
            for message in link.receive():
                self._handle(link, message)
        except (OSError, ValueError, KeyError, TypeError):  # A bad message closes only its sender's link.
            self._drop(link)

    def _drop(self, link: Link) -> None:
        if link in self._workers:
            worker = self._workers.pop(link)
            self._loop.remove_reader(link.socket)
            link.close()
            if worker is not None and worker not in self._workers.values():
                self._monitor.link_dropped(worker)

    def _send_to_others(self, worker: int, command: Message) -> None:
        for link, other in self._workers.items():
            if other not in (None, worker):
                self._send(link, command)

    @staticmethod
    def _send(link: Link, message: Message) -> None:
        with contextlib.suppress(OSError):  # The next read notices a broken link.
            link.send(message)

    def _handle(self, link: Link, message: Message) -> None:
        def reply(answer: Message) -> None:
            self._send(link, {"reply_to": message["id"], **answer})

        kind, worker = message["type"], self._workers[link]
        if kind == "hello":
            self._workers[link] = message["worker"]
            self.has_met_a_worker = True
            link.probe_when_idle()
            self._monitor.register(message["worker"], message["pid"], lambda command: self._send(link, command))
        elif kind == "handoff":
            receive = self._handoff_handlers[message["purpose"]]
            del self._workers[link]
            self._loop.remove_reader(link.socket)
            receive(link, message)
        elif worker is None:
            raise ValueError("a worker must say hello first")
        elif kind == "gather":
            self._store.gather(message["key"], message["workers"], worker, message["value"], reply)
        elif kind == "arrived":
            reply({"value": self._store.arrived_at(message["key"])})
        elif kind == "leave_scope":
            self._store.leave_scope(message["scope"], worker, message["cause"])
        elif kind == "post":
            self._store.post(message["key"], message["value"])
        elif kind == "read":
            self._store.read(message["key"], reply)
        elif kind == "operate":
            reply({"value": self._store.operate(message["key"], message["operation"], message["arguments"])})
        elif kind == "sample":
            self._mistakes.add(worker, mistakes.Sample(*message["sample"]))
        elif kind in trace_file.TIMELINE_REQUESTS:
            reply({"value": self._timeline.answer(worker, message)})
        elif kind == "is_under_way":
            reply({"value": self._elastic_rendezvous().generations > 0})
        elif kind == "absent":
            reply({"value": self._elastic_rendezvous().absent()})
        elif kind == "apply":
            self._handle_application(worker, message, reply)
        else:
            self._monitor.handle_message(worker, message, reply)

    def _handle_application(self, worker: int, message: Message, reply: Reply) -> None:
        member, rendezvous = self._monitor.state_of(worker), self._elastic_rendezvous()
        if member.drop_reason:  # The launcher prints the reason, so the worker may exit in silence.
            reply({"value": None})
            return
        # If the worker has called shutdown(), it did so only in order to call init() again.
        is_training, member.leave_reason = member.leave_reason is None, None
        member.host, member.has_state = message.get("host", member.host), message["has_state"]
        request = JoinRequest(message["introduction"], member.has_state, message["missed_commits"], reply, is_training)
        rendezvous.apply(worker, request)
