"""Sparse allreduce: the ranks gather each other's entries, and add those that have the same index."""

from __future__ import annotations

from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.ops.allgather import gather_rows
from horovod._core.ops.base import TensorOperation, form_facts, form_of
from horovod._core.ops.reduction import AVERAGE, SUM, Reduction
from horovod._core.transport import Communicator, ReduceOp, refuse_capture
from horovod._errors import ArgumentError, TensorTypeError


def _refuse_capture(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        refuse_capture("A sparse reduction, whose size depends on the data,", "Use dense tensors and gradients.")


def sum_sparse(communicator: Communicator, tensor: torch.Tensor, divisor: float) -> torch.Tensor:
    _refuse_capture(tensor)
    tensor = tensor.detach().coalesce()
    rows = communicator.allgather_object(len(tensor.values()))
    transport = communicator.transport(tensor.device)
    indices, values = gather_rows(transport, tensor.indices().T, rows), gather_rows(transport, tensor.values(), rows)
    total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=False).coalesce()
    if divisor != 1:
        rounding = None if values.is_floating_point() or values.is_complex() else "trunc"
        total.values().div_(divisor, rounding_mode=rounding)
    return total


class SparseAllreduce(TensorOperation):
    kind = "sparse_allreduce"
    rule = STRICT

    def __init__(self, tensor: Any, name: str | None, reduction: Reduction) -> None:
        if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
            raise TensorTypeError(f"sparse_allreduce {name!r} needs a sparse COO tensor. Call to_sparse() on it.")
        _refuse_capture(tensor)
        self._tensor, self._reduction = tensor.detach().coalesce(), reduction
        what = self._set_sources([self._tensor.values()], name)
        if reduction not in (AVERAGE, SUM):
            raise ArgumentError(f"{what} can take only a plain sum or average. For another op, call to_dense() first.")
        self.spec = int(reduction.op), form_of(tensor), tensor.sparse_dim()

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        return [sum_sparse(communicator, self._tensor, self._reduction.divisor(communicator.size))]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts([spec[1]]) | {"the op": ReduceOp(spec[0]).name, "sparse_dim": str(spec[2])}
