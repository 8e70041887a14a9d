"""The ranks' step times and memory through a job, in a bounded size."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any

from horovod._control.health.comparison import Comparison
from horovod._control.health.series import Series
from horovod._control.health.status import Status
from horovod._control.health.worker_state import WorkerState

_REMEMBERED_GENERATIONS = 64


class History:
    """`series` spans all generations. `comparison` is of the latest one that has done any work."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self.series = Series()
        self.comparison: Comparison | None = None
        self._clock = clock
        self._generations: collections.deque[str] = collections.deque(maxlen=_REMEMBERED_GENERATIONS)

    def note(self, generation: str, size: int, member: WorkerState) -> None:
        """Take in the status that a member has just sent."""
        status, rank, now = member.status, member.rank, self._clock()
        if rank is None or rank >= size or not status.usage.seconds:
            return
        if self.comparison is None or generation != self._generations[-1] or size != len(self.comparison.usages):
            if generation in self._generations and generation != self._generations[-1]:
                return  # The others have moved on without this worker.
            self._generations.append(generation)
            self.comparison = Comparison(size)
            self.series.widen(size, now - status.usage.seconds - (status.seconds_since_step or 0.0))
        for step in self.comparison.note(rank, member.host, status, now):
            self.series.add_step(step)
        if status.step_times:  # Without a new step, the reading is an old one.
            self.series.add_memory(rank, status.memory, now - (status.seconds_since_step or 0.0))

    def members(self) -> list[WorkerState]:
        """The ranks of `comparison`, with only their hosts and their totals."""
        ranks = enumerate(zip(self.comparison.hosts, self.comparison.usages, strict=True)) if self.comparison else ()
        return [WorkerState(rank, host=host, rank=rank, status=Status(usage=usage)) for rank, (host, usage) in ranks]

    def to_json(self) -> dict[str, Any]:
        """The result shares nothing that changes, so another thread may write it."""
        return {"series": self.series.to_json(), "comparison": self.comparison.to_json()} if self.comparison else {}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> History:
        """Return a history to report on. It takes no further notes."""
        history = cls()
        if stored:
            history.series = Series.from_json(stored["series"])
            history.comparison = Comparison.from_json(stored["comparison"])
        return history
