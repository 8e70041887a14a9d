"""Starting workers in an elastic job's free slots, and retiring those whose slots are no longer listed."""

from __future__ import annotations

import functools
import itertools
import signal

from horovod import _variables
from horovod._control import ELASTIC_WORKER, EventLoop, place
from horovod._control.coordinator import Coordinator
from horovod._settings import GRACE_SECONDS
from horovod.runner._driver.elastic.host_pool import HostPool, Slot
from horovod.runner._driver.elastic.options import ElasticOptions
from horovod.runner._driver.job import Job
from horovod.runner._driver.rank_assignment import ReadyHost, start_requests
from horovod.runner._driver.shutdown import ERROR_REPORT_SECONDS
from horovod.runner._driver.worker_registry import WorkerRegistry


class WorkerScaler:
    def __init__(
        self,
        job: Job,
        options: ElasticOptions,
        pool: HostPool,
        registry: WorkerRegistry,
        loop: EventLoop,
        coordinator: Coordinator,
    ) -> None:
        self._job, self._options, self._pool, self._registry, self._loop = job, options, pool, registry, loop
        self._coordinator = coordinator
        self._slots: dict[int, Slot] = {}  # the slot of every worker that was ever started
        self._retired: set[int] = set()
        self.active: set[int] = set()  # those that have not failed, exited or been dismissed

    @property
    def staying(self) -> list[int]:
        """The active workers that are not retiring, oldest first."""
        return sorted(self.active - self._retired)

    def free_slots(self) -> list[Slot]:
        # A failed worker keeps its slot until it exits, because it still holds its GPU. A retired worker gives its slot
        # up at once, because it may be waiting for a new worker to take over the state.
        taken = {self._slots[worker] for worker in self._registry.running - self._retired}
        room = None if self._options.max_workers is None else max(0, self._options.max_workers - len(self.staying))
        return list(itertools.islice(self._pool.free_slots(taken), room))

    def retire_unlisted(self) -> list[int]:
        leaving = [worker for worker in self.staying if not self._pool.is_listed(self._slots[worker])]
        for worker in leaving:
            self._retired.add(worker)
            self._coordinator.retire(worker)
        return leaving

    def start_workers(self) -> list[int]:
        """Start the workers that can be started, and return them. A job's first workers start only all together."""
        free_slots = self.free_slots()
        is_first = not self._slots
        is_list_short = sum(self._pool.listed.values()) < self._job.size
        if is_first and (is_list_short or len(free_slots) < self._options.min_workers):
            return []
        is_ready = {name: self._pool.prepare(name) for name in dict.fromkeys(name for name, _ in free_slots)}
        slots = [slot for slot in free_slots if is_ready[slot[0]]]
        if not slots or (is_first and len(slots) < len(free_slots)):
            return []
        batch = dict(enumerate(slots, len(self._slots)))
        self._slots |= batch
        self.active.update(batch)
        self._coordinator.expect(list(batch))
        self._start(list(batch), is_first)
        return list(batch)

    def drop(self, worker: int, how: str, grace: float = ERROR_REPORT_SECONDS) -> None:
        """Remove a worker from the job, and make sure that its process ends."""
        self._coordinator.worker_exited(worker, how)
        self.stop_after_grace(worker, grace)

    def stop_after_grace(self, worker: int, grace: float = GRACE_SECONDS) -> None:
        self.active.discard(worker)
        for seconds, which in ((grace, signal.SIGTERM), (grace + self._job.terminate_seconds, signal.SIGKILL)):
            self._loop.call_later(seconds, functools.partial(self._registry.signal, [worker], which))

    def _start(self, batch: list[int], is_first: bool) -> None:
        everyone = self.staying
        names, local_ranks = zip(*(self._slots[worker] for worker in everyone), strict=True)
        entries = [self._pool.entries[name] for name in names]
        hosts = [ReadyHost(entry.host.info, entry.facts, entry.address) for entry in entries if entry.facts]
        credentials = [entry.credentials for entry in entries]
        requests = start_requests(self._job, hosts, credentials, place(names, local_ranks), self._job.interfaces)
        for rank, (worker, entry, request) in enumerate(zip(everyone, entries, requests, strict=True)):
            if worker in batch:
                environment = request.environment | {ELASTIC_WORKER: str(worker), _variables.ELASTIC: "1"}
                request = request._replace(worker=worker, environment=environment)
                self._registry.start(entry.host, request, rank if is_first else None, entry.address)
