"""Each rank's step time and memory by the clock, at a resolution that halves whenever the series is full."""

from __future__ import annotations

import dataclasses
from typing import Any

from horovod._control.health.status import Memory
from horovod._control.health.step_matching import MatchedStep

PARTS = ("data", "compute", "transfer", "waiting")
_FIRST_WIDTH = 0.25  # seconds
_MOST_CELLS = 32_768  # A cell is one rank in one interval.
_FEWEST_INTERVALS, _MOST_INTERVALS = 32, 256
_MICROSECONDS, _KIBIBYTE = 1e6, 1024  # The JSON has whole numbers of these units, which keeps it short.


@dataclasses.dataclass
class Cell:
    steps: int = 0  # the number of steps whose seconds are summed below
    data: float = 0.0
    compute: float = 0.0
    transfer: float = 0.0
    waiting: float = 0.0
    memory: Memory = dataclasses.field(default_factory=Memory)  # the latest reading

    def absorb(self, later: Cell) -> None:
        self.steps += later.steps
        self.data += later.data
        self.compute += later.compute
        self.transfer += later.transfer
        self.waiting += later.waiting
        self.memory = later.memory if any(later.memory) else self.memory

    def mean_parts(self) -> list[float]:
        """The seconds of each of PARTS in a step."""
        return [part / max(1, self.steps) for part in (self.data, self.compute, self.transfer, self.waiting)]

    def to_json(self) -> list[int]:
        parts = [round(part * _MICROSECONDS) for part in self.mean_parts()]
        return [self.steps, *parts, self.memory.host // _KIBIBYTE, self.memory.gpu // _KIBIBYTE]

    @classmethod
    def from_json(cls, fields: list[int]) -> Cell:
        steps, *parts, host, gpu = fields
        data, compute, transfer, waiting = (part * steps / _MICROSECONDS for part in parts)
        return cls(steps, data, compute, transfer, waiting, Memory(host * _KIBIBYTE, gpu * _KIBIBYTE))


class Series:
    def __init__(self) -> None:
        self.start = 0.0  # the Unix time at which interval 0 begins
        self.width = _FIRST_WIDTH
        self.size = 0  # the most ranks that the job has had
        self.intervals: dict[int, list[Cell]] = {}  # by number, without those in which nothing was reported

    def add_step(self, step: MatchedStep) -> None:
        cells = self._cells_at(step.ended_at)
        for rank, data, compute, transfer, waiting in zip(*step[2:], strict=True):
            cell = cells[rank]
            cell.steps += 1
            cell.data += data
            cell.compute += compute
            cell.transfer += transfer
            cell.waiting += waiting

    def add_memory(self, rank: int, memory: Memory, now: float) -> None:
        self._cells_at(now)[rank].memory = memory

    def widen(self, size: int, now: float) -> None:
        """Make room for a generation's ranks, whose steps began at `now`."""
        if not self.size:
            self.start = now
        self.size = max(self.size, size)
        for cells in self.intervals.values():
            cells += [Cell() for _ in range(self.size - len(cells))]

    def middle_of(self, number: int) -> float:
        """The Unix time in the middle of an interval."""
        return self.start + (number + 0.5) * self.width

    def to_json(self) -> dict[str, Any]:
        intervals = [[number, [cell.to_json() for cell in cells]] for number, cells in sorted(self.intervals.items())]
        return {"start": self.start, "width": self.width, "size": self.size, "intervals": intervals}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Series:
        series = cls()
        series.start, series.width, series.size = stored["start"], stored["width"], stored["size"]
        series.intervals = {number: list(map(Cell.from_json, cells)) for number, cells in stored["intervals"]}
        return series

    def _cells_at(self, time: float) -> list[Cell]:
        most = min(max(_MOST_CELLS // self.size, _FEWEST_INTERVALS), _MOST_INTERVALS)
        while (number := int(max(0.0, time - self.start) / self.width)) >= most:
            self._halve()
        if number not in self.intervals:
            self.intervals[number] = [Cell() for _ in range(self.size)]
        return self.intervals[number]

    def _halve(self) -> None:
        merged: dict[int, list[Cell]] = {}
        for number, cells in sorted(self.intervals.items()):
            if (earlier := merged.setdefault(number // 2, cells)) is not cells:
                for cell, later in zip(earlier, cells, strict=True):
                    cell.absorb(later)
        self.intervals, self.width = merged, self.width * 2
