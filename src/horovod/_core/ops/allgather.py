"""Allgather: every rank gets all ranks' rows, or all ranks' bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import in_rank_order
from horovod._core.ops.base import TensorOperation, form_facts
from horovod._core.transport import Communicator, Transport, flatten, offsets


class Allgather(TensorOperation):
    kind = "allgather"
    rule = STRICT

    def __init__(self, communicator: Communicator, tensors: Sequence[Any], name: str | None) -> None:
        self._set_sources(tensors, name)
        self.sources = [source if source.ndim else source.reshape(1) for source in self.sources]
        self.rows: list[list[int]] = []  # after it has run, the rows that each rank gave, for each tensor
        self.spec = self._row_forms()
        self.detail = tuple([len(source) for source in self.sources]), self._payload(communicator)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        table, payloads = zip(*in_rank_order(details), strict=True)
        self.rows += map(list, zip(*table, strict=True))
        transport = self._transport(communicator, payloads)
        return [gather_rows(transport, source, rows) for source, rows in zip(self.sources, self.rows, strict=True)]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec, shape_label="shape after the first dimension")


def gather_rows(transport: Transport, source: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    target = source.new_empty((sum(rows), *source.shape[1:]))
    if target.numel():
        width = math.prod(source.shape[1:])
        transport.allgather(flatten(source), target.view(-1), [row * width for row in rows])
    return target


class AllgatherBytes(Allgather):
    """Gathers one string of bytes from each rank. The collectives on Python objects are built on it."""

    holds_pickles = True

    def __init__(
        self, communicator: Communicator, kind: str, data: bytes, name: str | None, facts: dict[str, str]
    ) -> None:
        self.kind = kind
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        super().__init__(communicator, [torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else empty], name)
        self.spec = tuple(facts.items())

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> Any:
        table, payloads = zip(*in_rank_order(details), strict=True)
        lengths = [length for (length,) in table]
        data = memoryview(joined := bytearray(sum(lengths)))
        target = torch.frombuffer(joined, dtype=torch.uint8)
        self._transport(communicator, payloads).allgather(self.sources[0], target, lengths)
        return [data[start:][:length] for start, length in zip(offsets(lengths), lengths, strict=False)]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return dict(spec)
