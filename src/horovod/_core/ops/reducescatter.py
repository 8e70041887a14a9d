"""Reducescatter: every rank gets its own rows of the reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import in_rank_order
from horovod._core.ops.base import TensorOperation, form_facts, form_of
from horovod._core.ops.reduction import Reduction, reduction_facts
from horovod._core.transport import Communicator, ReduceOp, even_shares, flatten
from horovod._errors import ArgumentError


class Reducescatter(TensorOperation):
    kind = "reducescatter"
    rule = STRICT

    def __init__(
        self,
        communicator: Communicator,
        tensors: Sequence[Any],
        name: str | None,
        reduction: Reduction,
        rows: Sequence[Sequence[int]] = (),
    ) -> None:
        """`rows` gives each rank's number of rows, for each tensor. By default the first ranks get the spare ones."""
        what = self._set_sources(tensors, name)
        self._refuse_scalars(what)
        if reduction.op == ReduceOp.Adasum:
            raise ArgumentError(f"{what} does not support op=Adasum. Use allreduce, and slice its result.")
        reduction.check(self.sources, what)
        self.reduction = reduction
        self.rows = rows or [even_shares(len(source), communicator.size) for source in self.sources]
        self.spec = reduction.spec, tuple(map(form_of, self.sources))
        # A tensor of any other dtype is scaled or widened before it is sent, so it cannot go inline.
        if self.sources[0].dtype in reduction.direct_dtypes:
            self.detail = self._payload(communicator, self.rows[0])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        transport, targets = self._transport(communicator, in_rank_order(details)), []
        for source, rows in zip(self.sources, self.rows, strict=True):
            target, width = source.new_empty((rows[communicator.rank], *source.shape[1:])), math.prod(source.shape[1:])
            self.reduction.reducescatter(transport, flatten(source), target.view(-1), [row * width for row in rows])
            targets.append(target)
        return targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec[1]) | reduction_facts(spec[0])
