"""The bitwise reductions of torch.distributed. No transport has them, so the ranks gather all parts and fold those."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from horovod._core.ops.reduction import Reduction
from horovod._core.transport import ReduceOp, Transport, offsets
from horovod._errors import TensorTypeError

_FOLDS = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


@dataclasses.dataclass(frozen=True)
class BitwiseReduction(Reduction):
    op: ReduceOp = ReduceOp.Sum  # `name` chooses the op, and this only fills the field of the base class.
    name: str = "BOR"

    @functools.cached_property
    def spec(self) -> Any:
        return self.name, 1.0, 1.0

    @functools.cached_property
    def direct_dtypes(self) -> set[torch.dtype]:
        return set()

    def check(self, tensors: Sequence[torch.Tensor], what: str) -> None:
        if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
            raise TensorTypeError(f"{what} can use ReduceOp.{self.name} only on integers and booleans.")

    def _allreduce_flat(self, transport: Transport, source: torch.Tensor, target: torch.Tensor) -> None:
        if source.numel():
            parts = source.new_empty(transport.size, len(source))
            transport.allgather(source, parts.view(-1), [len(source)] * transport.size)
            target.copy_(functools.reduce(_FOLDS[self.name], parts))

    def reducescatter(
        self, transport: Transport, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]
    ) -> None:
        self._allreduce_flat(transport, source, whole := torch.empty_like(source))
        target.copy_(whole.narrow(0, offsets(counts)[transport.rank], counts[transport.rank]))
