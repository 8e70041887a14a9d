"""The coordinator's watch over a job: who is there, who went first, and who must be told."""

from __future__ import annotations

import time
from collections.abc import Callable

from horovod._control.health import diagnosis
from horovod._control.health.events import Event, Failed, Silent
from horovod._control.health.generation import LOST, Generation, StallLimits
from horovod._control.health.status import Status
from horovod._control.health.usage_report import describe_usage
from horovod._control.health.worker_state import Error, Fault, WorkerState
from horovod._control.rpc import Message, Reply

REVIEW_SECONDS = 0.25
_SILENCE_REPEAT_SECONDS = 1.0


class Monitor:
    def __init__(self, publish: Callable[[Event], None], on_loss: Callable[[int], None]) -> None:
        """`on_loss` hears of each worker that will take no further part."""
        self._publish, self._on_loss = publish, on_loss
        self.is_elastic = False
        self._workers: dict[int, WorkerState] = {}
        self._generations: dict[int, Generation] = {}  # each worker's latest
        self._latest: Generation | None = None
        self._unexplained: set[WorkerState] = set()
        self._lost: set[int] = set()
        self._reviewed_at = self._listened_at = time.monotonic()

    def attendance(self, worker: int) -> WorkerState:
        if worker not in self._workers:
            self._workers[worker] = WorkerState(worker)
        return self._workers[worker]

    def greet(self, worker: int, pid: int, send: Callable[[Message], None]) -> None:
        """A worker's command may run several programs in turn."""
        member = self.attendance(worker)
        member.pid, member.send, member.heard_at = pid, send, time.monotonic()
        if member.exit is None:
            member.dropped_at = member.error = member.parting = None
            self._unexplained.discard(member)
            self._lost.discard(worker)

    def hear(self, worker: int, message: Message, reply: Reply) -> None:
        kind, member, now = message["type"], self.attendance(worker), time.monotonic()
        member.heard_at = now
        if "status" in message:
            member.status = Status.from_json(message["status"])
        if kind == "heartbeat":
            member.send({"type": "heard"})
        elif kind == "enter":
            self._enter(member, message)
        elif kind == "leave":
            member.parting = message["how"]
            self._note_departure(member)
        elif kind == "raised":
            member.error = Error(*message["error"])
            self._lose(member, is_news=True)
        elif kind == "broken" and self._generations[worker].key == message["key"]:
            self._generations[worker].abort(LOST, message["text"])
        elif kind == "cause":
            member.has_seen_a_loss = True
            self._generations[worker].ask_cause(reply, now)

    def link_dropped(self, worker: int) -> None:
        member = self.attendance(worker)
        was_expected, member.dropped_at = member.is_gone, time.monotonic()
        self._note_departure(member)
        if not was_expected:
            self._unexplained.add(member)

    def exited(self, worker: int, how: str, succeeded: bool) -> None:
        member = self.attendance(worker)
        member.exit = member.exit or how
        self._unexplained.discard(member)
        if succeeded:
            self._note_departure(member)
        else:
            self._lose(member, is_news=False)

    def blame(self, worker: int) -> Fault:
        member, generation = self.attendance(worker), self._generations.get(worker)
        culprit = generation.culprit() if generation and member.is_innocent else None
        return (culprit or member).fault()

    def describe_progress(self) -> str:
        tables = [diagnosis.describe_progress(each.members, time.monotonic()) for each in self._live_generations()]
        return "\n".join(tables) or "No rank is between hvd.init() and hvd.shutdown()."

    def describe_usage(self) -> str:
        return describe_usage(self._latest.members if self._latest else [])

    def review(self) -> bool:
        """Return whether a review was due."""
        now = time.monotonic()
        if (pause := now - self._reviewed_at) < REVIEW_SECONDS:
            return False
        self._reviewed_at = now
        if pause > diagnosis.SILENT_SECONDS:  # this process was suspended, so the silence is not the workers'
            for member in self._workers.values():
                member.heard_at, member.status = now, member.status.without_waits()
        for member in [each for each in self._unexplained if each.is_explained(now)]:
            self._unexplained.remove(member)
            self._lose(member, is_news=True)
        for generation in self._live_generations():
            generation.review(now)
        if now - self._listened_at >= _SILENCE_REPEAT_SECONDS:
            self._listened_at = now
            for member in self._workers.values():
                if member.pid and not member.is_gone and now - member.heard_at > diagnosis.SILENT_SECONDS:
                    self._publish(Silent(member.worker, member.pid, now - member.heard_at))
        return True

    def _live_generations(self) -> list[Generation]:
        present = (each for worker, each in self._generations.items() if not self._workers[worker].is_gone)
        return list(dict.fromkeys(present))

    def _enter(self, member: WorkerState, message: Message) -> None:
        key, workers = message["key"], message["workers"]
        known = (self._generations.get(worker) for worker in workers)
        generation = next((each for each in known if each and each.key == key), None)
        if generation is None:
            members = [self.attendance(worker) for worker in workers]
            generation = Generation(key, members, StallLimits(*message["limits"]), self._publish)
        for worker in workers:
            self._generations.setdefault(worker, generation)
        self._generations[member.worker] = self._latest = generation
        generation.entered.add(member.worker)
        member.rank, member.host = workers.index(member.worker), message["host"]
        member.parting, member.has_seen_a_loss, member.status = None, False, member.status.without_waits()
        for lost in self._lost.intersection(workers):  # since the ranks met
            generation.note_departure(self._workers[lost])
            generation.abort(LOST, self._workers[lost].fault().describe())

    def _note_departure(self, member: WorkerState) -> None:
        if generation := self._generations.get(member.worker):
            generation.note_departure(member)
            generation.answer_questions(time.monotonic())

    def _lose(self, member: WorkerState, is_news: bool) -> None:
        """`is_news` says that the launcher does not know yet."""
        self._note_departure(member)
        if member.worker in self._lost:
            return
        self._lost.add(member.worker)
        if is_news:
            self._publish(Failed(member.fault()))
        # On this word, and not on a socket error: a forked loader worker keeps a dead rank's sockets open.
        text = self.blame(member.worker).describe()
        for generation in self._live_generations():
            if member in generation.members:
                generation.abort(LOST, text, None if self.is_elastic else generation.members.index(member))
        self._on_loss(member.worker)
