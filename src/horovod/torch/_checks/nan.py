"""`--detect-nan`, which refuses a step whose gradients are not finite, and names the rank on which that began."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from horovod._core import (
    Engine,
    check_gradients_of_step,
    is_capturing,
    is_finite,
    non_finite_error,
    progress,
    rank,
    uncompiled,
    vote,
)


class NanDetector:
    """`find_engine` gives the engine of the ranks that reduce the gradients together, or None if they stay local."""

    def __init__(self, find_engine: Callable[[], Engine | None]) -> None:
        self._find_engine = find_engine
        # By name, the number of the reduction to which this rank first brought a NaN or an infinity.
        self._non_finite_since: dict[str, int] = {}

    def note_local_gradients(self, gradients: Mapping[str, torch.Tensor | None], reduction_count: int) -> None:
        if is_capturing():
            return
        for name, gradient in gradients.items():
            if is_finite(gradient):
                self._non_finite_since.pop(name, None)
            else:
                self._non_finite_since.setdefault(name, reduction_count)

    def guard(self, optimizer: Any, labels: list[str], step: Callable[..., Any], number: int) -> Callable[..., Any]:
        """Wrap the optimizer's own step, which a loss scaler does not call after an overflow.

        `labels` name its parameters, in the order of its groups.
        """

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = check_gradients_of_step(lambda: self._refuse_nan(optimizer, labels, number), args, kwargs)
            return step(*args, **kwargs)

        return checked_step

    @uncompiled
    def _refuse_nan(self, optimizer: Any, labels: list[str], step_number: int) -> None:
        progress.used_settings.add("detects_nan")
        culprits, self._non_finite_since = self._non_finite_since, {}
        # GradScaler gives a fused optimizer `found_inf`, and leaves it to skip the step by itself.
        if is_capturing() or getattr(optimizer, "found_inf", None) is not None:
            return
        gradients = [parameter.grad for group in optimizer.param_groups for parameter in group["params"]]
        named = zip(labels, gradients, strict=False)
        label = next((label for label, gradient in named if not is_finite(gradient)), None)
        if label is None:
            return
        engine, ranks, cause = self._find_engine(), [rank()], ""
        if engine is not None and len(engine.ranks) > 1:
            # The reduced gradients are the same everywhere, so every rank has come here and can say what it sent.
            own = min(((count, name) for name, count in culprits.items()), default=None)
            firsts = vote(engine, own) or dict.fromkeys(engine.ranks, own)
            first = min(filter(None, firsts.values()), default=None)
            ranks = [rank for rank, sent in firsts.items() if sent == first]
            if first is None:
                cause = " Each rank's own was finite, so look at the compression and at edits after backward()."
            else:
                label = first[1]
        raise non_finite_error(step_number, label, ranks, cause)
