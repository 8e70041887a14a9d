"""Telling the agents when to start spares. See [Note: Spares]."""

from __future__ import annotations

import time

from horovod._control import EventLoop
from horovod._control.coordinator import Coordinator
from horovod.runner._agent import KeepSpares
from horovod.runner._driver.worker_registry import WorkerRegistry

_REVIEW_SECONDS = 0.25
# A script that reports no steps counts as under way after this long.
PATIENCE_SECONDS = 60.0


class SpareOrders:
    """Sends the order once every new worker has taken a step, so that spares never slow a start down."""

    def __init__(self, order: KeepSpares, registry: WorkerRegistry, coordinator: Coordinator, loop: EventLoop) -> None:
        self._order, self._registry, self._coordinator, self._loop = order, registry, coordinator, loop
        self._started = self._served = 0  # numbers of workers
        self._started_at = 0.0
        self._timer = loop.call_later(_REVIEW_SECONDS, self._review)

    def cancel(self) -> None:
        self._timer.cancel()

    def _review(self) -> None:
        self._timer = self._loop.call_later(_REVIEW_SECONDS, self._review)
        records, running = self._registry.records, self._registry.running
        if len(records) > self._started:
            self._started, self._started_at = len(records), time.monotonic()
        if self._served < self._started and self._is_under_way():
            self._served = self._started
            for host in {records[worker].host for worker in running}:
                host.send(self._order)

    def _is_under_way(self) -> bool:
        if time.monotonic() - self._started_at >= PATIENCE_SECONDS:
            return True
        return self._registry.running <= {rank["worker"] for rank in self._coordinator.overview() if rank["step"]}
