"""Bringing the ranks' reports of one step together, to tell its transfer from its waiting."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from horovod._control.health.status import Status, StepTime

# A step waits this long for a rank that has not reported it, and behind this many other steps.
_PATIENCE_SECONDS = 10.0
_MOST_OPEN_STEPS = 64


class MatchedStep(NamedTuple):
    """One step's seconds. Each list has an entry for each of `ranks`, which are in ascending order."""

    number: int
    ended_at: float
    ranks: list[int]
    data: list[float]
    compute: list[float]
    transfer: list[float]
    waiting: list[float]


class StepMatcher:
    """Matches the steps of one generation by their numbers."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._open: dict[int, tuple[float, dict[int, StepTime]]] = {}  # when each step ended, and its reports

    def add(self, rank: int, status: Status, now: float) -> list[MatchedStep]:
        """Return the steps that all ranks have now reported, and those that cannot wait any longer for the rest."""
        matched = []
        for step in status.step_times:
            if step.number not in self._open:
                self._open[step.number] = now - _age_of(step, status), {}
            ended_at, reports = self._open[step.number]
            reports[rank] = step
            if len(reports) == self._size:
                matched.append(_match(step.number, ended_at, reports))
                # Each rank reports in order, so some rank has left out any earlier step that is still open.
                self._open = {number: entry for number, entry in self._open.items() if number > step.number}
        while self._open:
            number, (ended_at, reports) = next(iter(self._open.items()))
            if len(self._open) <= _MOST_OPEN_STEPS and now - ended_at < _PATIENCE_SECONDS:
                break
            matched.append(_match(number, ended_at, reports))
            del self._open[number]
        return matched


def _age_of(step: StepTime, status: Status) -> float:
    """Estimate how long before the heartbeat a step ended."""
    later_steps = status.step_times[-1].number - step.number
    usual_seconds = statistics.median_low(each.seconds for each in status.step_times)
    return (status.seconds_since_step or 0.0) + later_steps * usual_seconds


def _match(number: int, ended_at: float, reports: Mapping[int, StepTime]) -> MatchedStep:
    """See [Note: Transfer and waiting]."""
    ranks = sorted(reports)
    steps = [reports[rank] for rank in ranks]
    blocked = [step.transfer + step.waiting for step in steps]
    least = min(blocked)
    transfer = [min(step.transfer, least) for step in steps]
    waiting = [whole - part for whole, part in zip(blocked, transfer, strict=True)]
    compute = [max(0.0, step.seconds - step.data - whole) for step, whole in zip(steps, blocked, strict=True)]
    return MatchedStep(number, ended_at, ranks, [step.data for step in steps], compute, transfer, waiting)
