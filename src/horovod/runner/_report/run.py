"""A job's record, in the form that the page draws."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from horovod._control.health import PARTS, History, Series, UsageReport, report_usage

_MEBIBYTE = 2**20
_LEAST_GAP_SECONDS = 2.0
_GAP_IN_STEPS = 3  # A longer time without a step is drawn as a break.


class Mark(NamedTuple):
    seconds: float  # since the job's start
    kind: str
    text: str


class Curves(NamedTuple):
    """All attempts, one after the other. An array has a row for each interval and a column for each rank.

    NaN stands for no reading, and a whole row of it for a pause.
    """

    starts: np.ndarray  # of the intervals, in seconds since the job's start
    ends: np.ndarray
    parts: np.ndarray  # seconds in a step, with a last axis for PARTS
    host_memory: np.ndarray  # MiB
    gpu_memory: np.ndarray

    @classmethod
    def join(cls, attempts: Sequence[Series], started: float) -> Curves:
        size = max((series.size for series in attempts), default=0)
        spans: list[tuple[float, float]] = []
        rows: list[np.ndarray] = []
        blank = np.full((size, len(PARTS) + 2), np.nan)
        for series in attempts:
            is_first = True
            for number, cells in sorted(series.intervals.items()):
                if not any(cell.steps for cell in cells):
                    continue
                row = blank.copy()
                for rank, cell in enumerate(cells):
                    if cell.steps:
                        row[rank, : len(PARTS)] = cell.mean_parts()
                    row[rank, len(PARTS) :] = [count / _MEBIBYTE or np.nan for count in cell.memory]
                start = series.start + number * series.width - started
                end = start + series.width
                if spans:
                    last_end, step = spans[-1][1], np.nansum(row[:, : len(PARTS)], axis=1).max()
                    if is_first or start - last_end > max(_LEAST_GAP_SECONDS, _GAP_IN_STEPS * step):
                        start = max(start, last_end)
                        spans.append((last_end, start))
                        rows.append(blank)
                    else:
                        start = last_end
                spans.append((start, max(start, end)))
                rows.append(row)
                is_first = False
        times, table = np.array(spans).reshape(len(spans), 2), np.array(rows).reshape(len(rows), *blank.shape)
        return cls(times[:, 0], times[:, 1], table[..., : len(PARTS)], table[..., -2], table[..., -1])

    @property
    def middles(self) -> np.ndarray:
        return (self.starts + self.ends) / 2


class Run(NamedTuple):
    command: str
    started: datetime.datetime
    exit_code: int | None
    marks: list[Mark]
    curves: Curves
    hosts: list[str]  # by rank, in the last generation
    report: UsageReport | None  # of the last attempt that did any work
    findings_of_checks: str

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Run:
        started = float(record["started"])
        marks = [Mark(event["time"] - started, str(event["kind"]), str(event["text"])) for event in record["events"]]
        histories = [History.from_json(stored) for stored in record["histories"] if stored]
        last = histories[-1] if histories else History()
        members = last.members()
        return cls(
            command=str(record["command"]),
            started=datetime.datetime.fromtimestamp(started).astimezone(),
            exit_code=record["exit_code"],
            marks=sorted(marks, key=lambda mark: mark.seconds),
            curves=Curves.join([history.series for history in histories], started),
            hosts=[member.host for member in members],
            report=report_usage(members, last),
            findings_of_checks=str(record["findings"]).strip(),
        )

    @property
    def seconds(self) -> float:
        """From the start to the last thing that is known."""
        return max([0.0, *self.curves.ends[-1:], *(mark.seconds for mark in self.marks)])
