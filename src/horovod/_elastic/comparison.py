"""Telling whether a sync has changed a value of any type."""

from __future__ import annotations

import random
from typing import Any

import torch

_DEEPEST = 8


def visibly_differ(first: Any, second: Any) -> bool:
    """Objects that offer no way to compare them count as equal, and so do two NaNs."""
    try:
        return _differ(first, second, 0)
    except Exception:  # The answer is only for a warning, so no value of the user's may end the job here.
        return False


def _differ(first: Any, second: Any, depth: int) -> bool:
    if first is second or depth > _DEEPEST:
        return False
    if type(first) is not type(second):
        return not (isinstance(first, int | float) and isinstance(second, int | float) and first == second)
    if isinstance(first, torch.Tensor):
        first, second = (tensor.detach().to_dense().cpu() for tensor in (first, second))
    if hasattr(first, "__array__") and hasattr(first, "dtype"):
        return first.shape != second.shape or bool(((first != second) & ((first == first) | (second == second))).any())
    if isinstance(first, dict):
        return first.keys() != second.keys() or any(_differ(first[k], second[k], depth + 1) for k in first)
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) != len(second) or any(_differ(*pair, depth + 1) for pair in pairs)
    if isinstance(first, int | float | str | bytes | set | frozenset):
        return first != second and first == first
    if isinstance(first, random.Random):
        return first.getstate() != second.getstate()
    if isinstance(first, torch.Generator):
        return _differ(first.get_state(), second.get_state(), depth)
    return not callable(first) and _differ(getattr(first, "__dict__", 0), getattr(second, "__dict__", 0), depth + 1)
