"""What every allreduce of one CPU tensor with a given op, dtype and shape has in common."""

from __future__ import annotations

import ctypes
import functools
import operator
from typing import Any

import torch

from horovod._core.engine import in_rank_order
from horovod._core.ops.reduction import Reduction
from horovod._core.ops.tensors import form_of
from horovod._core.transport import Communicator, ReduceOp, Transport, combine, move_one

_MOST_RECIPES = 256
_SCALARS: dict[torch.dtype, tuple[Any, Any]] = {
    torch.float32: ("f", ctypes.c_float),
    torch.float64: ("d", ctypes.c_double),
}


class Recipe:
    """Each process set has its own, since two may run at once."""

    def __init__(self, communicator: Communicator, reduction: Reduction, tensor: torch.Tensor) -> None:
        self.reduction, self.nbytes = reduction, tensor.nbytes
        self.spec = reduction.spec, (form_of(tensor),)
        self._fold, self._divisor = reduction.fold, reduction.divisor(communicator.size)
        # Always, not only when the timing allows: the order of a sum must not depend on the path.
        self.rides_along = tensor.nbytes <= communicator.rounds.payload_bytes
        if self.rides_along:
            self._prepare_for_payloads(communicator.size, tensor)

    def _prepare_for_payloads(self, size: int, tensor: torch.Tensor) -> None:
        self._memory = bytearray(size * tensor.nbytes)
        with torch.inference_mode(False):
            self._parts = torch.frombuffer(self._memory, dtype=tensor.dtype).view(-1, *tensor.shape).unbind()

    def reduce_over(self, transport: Transport, source: torch.Tensor, target: torch.Tensor) -> None:
        move_one(lambda flat, result: transport.allreduce(flat, result, self._fold, self._divisor), source, target)

    def reduce_payloads(self, payloads: dict[int, Any], target: torch.Tensor) -> None:
        """Ranks that have joined have no payload."""
        joined = b"".join(in_rank_order(payloads))
        self._memory[: len(joined)] = joined
        combine(self._parts[: len(payloads)], target, self._fold, self._divisor)


class _ScalarSum(Recipe):
    """One float, as a metric is. Python adds it, in double precision, in less time than one call of PyTorch takes."""

    def _prepare_for_payloads(self, size: int, tensor: torch.Tensor) -> None:
        self._code, self._c_type = _SCALARS[tensor.dtype]

    def reduce_payloads(self, payloads: dict[int, Any], target: torch.Tensor) -> None:
        values = memoryview(b"".join(in_rank_order(payloads))).cast(self._code)
        # Not sum(), whose rounding depends on the version of Python.
        result = functools.reduce(operator.add, values) / self._divisor
        self._c_type.from_address(target.data_ptr()).value = -result if target.is_neg() else result


def recipe_for(communicator: Communicator, reduction: Reduction, tensor: torch.Tensor) -> Recipe | None:
    """None unless the whole reduction is a fold and a division."""
    if tensor.dtype not in reduction.direct_dtypes or not tensor.is_cpu or not tensor.numel():
        return None
    if (recipe := communicator.recipes.get(key := (reduction.op, tensor.dtype, tensor.shape))) is None:
        if len(communicator.recipes) >= _MOST_RECIPES:
            communicator.recipes.clear()
        is_scalar_sum = tensor.numel() == 1 and tensor.dtype in _SCALARS and reduction.fold == ReduceOp.Sum
        recipe = communicator.recipes[key] = (_ScalarSum if is_scalar_sum else Recipe)(communicator, reduction, tensor)
    return recipe
