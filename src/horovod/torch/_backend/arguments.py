"""Turning the arguments of torch.distributed into those of the engine's operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._core import BitwiseReduction, ReduceOp, Reduction, reduction_of
from horovod._errors import ArgumentError

_KINDS = dist.ReduceOp
_OPS = {
    _KINDS.SUM: ReduceOp.Sum,
    _KINDS.AVG: ReduceOp.Average,
    _KINDS.MIN: ReduceOp.Min,
    _KINDS.MAX: ReduceOp.Max,
    _KINDS.PRODUCT: ReduceOp.Product,
}
_BOOLEAN_OPS = {ReduceOp.Sum: ReduceOp.Max, ReduceOp.Product: ReduceOp.Min}  # "or" and "and", as in NCCL
_BITWISE = {getattr(_KINDS, name): BitwiseReduction(name=name) for name in ("BAND", "BOR", "BXOR")}


def tensors_in(value: Any) -> list[Any]:
    """Return a tensor or a list of them as a list, with the result of any functional collective unwrapped."""
    if type(value) is list and len(value) == 1 and type(value[0]) is torch.Tensor:
        return value
    return [*map(_torch_private.unwrap_collective_result, value if isinstance(value, list | tuple) else [value])]


def lists_in(value: Sequence[Any]) -> list[list[Any]]:
    """Return a list of tensors, or a list of such lists, as the latter."""
    is_flat = bool(value) and isinstance(value[0], torch.Tensor)
    return [tensors_in(item) for item in ([value] if is_flat else value)]


def only_tensor(value: Any, call: str) -> Any:
    if len(tensors := tensors_in(value)) != 1:
        raise ArgumentError(f"{call} takes one tensor on each rank, and got {len(tensors)}. Call it once for each.")
    return tensors[0]


def op_in(options: Any) -> Any:
    """Return the dist.ReduceOp of a call. A group's own methods also take it in place of their options."""
    return _KINDS.SUM if options is None else getattr(options, "reduceOp", options)


def reduction_for(op: Any, tensors: Sequence[Any], call: str) -> Reduction:
    kind = getattr(op, "op", op)
    if (ours := _OPS.get(kind)) is not None:
        is_boolean = bool(tensors) and all(getattr(tensor, "dtype", None) is torch.bool for tensor in tensors)
        return reduction_of(_BOOLEAN_OPS.get(ours, ours) if is_boolean else ours)
    if kind in _BITWISE:
        return _BITWISE[kind]
    if kind is not op and int(kind) == _torch_private.PREMUL_SUM:
        return reduction_of(ReduceOp.Sum, _torch_private.factor_of(op))
    raise ArgumentError(f"{call} on the roundel back end does not support the op {kind}.")


def root_rank_of(options: Any, size: int, call: str) -> int:
    """Return a root's rank in the group. A group's own methods also take it in place of their options."""
    if not 0 <= (root := getattr(options, "rootRank", options or 0)) < size:
        raise ArgumentError(f"{call} got the invalid root rank {root}. The group has {size} ranks.")
    return int(root)


def one_for_each_rank(tensors: Sequence[Any], size: int, call: str) -> dict[int, Any]:
    if len(tensors) != size:
        raise ArgumentError(f"{call} needs a list of {size} tensors, one for each rank, and got {len(tensors)}.")
    return dict(enumerate(tensors))


def split_rows(tensor: Any, rows: Sequence[int] | None, size: int, call: str) -> dict[int, Any]:
    """Return each rank's rows of a tensor. Without `rows` the shares are equal."""
    total = len(tensor) if tensor.ndim else math.nan
    rows = list(rows or [len(tensor) // size if tensor.ndim else 0] * size)
    if len(rows) != size or min(rows) < 0 or sum(rows) != total:
        raise ArgumentError(
            f"{call} cannot split a tensor of shape {list(tensor.shape)} into {rows} rows for {size} ranks. "
            "Give one split size for each rank, so that they add up to the first dimension."
        )
    return dict(enumerate(tensor.detach().split(rows)))
