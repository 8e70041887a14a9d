"""The arithmetic of a reduction. Parts are combined in rank order, so that every rank gets the same bits.

Old pickles name ReduceOp at this module's path, so it must stay importable from here. See [Note: Pickled names].
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch


class ReduceOp(enum.IntEnum):
    """The values are Horovod's. Transports see only Sum, Min, Max and Product."""

    __module__ = "horovod.common.reduce_ops"  # See [Note: Pickled names].

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


HALF_TYPES = (torch.float16, torch.bfloat16)

_FOLDS: dict[int, Callable[..., torch.Tensor]] = {
    ReduceOp.Sum: torch.add,
    ReduceOp.Min: torch.minimum,
    ReduceOp.Max: torch.maximum,
    ReduceOp.Product: torch.mul,
}


def combine(parts: Sequence[torch.Tensor], target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
    """Reduce `parts` into `target`, and divide. `target` may be one of the first two parts."""
    fold = _FOLDS[op]
    if len(parts) == 1:
        target.copy_(parts[0])
    elif (len(parts) > 2 or divisor != 1) and target.dtype in HALF_TYPES:
        # Accumulating in float32 rounds only once, and keeps a sum from overflowing where the mean would fit.
        total = parts[0].float()
        for part in parts[1:]:
            fold(total, part, out=total)
        target.copy_(divide(total, divisor))
        return
    else:
        fold(parts[0], parts[1], out=target)
        for part in parts[2:]:
            fold(target, part, out=target)
    if divisor != 1:
        divide(target, divisor)


def divide(tensor: torch.Tensor, divisor: float) -> torch.Tensor:
    """Divide a floating-point tensor in place."""
    if divisor == 1:
        return tensor
    operation, operand = _division(tensor.dtype, divisor)
    return operation(tensor, operand)


@functools.lru_cache(maxsize=64)
def _division(dtype: torch.dtype, divisor: float) -> tuple[Callable[..., torch.Tensor], Any]:
    """Return the in-place method and the operand that divide a tensor of this dtype fastest."""
    is_power_of_two = math.frexp(divisor)[0] == 0.5  # Multiplying by the inverse is then exact, and faster.
    method, number = (torch.Tensor.mul_, 1 / divisor) if is_power_of_two else (torch.Tensor.div_, divisor)
    if dtype not in (torch.float32, torch.float64):
        return method, number
    with torch.inference_mode(False):  # PyTorch would convert a Python number to a tensor at every call.
        return method, torch.tensor(number, dtype=dtype, device="cpu")
