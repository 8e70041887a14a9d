"""Autotuning: trying each way of bucketing for some steps, and keeping the quickest."""

from __future__ import annotations

import csv
import statistics
import warnings
from typing import NamedTuple

from horovod._settings import Settings

_SIZES = (2**20, 2**22, 2**24, 2**26)
_SETTLING_STEPS = 2  # in which the buckets are laid out anew


class Bucketing(NamedTuple):
    bucket_bytes: int | None  # None to suit the model
    overlap: str


class Autotuner:
    """Every rank feeds it the same times, and so makes the same choices. What the user has set stays as it is."""

    def __init__(self, settings: Settings, keeps_log: bool) -> None:
        self.choice = Bucketing(settings.bucket_bytes, settings.overlap)
        sizes = _SIZES if settings.bucket_bytes is None else (settings.bucket_bytes,)
        trials = [Bucketing(size, "always") for size in sizes if settings.overlap != "never"]
        trials += [Bucketing(settings.bucket_bytes, "never")] * (settings.overlap != "always")
        self._untried = trials if settings.autotune else []
        self.is_running = bool(self._untried)
        self._scores: dict[Bucketing, float] = {}
        self._times: list[float] = []
        self._sample_steps = max(1, settings.autotune_steps)
        self._steps_to_skip = settings.autotune_warm_up * self._sample_steps + _SETTLING_STEPS
        self._log = settings.autotune_log if keeps_log else None

    def observe(self, step_seconds: float) -> bool:
        """Return whether the choice has changed."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            return False
        self._times.append(step_seconds)
        if len(self._times) < self._sample_steps:
            return False
        # The slowest step is left out, as it may hold a checkpoint or the end of an epoch.
        self._scores[self.choice] = statistics.fmean(sorted(self._times)[:-1] or self._times)
        self._times, self._steps_to_skip = [], _SETTLING_STEPS
        self.is_running = bool(self._untried)
        self.choice = self._untried.pop(0) if self._untried else min(self._scores, key=self._scores.__getitem__)
        if self._log:
            self._write_log(self._log)
        return True

    def _write_log(self, path: str) -> None:
        rows = [
            [(size or 0) / 2**20 or "auto", overlap, round(seconds * 1e3, 3), int(self._is_chosen(size, overlap))]
            for (size, overlap), seconds in self._scores.items()
        ]
        try:
            with open(path, "w", newline="") as file:
                csv.writer(file).writerows([["fusion_threshold_mb", "overlap", "step_ms", "chosen"], *rows])
        except OSError as error:
            self._log = None
            warnings.warn(f"The autotune log cannot be written ({error}). Tuning goes on without it.", stacklevel=1)

    def _is_chosen(self, size: int | None, overlap: str) -> bool:
        return not self.is_running and self.choice == (size, overlap)
