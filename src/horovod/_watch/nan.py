"""`--detect-nan` for DDP and FSDP2. It refuses a step whose gradients are not finite, and names where that began.

The ranks make no exchange. One whose own gradient is not finite says so to the coordinator before the reduction spreads
it, and the others ask there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from horovod._control.rpc import for_at_most
from horovod._core import (
    check_gradients_of_step,
    is_capturing,
    is_finite,
    non_finite_error,
    progress,
    timer,
    watched_job,
)
from horovod._watch import models

_ANSWER_SECONDS = 2.0


class _LocalGradientHook:
    __torch_unserializable__ = True  # Otherwise pickling the parameter would warn.

    def __init__(self, name: str, report: Callable[[str], None]) -> None:
        self._name, self._report = name, report

    @torch.compiler.disable
    def __call__(self, gradient: torch.Tensor | None) -> None:
        if not is_capturing() and not _is_finite(gradient):
            self._report(self._name)


class NanDetector:
    def __init__(self) -> None:
        self._culprit = "", ""  # the key of a step, and the first weight whose own gradient was not finite in it
        models.listeners.append(self._watch)

    def _watch(self, weight: models.ParallelWeight) -> None:
        if weight.in_backward.requires_grad:
            weight.in_backward.register_hook(_LocalGradientHook(weight.name, self._report))

    def _report(self, name: str) -> None:
        if (job := watched_job.current()) is not None and self._culprit[0] != _key_of_step(job):
            self._culprit = _key_of_step(job), name
            with contextlib.suppress(OSError):
                job.client.tell("post", key=self._culprit[0], value=[job.placement.rank, name])

    def guard(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A pre-hook of step(), whose first argument is the optimizer itself."""
        others, kwargs = check_gradients_of_step(lambda: self._refuse_nan(optimizer), args[1:], kwargs)
        return (args[0], *others), kwargs

    def _refuse_nan(self, optimizer: Any) -> None:
        job = watched_job.current()
        progress.used_settings.add("detects_nan")
        # GradScaler gives a fused optimizer `found_inf`, and leaves it to skip the step by itself.
        if job is None or is_capturing() or getattr(optimizer, "found_inf", None) is not None:
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        place = next((at for at, weight in enumerate(weights) if not _is_finite(weight.grad)), None)
        if place is None:
            return
        names = {id(weight.weight): weight.name for weight in models.parallel_weights()}
        rank, name, cause = job.placement.rank, names.get(id(weights[place]), f"parameter {place}"), ""
        if self._culprit[0] == _key_of_step(job):
            name = self._culprit[1]
        elif id(weights[place]) in names:
            try:
                rank, name = job.client.ask("read", for_at_most(_ANSWER_SECONDS), key=_key_of_step(job))
            except OSError:
                cause = " No rank's own was, so look at the communication hook and at edits after backward()."
        raise non_finite_error(progress.steps + 1, name, [rank], cause)


def _key_of_step(job: watched_job.WatchedJob) -> str:
    return f"nan/{job.key}/{timer.steps}"


def _is_finite(gradient: torch.Tensor | None) -> bool:
    return gradient is None or is_finite(models.local_part(gradient))
