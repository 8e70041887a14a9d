"""Collectives that move no tensor of the caller's: barrier, join, and Python objects."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from horovod._control import JOIN, STRICT
from horovod._core.engine import Key, Operation, in_rank_order
from horovod._core.ops.collectives import Allgather, Allreduce
from horovod._core.ops.commits import ChangeCheck
from horovod._core.transport import Communicator, StreamOrder, offsets


class Barrier(Operation):
    kind = "barrier"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        """The round that matched it was the barrier."""


class Agreement(Barrier):
    """A barrier that fails unless all ranks state the same facts."""

    rule = STRICT

    def __init__(self, kind: str, facts: dict[str, str]) -> None:
        self.kind, self.spec = kind, tuple(facts.items())

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return dict(spec)


class AnnounceProcessSet(Barrier):
    """Makes the global set take turns at launching kernels, from the same operation onwards on every rank."""

    kind = "add_process_set"
    name = "connect"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        communicator.gpu.takes_turns = True


class Join(Operation):
    """Stands in for this rank until all have joined. Its result is the rank that came last."""

    kind = "join"
    rule = JOIN

    def __init__(
        self, communicator: Communicator, gpu: int, shadow_others: Callable[[Key], Operation] | None = None
    ) -> None:
        self._communicator, self._gpu, self._others = communicator, gpu, shadow_others
        if torch.cuda.is_initialized():
            self._gpu = gpu if gpu >= 0 else torch.cuda.current_device()
            self.order = StreamOrder.after_current([self._device_for("cuda")])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> int:
        return next(reversed(details))

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        if key[0] == Allreduce.kind:
            return Allreduce.neutral(self._communicator, spec, self._device_for)
        if key[0] == ChangeCheck.kind:
            return ChangeCheck(has_heard=False, is_ready=True)
        return Barrier() if key[0] == Barrier.kind or self._others is None else self._others(key)

    def _device_for(self, kind: str) -> torch.device:
        return torch.device(kind, self._gpu) if kind == "cuda" and self._gpu >= 0 else torch.device(kind)


class ShareBytes(Allgather):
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

    facts = Agreement.facts
