"""Keeping the pool's slots filled with workers, and taking workers off the slots that have gone."""

from __future__ import annotations

import itertools
import signal
from collections import Counter

from horovod._control import ELASTIC_WORKER, place
from horovod._control.coordinator import Coordinator
from horovod.runner._crew import Crew
from horovod.runner._elastic.pool import Pool, Slot
from horovod.runner._elastic.terms import Terms
from horovod.runner._ending import GRACE_SECONDS, SAVE_SECONDS, TERMINATE_SECONDS
from horovod.runner._environment import worker_defaults
from horovod.runner._job import Job
from horovod.runner._lineup import start_order
from horovod.runner._loop import Loop


class Staffing:
    def __init__(self, job: Job, terms: Terms, pool: Pool, crew: Crew, loop: Loop, coordinator: Coordinator) -> None:
        self._job, self._terms, self._pool, self._crew, self._loop = job, terms, pool, crew, loop
        self._coordinator = coordinator
        self._slots: dict[int, Slot] = {}  # of every worker that was ever started
        self._retired: set[int] = set()
        self.active: set[int] = set()  # those that have not failed, exited or been dismissed

    @property
    def staying(self) -> list[int]:
        """In order of seniority."""
        return sorted(self.active - self._retired)

    def vacancies(self) -> list[Slot]:
        # A failed worker holds its GPU until it has gone. A retired one may be waiting to hand the state over.
        taken = {self._slots[worker] for worker in self._crew.running - self._retired}
        room = None if self._terms.most is None else max(0, self._terms.most - len(self.staying))
        return list(itertools.islice(self._pool.vacancies(taken), room))

    def retire_unlisted(self) -> list[int]:
        leaving = [worker for worker in self.staying if not self._pool.is_listed(self._slots[worker])]
        for worker in leaving:
            self._retired.add(worker)
            self._coordinator.retire(worker)
        return leaving

    def fill(self) -> list[int]:
        """Start the workers that can be started, and return them. The first ones start all together."""
        vacancies = self.vacancies()
        is_first = not self._slots
        if is_first and (sum(self._pool.listed.values()) < self._job.size or len(vacancies) < self._terms.least):
            return []
        is_ready = {name: self._pool.prepare(name) for name in dict.fromkeys(name for name, _ in vacancies)}
        slots = [slot for slot in vacancies if is_ready[slot[0]]]
        if not slots or (is_first and len(slots) < len(vacancies)):
            return []
        batch = dict(enumerate(slots, len(self._slots)))
        self._slots |= batch
        self.active.update(batch)
        self._coordinator.expect(list(batch))
        self._start(list(batch), is_first)
        return list(batch)

    def drop(self, worker: int, how: str, grace: float = GRACE_SECONDS) -> None:
        """Go on without a worker, and see that it ends."""
        self._coordinator.worker_exited(worker, how)
        self.see_off(worker, grace)

    def see_off(self, worker: int, grace: float = SAVE_SECONDS) -> None:
        self.active.discard(worker)
        self._loop.after(grace, lambda: self._crew.signal([worker], signal.SIGTERM))
        self._loop.after(grace + TERMINATE_SECONDS, lambda: self._crew.signal([worker], signal.SIGKILL))

    def _start(self, batch: list[int], is_first: bool) -> None:
        everyone = self.staying
        names, local_ranks = zip(*(self._slots[worker] for worker in everyone), strict=True)
        stations = [self._pool.stations[name] for name in names]
        facts = [station.facts for station in stations if station.facts]
        crowds, master = Counter(each.machine for each in facts), (stations[0].address, facts[0].free_port)
        for worker, station, host, placement in zip(everyone, stations, facts, place(names, local_ranks), strict=True):
            if worker in batch:
                defaults = worker_defaults(host.cores, crowds[host.machine], master, self._job.interfaces)
                order = start_order(
                    self._job, station.host, placement, station.credentials, self._job.interfaces, defaults
                )
                environment = order.environment | {ELASTIC_WORKER: str(worker), "HOROVOD_ELASTIC": "1"}
                order = order._replace(worker=worker, environment=environment)
                self._crew.start(station.host, order, placement.rank if is_first else None, station.address)
