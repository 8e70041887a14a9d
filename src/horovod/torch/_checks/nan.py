"""`--detect-nan`, which refuses a step whose gradients are not finite, and names the rank on which that began."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from horovod._control import name_ranks
from horovod._core import Engine, is_capturing, progress, rank, uncompiled, vote
from horovod._torch_private import uncoalesced_values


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
            if _is_finite(gradient):
                self._non_finite_since.pop(name, None)
            else:
                self._non_finite_since.setdefault(name, reduction_count)

    def guard(self, optimizer: Any, labels: list[str], step: Callable[..., Any], number: int) -> Callable[..., Any]:
        """Wrap the optimizer's own step, which a loss scaler does not call after an overflow.

        `labels` name its parameters, in the order of its groups.
        """

        def checked(closure: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                loss = closure()
                self._refuse_nan(optimizer, labels, number)
                return loss

            return run

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            if args and callable(args[0]):
                args = checked(args[0]), *args[1:]
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = checked(kwargs["closure"])
            else:
                self._refuse_nan(optimizer, labels, number)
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
        label = next((label for label, gradient in named if not _is_finite(gradient)), None)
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
        raise FloatingPointError(
            f"--detect-nan: in step {step_number}, the gradient of {label!r} is NaN or infinite on "
            f"{name_ranks(ranks)}.{cause} Steps count from 1, and this one has not changed the weights. "
            "torch.autograd.set_detect_anomaly(True) names the operation that made a NaN."
        )


def values_of(gradient: torch.Tensor) -> torch.Tensor:
    return uncoalesced_values(gradient.detach()) if gradient.is_sparse else gradient.detach()


def _is_finite(gradient: torch.Tensor | None) -> bool:
    return gradient is None or bool(values_of(gradient).isfinite().all())
