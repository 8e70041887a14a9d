"""Finding memory that grows steadily, as opposed to a warm-up, one jump, or a rise and fall."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from horovod._control.health.series import Series

_WARM_UP_SHARE = 0.25  # of the readings, which are left out
_STRETCHES = 6
_FEWEST_READINGS, _FEWEST_SECONDS = 8, 15.0  # after the warm-up
_LEAST_BYTES, _LEAST_SHARE = 32 * 2**20, 0.02
_STEADINESS = 0.4  # Between any two stretches, memory must grow at this share of its mean rate.


class Growth(NamedTuple):
    rank: int
    is_on_gpu: bool
    bytes_per_second: float
    latest_bytes: int


def find_growth(series: Series, is_on_gpu: bool) -> list[Growth]:
    """Return the ranks whose memory grows, with the quickest first."""
    intervals = [(series.middle_of(number), cells) for number, cells in sorted(series.intervals.items())]
    found = []
    for rank in range(series.size):
        memories = ((time, cells[rank].memory) for time, cells in intervals)
        readings = [(time, size) for time, memory in memories if (size := memory.gpu if is_on_gpu else memory.host)]
        if rate := _steady_rate(readings[int(len(readings) * _WARM_UP_SHARE) :]):
            found.append(Growth(rank, is_on_gpu, rate, readings[-1][1]))
    return sorted(found, key=lambda growth: -growth.bytes_per_second)


def _steady_rate(readings: Sequence[tuple[float, int]]) -> float:
    """Return the bytes a second, or 0. Each stretch counts with its lowest reading, which garbage does not raise."""
    if len(readings) < _FEWEST_READINGS or readings[-1][0] - readings[0][0] < _FEWEST_SECONDS:
        return 0.0
    bounds = [len(readings) * index // _STRETCHES for index in range(_STRETCHES + 1)]
    lows = [min(readings[start:end], key=lambda reading: reading[1]) for start, end in itertools.pairwise(bounds)]
    if lows[-1][1] - lows[0][1] < max(_LEAST_BYTES, _LEAST_SHARE * lows[0][1]):
        return 0.0
    rate = _rate(lows[0], lows[-1])
    return rate if all(_rate(*pair) >= _STEADINESS * rate for pair in itertools.pairwise(lows)) else 0.0


def _rate(earlier: tuple[float, int], later: tuple[float, int]) -> float:
    return (later[1] - earlier[1]) / (later[0] - earlier[0])
