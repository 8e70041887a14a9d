"""Gather, scatter and reduce: collectives in which one rank, the root, receives or sends for all.

Each takes `root` as the root's hvd.rank() and its index in the process set.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import in_rank_order
from horovod._core.ops.allreduce import Allreduce
from horovod._core.ops.base import DTYPES, TensorOperation, form_facts, form_of
from horovod._core.ops.reduction import Reduction
from horovod._core.transport import Communicator, even_shares, flatten


class Gather(TensorOperation):
    """Its result on the root is every rank's rows, and elsewhere None."""

    kind = "gather"
    rule = STRICT

    def __init__(self, tensor: Any, name: str | None, root: tuple[int, int]) -> None:
        self._set_sources([tensor], name)
        self.sources = [source if source.ndim else source.reshape(1) for source in self.sources]
        self._root, self.spec, self.detail = root[1], (root[0], self._row_forms()), len(self.sources[0])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor | None]:
        (source,), rows, is_root = self.sources, in_rank_order(details), communicator.rank == self._root
        target, width = source.new_empty((sum(rows) * is_root, *source.shape[1:])), math.prod(source.shape[1:])
        if width and any(rows):
            before, after = [0] * self._root, [0] * (len(rows) - self._root - 1)
            counts = [[*before, count * width, *after] for count in rows]  # Only the root receives.
            communicator.transport(source.device).alltoall(flatten(source), target.view(-1), counts)
        return [target if is_root else None]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the root rank": str(spec[0])} | form_facts(spec[1], shape_label="shape after the first dimension")


class Scatter(TensorOperation):
    """Its result is this rank's share of the root's rows. Another rank's tensor only chooses the device."""

    kind = "scatter"
    rule = STRICT

    def __init__(self, communicator: Communicator, tensor: Any, name: str | None, root: tuple[int, int]) -> None:
        self._root, is_root = root[1], communicator.rank == root[1]
        what = self._set_sources([torch.empty(0, device="cpu") if tensor is None and not is_root else tensor], name)
        if is_root:
            self._refuse_scalars(what)
            self.detail = form_of(self.sources[0])
        self.spec = root[0], self.sources[0].device.type

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        (source,), (dtype, _, shape), size = self.sources, details[self._root], communicator.size
        rows, width = even_shares(shape[0], size), math.prod(shape[1:])
        target = source.new_empty((rows[communicator.rank], *shape[1:]), dtype=DTYPES[dtype])
        if math.prod(shape):
            counts = [[0] * size] * size
            counts[self._root] = [count * width for count in rows]
            outgoing = flatten(source) if communicator.rank == self._root else target.new_empty(0)
            communicator.transport(source.device).alltoall(outgoing, target.view(-1), counts)
        return [target]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the root rank": str(spec[0]), "the device": spec[1]}


class Reduce(Allreduce):
    """An allreduce whose result only the root keeps. The other ranks' tensors are left unchanged."""

    kind = "reduce"
    rule = STRICT

    def __init__(
        self,
        communicator: Communicator,
        tensors: Sequence[Any],
        name: str | None,
        reduction: Reduction,
        root: tuple[int, int],
        in_place: bool,
    ) -> None:
        self._is_root = communicator.rank == root[1]
        super().__init__(communicator, tensors, name, reduction, in_place and self._is_root)
        self.spec = self.spec, root[0]

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[Any]:
        targets = super().execute(communicator, details)
        return targets if self._is_root else [None] * len(targets)

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the root rank": str(spec[1])} | super().facts(spec[0])
