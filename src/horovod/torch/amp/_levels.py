"""What each opt level means, and which overrides make sense."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any

import torch

from horovod._errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class Level:
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | None  # None means a dynamic scale.


_LEVELS = {
    "O0": Level(torch.float32, False, False, False, 1.0),
    "O1": Level(None, True, False, False, None),
    "O2": Level(torch.float16, False, True, True, None),
    "O3": Level(torch.float16, False, False, False, 1.0),
}


def choose_level(opt_level: Any, cast_model_type: Any, loss_scale: Any, **switches: Any) -> Level:
    """An override that is None leaves the level's own value."""
    if not isinstance(opt_level, str) or opt_level not in _LEVELS:
        raise ArgumentError(f"opt_level must be 'O0', 'O1', 'O2' or 'O3', with the letter O; got {opt_level!r}.")
    changes: dict[str, Any] = {name: _switch(value, name) for name, value in switches.items() if value is not None}
    if cast_model_type is not None:
        changes["cast_model_type"] = (
            None if cast_model_type is False else float_type(cast_model_type, "cast_model_type")
        )
    if loss_scale is not None:
        changes["loss_scale"] = None if loss_scale == "dynamic" else positive_scale(loss_scale, "loss_scale")
    level = dataclasses.replace(_LEVELS[opt_level], **changes)
    if opt_level == "O1":
        for name in ("cast_model_type", "keep_batchnorm_fp32", "master_weights"):
            if changes.get(name) not in (None, False, torch.float32):
                raise ArgumentError(
                    f"{name} does not apply to O1, whose weights stay float32. Leave it out, or use O2."
                )
    return level


def _switch(value: Any, name: str) -> bool:
    if value not in (True, False, "True", "False"):
        raise ArgumentError(f"{name} must be True, False, 'True', 'False' or None; got {value!r}.")
    return value in (True, "True")


def float_type(value: Any, name: str) -> torch.dtype:
    if not isinstance(value, torch.dtype) or not value.is_floating_point:
        raise ArgumentError(f"{name} must be a floating-point dtype, such as torch.float16; got {value!r}.")
    return value


def positive_scale(value: Any, name: str) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    raise ArgumentError(f"{name} must be a positive number{' or dynamic' * (name == 'loss_scale')}; got {value!r}.")
