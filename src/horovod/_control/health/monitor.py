"""The health monitor, which tracks the live workers, finds the first failure, and tells the other workers about it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from horovod._control.health import diagnosis
from horovod._control.health.events import Checkpointed, Event, Failed, Notice, Silent, Stuck
from horovod._control.health.generation import LOST, Generation, StallLimits
from horovod._control.health.history import History
from horovod._control.health.link_check import LinkCheck
from horovod._control.health.overview import overviews_of
from horovod._control.health.snapshots import SnapshotCollector
from horovod._control.health.status import Snapshot, Status
from horovod._control.health.usage_report import describe_usage, name_straggler
from horovod._control.health.worker_state import Error, Fault, WorkerState
from horovod._control.rpc import Message, Reply

REVIEW_SECONDS = 0.25
# These are among a job's effects once a rank has reported at all, and once one has used Roundel itself.
HAD_REPORTS, HAD_SESSION = "reports", "session"
_SILENCE_REPEAT_SECONDS = 1.0


class Monitor:
    def __init__(self, publish: Callable[[Event], None], on_loss: Callable[[int], None]) -> None:
        """`on_loss` is called for each worker that will take no further part."""
        self._publish, self._on_loss = publish, on_loss
        self.is_elastic = False
        self.history = History()
        self.snapshots = SnapshotCollector()
        self.effects: set[str] = set()  # every rank's Status.used_settings, and HAD_REPORTS and HAD_SESSION
        self._workers: dict[int, WorkerState] = {}
        self._generations: dict[int, Generation] = {}  # each worker's latest generation
        self._latest: Generation | None = None
        self._unexplained: set[WorkerState] = set()
        self._lost: set[int] = set()
        self._reviewed_at = self._listened_at = time.monotonic()

    def state_of(self, worker: int) -> WorkerState:
        if worker not in self._workers:
            self._workers[worker] = WorkerState(worker)
        return self._workers[worker]

    def register(self, worker: int, pid: int, send: Callable[[Message], None]) -> None:
        """Record a worker's new connection. It may have several in turn, if its command runs several programs."""
        member = self.state_of(worker)
        member.pid, member.send, member.heard_at = pid, send, time.monotonic()
        if member.exit is None:
            member.dropped_at = member.error = member.leave_reason = None
            self._unexplained.discard(member)
            self._lost.discard(worker)

    def handle_message(self, worker: int, message: Message, reply: Reply) -> None:
        kind, member, now = message["type"], self.state_of(worker), time.monotonic()
        member.heard_at = now
        if "status" in message:
            member.take_status(Status.from_json(message["status"]))
            self.effects.update(member.status.used_settings)
            if generation := self._generations.get(worker):
                self.history.note(generation.key, len(generation.members), member)
        if kind == "heartbeat":
            member.send({"type": "heard"})
        elif kind == "enter":
            self._enter(member, message)
        elif kind == "leave":
            member.leave_reason = message["how"]
            self._note_departure(member)
        elif kind == "snapshot":
            self.snapshots.add(member, Snapshot(*message["snapshot"]))
        elif kind == "checkpoint":
            self._publish(Checkpointed(str(message["path"])))
        elif kind == "raised":
            member.error = Error(*message["error"])
            self._lose(member, is_unreported=True)
        elif kind == "broken" and self._generations[worker].key == message["key"]:
            self._generations[worker].abort(LOST, message["text"])
        elif kind == "cannot_connect":
            generation = self._generations[worker]
            if generation.links and not generation.is_aborted:
                generation.links.note_connect_failure(member, message["text"], message["is_own_fault"], reply, now)
            else:
                reply({"value": None})
        elif kind == "links" and (links := self._generations[worker].links):
            links.note_result(worker, message["key"], dict(message["failures"]), now)
        elif kind == "activity":
            reply({"value": diagnosis.activity_table(self._generations[worker].members, now)})
        elif kind == "cause":
            member.has_seen_a_loss = True
            self._generations[worker].ask_cause(reply, now)

    def link_dropped(self, worker: int) -> None:
        member = self.state_of(worker)
        was_expected, member.dropped_at = member.is_gone, time.monotonic()
        self._note_departure(member)
        if not was_expected and not member.is_only_watched:
            self._unexplained.add(member)

    def exited(self, worker: int, how: str, succeeded: bool) -> None:
        member = self.state_of(worker)
        member.exit = member.exit or how
        self._unexplained.discard(member)
        if succeeded:
            self._note_departure(member)
        else:
            self._lose(member, is_unreported=False)

    def blame(self, worker: int) -> Fault:
        member, generation = self.state_of(worker), self._generations.get(worker)
        first_failure = generation.first_failure() if generation and member.is_secondary_failure else None
        return (first_failure or member).fault()

    def overview(self, includes_ended: bool = False) -> list[dict[str, Any]]:
        """Return each rank's figures. With `includes_ended`, a job whose ranks have all left gives their last ones."""
        now, generations = time.monotonic(), self._live_generations()
        if includes_ended and self._latest and not generations:
            generations = [self._latest]
        overviews = []
        for generation in generations:
            members = enumerate(generation.members)
            present = {rank: member for rank, member in members if self._generations[member.worker] is generation}
            overviews += overviews_of(present, now)
        return overviews

    def name_straggler(self) -> str | None:
        return name_straggler(self.history)

    def ask_for_snapshots(self, reason: str, is_giving_up: bool = False) -> None:
        """Ask the ranks of every generation that still has one. A rank that has just been lost is listed as silent."""
        generations = self._live_generations() or ([self._latest] if self._latest else [])
        self.snapshots.ask(reason, (member for each in generations for member in each.members), is_giving_up)

    def excuse_lateness(self) -> None:
        for generation in self._live_generations():
            generation.excused_at = time.monotonic()

    def describe_usage(self) -> str:
        return describe_usage(self._latest.members if self._latest else [], self.history)

    def review(self) -> bool:
        """Check for lost, silent and stalled workers, unless that was done recently. Return whether it was done now."""
        now = time.monotonic()
        if (pause := now - self._reviewed_at) < REVIEW_SECONDS:
            return False
        self._reviewed_at = now
        if pause > diagnosis.SILENT_SECONDS:  # This process was suspended, so the silence is not the workers' fault.
            for member in self._workers.values():
                member.heard_at, member.status = now, member.status.without_waits()
        for member in [candidate for candidate in self._unexplained if candidate.is_explained(now)]:
            self._unexplained.remove(member)
            self._lose(member, is_unreported=True)
        for generation in self._live_generations():
            generation.review(now)
        if now - self._listened_at >= _SILENCE_REPEAT_SECONDS:
            self._listened_at = now
            for member in self._workers.values():
                if member.pid and not member.is_gone and now - member.heard_at > diagnosis.SILENT_SECONDS:
                    self._publish(Silent(member.worker, member.pid, now - member.heard_at))
        return True

    def _live_generations(self) -> list[Generation]:
        present = (generation for worker, generation in self._generations.items() if not self._workers[worker].is_gone)
        return list(dict.fromkeys(present))

    def _enter(self, member: WorkerState, message: Message) -> None:
        key, workers = message["key"], message["workers"]
        known = (self._generations.get(worker) for worker in workers)
        generation = next((candidate for candidate in known if candidate and candidate.key == key), None)
        if generation is None:
            members = [self.state_of(worker) for worker in workers]
            generation = Generation(key, members, StallLimits(*message["limits"]), self._publish_finding)
            self.snapshots.begin_generation()
            if self.is_elastic:
                self._watch_links(generation)
        for worker in workers:
            self._generations.setdefault(worker, generation)
        self._generations[member.worker] = self._latest = generation
        generation.entered.add(member.worker)
        member.rank, member.host = workers.index(member.worker), message["host"]
        member.is_only_watched = message["is_only_watched"]
        member.recent_usages.clear()
        self.effects |= {HAD_REPORTS} if member.is_only_watched else {HAD_REPORTS, HAD_SESSION}
        member.leave_reason, member.has_seen_a_loss, member.status = None, False, member.status.without_waits()
        for lost in self._lost.intersection(workers):  # These workers were lost after the rendezvous.
            generation.note_departure(self._workers[lost])
            generation.abort(LOST, self._workers[lost].fault().describe())

    def _publish_finding(self, event: Event) -> None:
        if isinstance(event, Stuck) or (isinstance(event, Notice) and event.is_stall):
            self.ask_for_snapshots("stall", is_giving_up=isinstance(event, Stuck))
        self._publish(event)

    def _watch_links(self, generation: Generation) -> None:
        def retry(text: str) -> None:
            self._publish(Notice(f"{text}\nthe workers try once more"))
            generation.abort(LOST, text)

        last = self._latest
        is_retry = bool(last and last.links and last.links.has_failed and last.members == generation.members)
        generation.links = LinkCheck(generation.key, generation.members, is_retry, self._drop, retry)

    def _drop(self, member: WorkerState, how: str) -> None:
        member.drop_reason = member.exit = how
        self._lose(member, is_unreported=True)

    def _note_departure(self, member: WorkerState) -> None:
        if generation := self._generations.get(member.worker):
            generation.note_departure(member)
            generation.answer_cause_requests(time.monotonic())

    def _lose(self, member: WorkerState, is_unreported: bool) -> None:
        """Abort the operations that need this worker.

        `is_unreported` says that the launcher does not know of it yet.
        """
        self._note_departure(member)
        if member.worker in self._lost:
            return
        self._lost.add(member.worker)
        self.ask_for_snapshots("failure")
        if is_unreported:
            self._publish(Failed(member.fault()))
        # Ranks need this message and cannot rely on socket errors, because a forked DataLoader worker keeps a dead
        # rank's sockets open.
        text = self.blame(member.worker).describe()
        for generation in self._live_generations():
            if member in generation.members:
                generation.abort(LOST, text, None if self.is_elastic else generation.members.index(member))
        self._on_loss(member.worker)
