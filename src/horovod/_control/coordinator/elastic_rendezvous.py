"""Forming the generations of an elastic job from the workers that are left and those that have come."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from horovod._control.health import Dismissed, Event, Formed, Shortage, StateLost
from horovod._control.rpc import Message, Reply

_BATCH_SECONDS = 10.0  # a newcomer waits this long for those that started with it, to save the others a reset


class _Application(NamedTuple):
    introduction: Any
    has_state: bool
    missed_commits: int  # the others', while it waited in join()
    reply: Reply
    since: float


class Roster:
    """Ranks go by seniority, with the holders of the latest state first, since the state is copied from rank 0."""

    def __init__(self, least: int, publish: Callable[[Event], None], send: Callable[[int, Message], None]) -> None:
        self._least, self._publish, self._send = least, publish, send
        self.members: list[int] = []  # of the latest generation, in rank order
        self.generations = 0
        self._alive: set[int] = set()
        self._retiring: set[int] = set()
        self._waiting: dict[int, _Application] = {}
        self._is_finishing = False
        self._announced: set[str] = set()  # in this generation

    def expect(self, workers: list[int]) -> None:
        self._alive.update(workers)

    def retire(self, worker: int) -> None:
        self._retiring.add(worker)
        self.review()

    def remove(self, worker: int, succeeded: bool = False) -> None:
        self._is_finishing |= succeeded and worker in self._alive and worker in self.members
        self._alive.discard(worker)
        self._waiting.pop(worker, None)
        self.review()

    def apply(self, worker: int, introduction: Any, has_state: bool, missed_commits: int, reply: Reply) -> None:
        if worker not in self._alive:
            reply({"error": "the launcher has given this worker up"})
            return
        self._waiting[worker] = _Application(introduction, has_state, missed_commits, reply, time.monotonic())
        self.review()

    def absent(self) -> list[int]:
        """Those that the next generation waits for."""
        awaited = self._alive.intersection(self.members) if self.generations else self._alive
        return sorted(awaited - set(self._waiting))

    def review(self) -> None:
        for worker in [each for each in self._waiting if each not in self.members]:
            if worker in self._retiring or self._is_finishing:
                self._dismiss(worker)
        if self.absent():
            self._announce_changes()
        elif self._waiting or self.generations:
            self._form()

    def _announce_changes(self) -> None:
        """Have the members raise HostsUpdatedInterrupt at their next commit."""
        newcomers = [each for worker, each in self._waiting.items() if worker not in self.members]
        is_anyone_starting = bool(self._alive - set(self.members) - set(self._waiting))
        are_newcomers_due = newcomers and (
            not is_anyone_starting or time.monotonic() - newcomers[0].since > _BATCH_SECONDS
        )
        has_change = are_newcomers_due or self._retiring & self._alive.intersection(self.members)
        if self.generations and has_change and not self._is_finishing and self._is_first("change"):
            for worker in self.members:
                self._send(worker, {"type": "change", "generation": self.generations - 1})

    def _form(self) -> None:
        seniority = {worker: rank for rank, worker in enumerate(self.members)}
        holders = self._holders()
        if self.generations and not holders:
            if not self._is_finishing and self._is_first("lost"):
                self._publish(StateLost())
            for worker in list(self._waiting) if self._is_finishing else ():
                self._dismiss(worker)
            return
        # If every holder is to leave, one stays for a generation to hand the state over.
        courier = holders[:1] if self._retiring.issuperset(holders) else []
        for worker in self._retiring.intersection(self._waiting).difference(courier):
            self._dismiss(worker)
        staying = len(self._waiting) - len(courier)
        if staying < self._least and not self._is_finishing:
            if self._is_first(f"short of workers with {staying}"):
                self._publish(Shortage(staying))
            return
        applications, self._waiting = self._waiting, {}
        self.members = sorted(applications, key=lambda w: (w not in holders, seniority.get(w, len(seniority)), w))
        number, self._announced = self.generations, set()
        self.generations += 1
        self._publish(Formed(number, list(self.members)))
        introductions = [applications[worker].introduction for worker in self.members]
        for application in applications.values():
            application.reply({"value": [number, self.members, introductions]})
        self._announce_changes()  # a courier leaves at the first commit

    def _holders(self) -> list[int]:
        """The members with the latest state. A loss inside commit() makes none miss it, and so demotes none."""
        missed = {
            worker: application.missed_commits
            for worker in self.members
            if (application := self._waiting.get(worker)) and application.has_state
        }
        fewest = min(missed.values(), default=0)
        return [worker for worker, count in missed.items() if count == fewest]

    def _dismiss(self, worker: int) -> None:
        self._alive.discard(worker)
        self._publish(Dismissed(worker))
        self._waiting.pop(worker).reply({"value": None})

    def _is_first(self, announcement: str) -> bool:
        is_first = announcement not in self._announced
        self._announced.add(announcement)
        return is_first
