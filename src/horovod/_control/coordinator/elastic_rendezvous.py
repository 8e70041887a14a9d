"""The elastic rendezvous, which forms each generation of a job from the surviving workers and the new ones."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from horovod._control.health import Dismissed, Event, Formed, LeftEarly, Shortage, StateLost
from horovod._control.rpc import Message, Reply

# A new worker waits this long for others that started with it, so that they all join in one reset.
_BATCH_SECONDS = 10.0


@dataclasses.dataclass
class JoinRequest:
    introduction: Any
    has_state: bool
    missed_commits: int  # the commits that other workers made while this one waited in join()
    reply: Reply
    is_training: bool = True  # False for a worker that has called shutdown() and init() by itself
    since: float = dataclasses.field(default_factory=time.monotonic)


class ElasticRendezvous:
    """Decides who is in each generation, and in which order.

    Workers that hold the latest state come first, because the state is copied from rank 0. Apart from that, older
    workers come before newer ones.
    """

    def __init__(
        self, min_workers: int, publish: Callable[[Event], None], send: Callable[[int, Message], None]
    ) -> None:
        self._min_workers, self._publish, self._send = min_workers, publish, send
        self.members: list[int] = []  # the latest generation's workers, in rank order
        self.generations = 0
        self._alive: set[int] = set()
        self._retiring: set[int] = set()
        self._waiting: dict[int, JoinRequest] = {}
        self._finished: list[int] = []  # the members that have exited with code 0
        self._announced: set[str] = set()  # what has been announced in this generation

    @property
    def is_finishing(self) -> bool:
        return bool(self._finished)

    def expect(self, workers: list[int]) -> None:
        self._alive.update(workers)

    def retire(self, worker: int) -> None:
        self._retiring.add(worker)
        self.review()

    def remove(self, worker: int, succeeded: bool = False) -> None:
        if succeeded and worker in self._alive and worker in self.members:
            self._finished.append(worker)
        self._alive.discard(worker)
        self._waiting.pop(worker, None)
        self.review()

    def apply(self, worker: int, request: JoinRequest) -> None:
        if worker not in self._alive:
            request.reply({"error": "the launcher has given this worker up"})
            return
        self._waiting[worker] = request
        self.review()

    def absent(self) -> list[int]:
        """Return the workers that the next generation is still waiting for."""
        awaited = self._alive.intersection(self.members) if self.generations else self._alive
        return sorted(awaited - set(self._waiting))

    def review(self) -> None:
        self._find_early_leavers()
        for worker in [waiting for waiting in self._waiting if waiting not in self.members]:
            if worker in self._retiring or self.is_finishing:
                self._dismiss(worker)
        if self.absent():
            self._announce_changes()
        elif self._waiting or self.generations:
            self._form()

    def _find_early_leavers(self) -> None:
        """Ranks return from training together, so none has finished if another asks for a reset."""
        if self._finished and any(request.is_training for w, request in self._waiting.items() if w in self.members):
            for worker in self._finished:
                self._publish(LeftEarly(worker))
            self._finished, self._announced = [], set()

    def _announce_changes(self) -> None:
        """Have the members raise HostsUpdatedInterrupt at their next commit."""
        newcomers = [request for worker, request in self._waiting.items() if worker not in self.members]
        is_anyone_starting = bool(self._alive - set(self.members) - set(self._waiting))
        are_newcomers_due = newcomers and (
            not is_anyone_starting or time.monotonic() - newcomers[0].since > _BATCH_SECONDS
        )
        has_change = are_newcomers_due or self._retiring & self._alive.intersection(self.members)
        if self.generations and has_change and not self.is_finishing and self._announce_once("change"):
            for worker in self.members:
                self._send(worker, {"type": "change", "generation": self.generations - 1})

    def _form(self) -> None:
        seniority = {worker: rank for rank, worker in enumerate(self.members)}
        holders = self._holders()
        if self.generations and not holders:
            if not self.is_finishing and self._announce_once("lost"):
                self._publish(StateLost())
            if self.is_finishing:
                for worker in list(self._waiting):
                    self._dismiss(worker)
            return
        # If every worker that holds the state is retiring, one stays for a generation to pass the state on.
        handover = holders[:1] if self._retiring.issuperset(holders) else []
        for worker in self._retiring.intersection(self._waiting).difference(handover):
            self._dismiss(worker)
        staying = len(self._waiting) - len(handover)
        if staying < self._min_workers and not self.is_finishing:
            if self._announce_once(f"short of workers with {staying}"):
                self._publish(Shortage(staying))
            return
        requests, self._waiting = self._waiting, {}
        self.members = sorted(requests, key=lambda w: (w not in holders, seniority.get(w, len(seniority)), w))
        number, self._announced = self.generations, set()
        self.generations += 1
        self._publish(Formed(number, list(self.members)))
        introductions = [requests[worker].introduction for worker in self.members]
        for request in requests.values():
            request.reply({"value": [number, self.members, introductions]})
        self._announce_changes()  # A worker that stayed only to pass the state on leaves at the first commit.

    def _holders(self) -> list[int]:
        """Return the members that hold the latest state.

        A failure inside commit() does not count as a missed commit, so it moves no worker down the order.
        """
        missed = {
            worker: request.missed_commits
            for worker in self.members
            if (request := self._waiting.get(worker)) and request.has_state
        }
        fewest = min(missed.values(), default=0)
        return [worker for worker, count in missed.items() if count == fewest]

    def _dismiss(self, worker: int) -> None:
        self._alive.discard(worker)
        self._publish(Dismissed(worker))
        self._waiting.pop(worker).reply({"value": None})

    def _announce_once(self, announcement: str) -> bool:
        is_first = announcement not in self._announced
        self._announced.add(announcement)
        return is_first
