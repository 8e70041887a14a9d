"""Counting and checking the steps of plain optimizers, until the process makes a DistributedOptimizer."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from horovod._core import is_capturing, progress, watched_job
from horovod._watch import models
from horovod._watch.checks import OptimizerChecks, UnwrappedCheck
from horovod._watch.nan import NanDetector

_log = logging.getLogger(__name__)
_MOST_OPTIMIZERS = 16  # Each one's checks walk the whole model, and some scripts have one for each weight.


class StepHooks:
    def __init__(self) -> None:
        self._stepping: weakref.ref[Any] | None = None  # the outermost optimizer that is inside step()
        self._checks_in_step: OptimizerChecks | None = None
        self._checks: weakref.WeakKeyDictionary[Any, OptimizerChecks] = weakref.WeakKeyDictionary()
        self._checked_optimizers = 0
        self._unwrapped = UnwrappedCheck()
        self._job = job = watched_job.current()
        self._nan_detector = NanDetector() if job is not None and job.settings.detects_nan else None
        self.handles = [register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after)]

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if torch.compiler.is_compiling():
            return None
        outer = self._stepping and self._stepping()
        if outer is not None and any(value is optimizer for value in vars(outer).values()):
            return None  # One optimizer that wraps another makes one step.
        self._stepping = weakref.ref(optimizer)
        self._checks_in_step = checks = self._checks_of(optimizer)
        if checks is not None:
            try:
                checks.before_step(optimizer)
            except Exception:
                self._give_up_checks()
        return None if self._nan_detector is None else self._nan_detector.guard(optimizer, args, kwargs)

    def _after(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling() or self._stepping is None or self._stepping() is not optimizer:
            return
        self._stepping, progress.is_torch_script = None, True
        models.note_step()
        checks, self._checks_in_step = self._checks_in_step, None
        if checks is not None:
            try:
                checks.after_step(optimizer)
                self._unwrapped.after_step(optimizer, checks.samples, checks.steps)
            except Exception:
                self._give_up_checks()
        progress.note_step()

    def _give_up_checks(self) -> None:
        """The script has not asked to be checked, so no fault of a check may end it."""
        _log.exception("The checks for mistakes have failed, and the job goes on without them. Please report this.")
        self._checks.clear()
        self._checks_in_step, self._checked_optimizers = None, _MOST_OPTIMIZERS

    def _checks_of(self, optimizer: Any) -> OptimizerChecks | None:
        job = self._job
        if job is None or not job.watchdog.is_generation_usable(job.key):  # New ranks count from the same start.
            self._job = job = watched_job.current()
            self._checks.clear()
            self._checked_optimizers = 0
        if job is None or job.samples is None or job.placement.size == 1 or is_capturing():
            return None
        checks = self._checks.get(optimizer)
        if checks is None and self._checked_optimizers < _MOST_OPTIMIZERS:
            self._checked_optimizers += 1
            checks = self._checks[optimizer] = OptimizerChecks(job.samples)
        return checks


_hooks: StepHooks | None = None
_is_over = False


@functools.cache
def count_steps() -> None:
    global _hooks
    if not _is_over:
        _hooks = StepHooks()


def stop_counting() -> None:
    """A DistributedOptimizer counts and checks its steps itself."""
    global _is_over
    _is_over, progress.is_torch_script = True, False
    for handle in _hooks.handles if _hooks else ():
        handle.remove()
