"""The parts of `--detect-nan` that are the same for a DistributedOptimizer, DDP and FSDP2."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from horovod._control import name_ranks
from horovod._torch_private import uncoalesced_values


def values_of(gradient: torch.Tensor) -> torch.Tensor:
    """A dense tensor of the values that a gradient stores, detached."""
    return uncoalesced_values(gradient.detach()) if gradient.is_sparse else gradient.detach()


def is_finite(gradient: torch.Tensor | None) -> bool:
    return gradient is None or bool(values_of(gradient).isfinite().all())


def check_gradients_of_step(
    check: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Call `check` once an optimizer's step has its gradients, and return the arguments to give that step.

    That is now, or after each call of its closure if it has one.
    """
    is_positional = bool(args) and callable(args[0])
    closure = args[0] if is_positional else kwargs.get("closure")
    if not callable(closure):
        check()
        return args, kwargs

    def checked() -> Any:
        loss = closure()
        check()
        return loss

    return ((checked, *args[1:]), kwargs) if is_positional else (args, kwargs | {"closure": checked})


def non_finite_error(step: int, name: str, ranks: Iterable[int], cause: str) -> FloatingPointError:
    return FloatingPointError(
        f"--detect-nan: in step {step}, the gradient of {name!r} is NaN or infinite on {name_ranks(ranks)}.{cause} "
        "Steps count from 1, and no weight has been changed by this gradient. "
        "torch.autograd.set_detect_anomaly(True) names the operation that made a NaN."
    )
