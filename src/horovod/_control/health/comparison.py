"""What is known about the ranks of one generation, for comparing them with each other."""

from __future__ import annotations

from typing import Any

from horovod._control.health.status import Status, Usage
from horovod._control.health.step_matching import MatchedStep, StepMatcher
from horovod._control.health.stragglers import Lateness, Straggler

_ROUND_TRIP_MEMORY = 64  # heartbeats


class Comparison:
    def __init__(self, size: int) -> None:
        self.hosts = [""] * size
        self.usages = [Usage()] * size
        self.round_trips = [0.0] * size  # the mean of the recent ones
        self._round_trip_counts = [0] * size
        self._transfer = [0.0] * size  # each rank's seconds of true transfer, up to the last matched step
        self._matched_steps = 0
        self._has_gpu_work = False
        self._matcher, self._lateness = StepMatcher(size), Lateness(size)

    def note(self, rank: int, host: str, status: Status, now: float) -> list[MatchedStep]:
        """Take in a rank's status, and return the steps that it completes."""
        self.hosts[rank], self.usages[rank] = host, status.usage
        self._has_gpu_work |= status.usage.has_gpu_work
        if status.round_trip:
            count = self._round_trip_counts[rank] = min(self._round_trip_counts[rank] + 1, _ROUND_TRIP_MEMORY)
            self.round_trips[rank] += (status.round_trip - self.round_trips[rank]) / count
        steps = self._matcher.add(rank, status, now)
        for step in steps:
            if len(step.ranks) == len(self.usages):
                self._add_whole_step(step)
        self._lateness.add_totals(self.usages, now, self._has_gpu_work)
        return steps

    def stragglers(self) -> list[Straggler]:
        return self._lateness.stragglers(self.usages, self._has_gpu_work)

    def transfer_in_a_step(self, rank: int) -> float | None:
        """A rank's mean seconds of transfer without any waiting, if a step has been matched."""
        return self._transfer[rank] / self._matched_steps if self._matched_steps else None

    def to_json(self) -> dict[str, Any]:
        return {
            "hosts": list(self.hosts),
            "usages": [[round(each, 6) if isinstance(each, float) else each for each in row] for row in self.usages],
            "round_trips": [round(seconds, 6) for seconds in self.round_trips],
            "transfer": [round(seconds, 6) for seconds in self._transfer],
            "matched_steps": self._matched_steps,
            "lateness": self._lateness.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Comparison:
        comparison = cls(len(stored["hosts"]))
        comparison.hosts, comparison.round_trips = stored["hosts"], stored["round_trips"]
        comparison.usages = [Usage(*fields) for fields in stored["usages"]]
        comparison._transfer, comparison._matched_steps = stored["transfer"], stored["matched_steps"]
        comparison._has_gpu_work = any(usage.has_gpu_work for usage in comparison.usages)
        comparison._lateness = Lateness.from_json(stored["lateness"])
        return comparison

    def _add_whole_step(self, step: MatchedStep) -> None:
        stands_for = max(1, step.number - 1 - self._matched_steps)  # The first step is never reported.
        self._matched_steps += stands_for
        self._transfer = [total + stands_for * new for total, new in zip(self._transfer, step.transfer, strict=True)]
        self._lateness.add_step(step, stands_for, self._has_gpu_work)
