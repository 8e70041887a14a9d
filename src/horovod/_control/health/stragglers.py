"""Deciding whether the others wait for a rank by more than chance.

[Note: Stragglers]
A sound core can run nearly twice as slowly for seconds on end, so a rank's steps are not independent trials. They are
grouped into blocks. A rank is late in a block if its own work, which is its data and its computing, took longer than
the median rank's, and the others were blocked for that long. There are two kinds of block:

- A long block outlasts most slow spells, and any lag of a twentieth of a step counts in it.
- A brief block gives a quick answer, but only a part that took over twice as long as the median rank's counts in it.

If the ranks are alike, then each has the same chance to be among the late ones of a block. Chernoff's bound says how
unlikely a rank's count of late blocks would then be. That is multiplied by the number of ranks, since each of them is
another chance of a false alarm. A straggler must also be late in most blocks, and cost a tenth of the time.

With work on a GPU, the host's computing includes its waits for the other ranks, so only the loaders are compared.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from statistics import median_high, median_low
from typing import Any, NamedTuple

from horovod._control.health.status import Usage
from horovod._control.health.step_matching import MatchedStep

_BRIEF_SECONDS, _LONG_SECONDS = 0.2, 5.0
_BEYOND_A_SLOW_SPELL = 2.0  # times the median rank's seconds
_LATE_SHARE, _COSTLY_SHARE = 0.05, 0.1  # of a step
_FALSE_ALARM_CHANCE = 0.001  # for a job, in each of the three tallies
# A slow spell can span several blocks, so being late is never taken to be rarer than this.
_LEAST_CHANCE = 0.25
_FADING = 1 - 1 / 24  # The recent tally remembers about 24 long blocks.


class Straggler(NamedTuple):
    rank: int
    is_loader: bool  # Its loader explains more of its lag than its computing does.
    seconds: float  # that part's, in a step
    usual_seconds: float  # the same part's on the median rank
    cost: float  # its lag, as a share of a step
    is_recent: bool  # It is a straggler in the last minutes, though not over the whole run.


class Pace(NamedTuple):
    """Each rank's seconds in a step."""

    data: list[float]
    compute: list[float]
    blocked: list[float]

    @classmethod
    def between(cls, earlier: Sequence[Usage], later: Sequence[Usage]) -> Pace:
        pace = cls([], [], [])
        for start, end in zip(earlier, later, strict=True):
            steps = end.steps - start.steps
            pace.data.append((end.data - start.data) / steps)
            pace.compute.append((end.compute - start.compute) / steps)
            pace.blocked.append((end.transfer + end.waiting - start.transfer - start.waiting) / steps)
        return pace

    def blend(self, other: Pace, weight: float) -> Pace:
        """Return the mean of the two, in which `other` has that weight."""
        parts = zip(self, other, strict=True)
        return Pace(*([old + (new - old) * weight for old, new in zip(*pair, strict=True)] for pair in parts))

    def lags(self, has_gpu_work: bool) -> list[float]:
        """How long the others wait for each rank, as a share of a step."""
        work = list(map(operator.add, self.data, self.compute))
        step = median_low(map(operator.add, work, self.blocked)) or math.inf
        own, waited = (self.data, math.inf) if has_gpu_work else (work, median_high(self.blocked))
        usual = median_low(own)
        return [min(seconds - usual, waited) / step for seconds in own]

    def outliers(self) -> set[int]:
        """The ranks with a part that a slow spell cannot explain."""
        step, found = median_low(map(sum, zip(*self, strict=True))), set[int]()
        for part in self.data, self.compute:
            usual = median_low(part)
            limit = max(usual * _BEYOND_A_SLOW_SPELL, usual + step * _LATE_SHARE)
            found.update(rank for rank, seconds in enumerate(part) if seconds > limit)
        return found


@dataclasses.dataclass
class Tally:
    late: list[float]  # the number of blocks in which each rank was late
    blocks: float = 0.0

    def add(self, late_ranks: set[int], fading: float = 1.0) -> None:
        self.late = [count * fading + (rank in late_ranks) for rank, count in enumerate(self.late)]
        self.blocks = self.blocks * fading + 1

    def beyond_chance(self) -> set[int]:
        if not self.blocks:
            return set()
        chance = max(_LEAST_CHANCE, sum(self.late) / len(self.late) / self.blocks)
        needed = math.log(len(self.late) / _FALSE_ALARM_CHANCE) / self.blocks
        shares = enumerate(count / self.blocks for count in self.late)
        return {rank for rank, share in shares if share > max(0.5, chance) and _divergence(share, chance) >= needed}


def _divergence(share: float, chance: float) -> float:
    """Kullback and Leibler's. The chance of this share or more in n trials is at most exp(-n * divergence)."""
    rest = (1 - share) * math.log((1 - share) / (1 - chance)) if share < 1 else 0.0
    return share * math.log(share / chance) + rest


class Lateness:
    """The evidence about the ranks of one generation. See [Note: Stragglers]."""

    def __init__(self, size: int) -> None:
        self._brief, self._long, self._recent = (Tally([0.0] * size) for _ in range(3))
        self._recent_pace = self._brief_pace = Pace([0.0] * size, [0.0] * size, [0.0] * size)
        self._brief_steps, self._brief_seconds = 0, 0.0  # of the brief block that is open
        self._long_start: Sequence[Usage] = [Usage()] * size
        self._long_due = 0.0

    def add_step(self, step: MatchedStep, stands_for: int, has_gpu_work: bool) -> None:
        """Take in a step that all ranks have reported. It stands for those that were left out before it, too."""
        pace = Pace(step.data, step.compute, list(map(operator.add, step.transfer, step.waiting)))
        self._brief_steps += 1
        self._brief_seconds += stands_for * sum(part[0] for part in pace)
        self._brief_pace = self._brief_pace.blend(pace, 1 / self._brief_steps)
        if self._brief_seconds >= _BRIEF_SECONDS:
            self._brief.add(_late_ranks(self._brief_pace, has_gpu_work) & self._brief_pace.outliers())
            self._brief_steps, self._brief_seconds = 0, 0.0

    def add_totals(self, usages: Sequence[Usage], now: float, has_gpu_work: bool) -> None:
        """Long blocks come from the totals, which miss no step. A sample can miss a loader's regular stalls."""
        if self._long_due and now < self._long_due:
            return
        is_first, self._long_due = not self._long_due, now + _LONG_SECONDS
        fewest_steps = min(end.steps - start.steps for start, end in zip(self._long_start, usages, strict=True))
        if is_first or not fewest_steps:
            return
        if fewest_steps > 0:
            pace = Pace.between(self._long_start, usages)
            late_ranks = _late_ranks(pace, has_gpu_work)
            self._long.add(late_ranks)
            self._recent.add(late_ranks, _FADING)
            self._recent_pace = self._recent_pace.blend(pace, 1 / self._recent.blocks)
        self._long_start = list(usages)

    def stragglers(self, usages: Sequence[Usage], has_gpu_work: bool) -> list[Straggler]:
        """Return them with the worst first."""
        if not all(usage.steps for usage in usages):
            return []
        pace = Pace.between([Usage()] * len(usages), usages)
        found = _costly(self._brief.beyond_chance() | self._long.beyond_chance(), pace, has_gpu_work, is_recent=False)
        return found or _costly(self._recent.beyond_chance(), self._recent_pace, has_gpu_work, is_recent=True)

    def to_json(self) -> dict[str, Any]:
        tallies = [[_rounded(each.late), round(each.blocks, 6)] for each in (self._brief, self._long, self._recent)]
        return {"tallies": tallies, "recent_pace": [_rounded(part) for part in self._recent_pace]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Lateness:
        lateness = cls(len(stored["recent_pace"][0]))
        lateness._brief, lateness._long, lateness._recent = (Tally(*fields) for fields in stored["tallies"])
        lateness._recent_pace = Pace(*stored["recent_pace"])
        return lateness


def _late_ranks(pace: Pace, has_gpu_work: bool) -> set[int]:
    return {rank for rank, lag in enumerate(pace.lags(has_gpu_work)) if lag >= _LATE_SHARE}


def _costly(ranks: set[int], pace: Pace, has_gpu_work: bool, is_recent: bool) -> list[Straggler]:
    lags, usual_data, usual_compute = pace.lags(has_gpu_work), median_low(pace.data), median_low(pace.compute)
    found = []
    for rank in sorted(ranks, key=lambda rank: (-lags[rank], rank)):
        is_loader = has_gpu_work or pace.data[rank] - usual_data > pace.compute[rank] - usual_compute
        seconds, usual = (pace.data[rank], usual_data) if is_loader else (pace.compute[rank], usual_compute)
        if lags[rank] >= _COSTLY_SHARE:
            found.append(Straggler(rank, is_loader, seconds, usual, lags[rank], is_recent))
    return found


def _rounded(numbers: Sequence[float]) -> list[float]:
    return [round(number, 6) for number in numbers]
