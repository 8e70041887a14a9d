"""The numbers in an optimizer's param_groups, which must be the same on every rank."""

from __future__ import annotations

import numbers
from typing import Any

import torch

_IMPLEMENTATION_KEYS = {"foreach", "fused", "capturable", "differentiable"}
# With local gradients, an optimizer that tunes itself may keep other numbers of its own in its groups.
_CHOSEN_KEYS = {"lr", "momentum", "betas", "eps", "weight_decay"}


def settings_of(optimizer: Any, has_local_state: bool) -> dict[str, Any]:
    keys = _CHOSEN_KEYS if has_local_state else _CHOSEN_KEYS.union(optimizer.defaults) - _IMPLEMENTATION_KEYS
    return {
        label_of(key, number): value
        for number, group in enumerate(optimizer.param_groups)
        for key in sorted(keys.intersection(group), key=str)
        if (value := _as_numbers(group[key])) is not None
    }


def label_of(key: str, group: int) -> str:
    return f"{key} in param_groups[{group}]"


def _as_numbers(value: Any) -> Any:
    """Return None for anything but numbers. A tensor on a GPU is left out too, because reading it would wait."""
    if isinstance(value, torch.Tensor):
        return _as_numbers(value.item()) if value.is_cpu and value.numel() == 1 else None
    if isinstance(value, tuple | list):
        parts = tuple(map(_as_numbers, value))
        return None if None in parts else parts
    if isinstance(value, bool):
        return value
    return float(value) if isinstance(value, numbers.Real) else None
