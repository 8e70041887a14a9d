"""Collectives that move no tensor of the caller's: barrier, join, and Python objects."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable
from typing import Any

import cloudpickle
import torch

from horovod._control.levels import JOIN, STRICT
from horovod._core.collectives import Allgather, Allreduce
from horovod._core.commits import ChangeCheck
from horovod._core.operation import Operation, in_rank_order
from horovod._core.planner import Key
from horovod._core.process_sets import ProcessSet, engine_of, root_in
from horovod._core.streams import StreamOrder
from horovod._core.transport.base import offsets
from horovod._core.transport.channels import Channels


class Barrier(Operation):
    kind = "barrier"

    def execute(self, channels: Channels, details: dict[int, Any]) -> None:
        """The round that matched it was the barrier."""


class Agreement(Barrier):
    """A barrier that fails unless all ranks state the same facts."""

    level = STRICT

    def __init__(self, kind: str, facts: dict[str, str]) -> None:
        self.kind, self.spec = kind, tuple(facts.items())

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return dict(spec)


class AnnounceProcessSet(Barrier):
    """Makes the global set take turns at launching kernels, from the same operation onwards on every rank."""

    kind = "add_process_set"
    name = "connect"

    def execute(self, channels: Channels, details: dict[int, Any]) -> None:
        channels.gpu.takes_turns = True


class Join(Operation):
    """Stands in for this rank until all have joined. Its result is the rank that came last."""

    kind = "join"
    level = JOIN

    def __init__(
        self, channels: Channels, gpu: int, stand_in_for_others: Callable[[Key], Operation] | None = None
    ) -> None:
        self._channels, self._gpu, self._others = channels, gpu, stand_in_for_others
        if torch.cuda.is_initialized():
            self._gpu = gpu if gpu >= 0 else torch.cuda.current_device()
            self.order = StreamOrder.after_current([self._device_for("cuda")])

    def execute(self, channels: Channels, details: dict[int, Any]) -> int:
        return next(reversed(details))

    def stand_in(self, key: Key, spec: Hashable) -> Operation:
        if key[0] == Allreduce.kind:
            return Allreduce.neutral(self._channels, spec, self._device_for)
        if key[0] == ChangeCheck.kind:
            return ChangeCheck(has_heard=False, is_ready=True)
        return Barrier() if key[0] == Barrier.kind or self._others is None else self._others(key)

    def _device_for(self, kind: str) -> torch.device:
        return torch.device(kind, self._gpu) if kind == "cuda" and self._gpu >= 0 else torch.device(kind)


class _ShareBytes(Allgather):
    def __init__(self, channels: Channels, kind: str, data: bytes, name: str | None, facts: dict[str, str]) -> None:
        self.kind = kind
        empty = torch.empty(0, dtype=torch.uint8, device="cpu")
        super().__init__(channels, [torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else empty], name)
        self.spec = tuple(facts.items())

    def execute(self, channels: Channels, details: dict[int, Any]) -> Any:
        table, payloads = zip(*in_rank_order(details), strict=True)
        lengths = [length for (length,) in table]
        data = memoryview(joined := bytearray(sum(lengths)))
        target = torch.frombuffer(joined, dtype=torch.uint8)
        self._transport(channels, payloads).allgather(self.sources[0], target, lengths)
        return [data[start:][:length] for start, length in zip(offsets(lengths), lengths, strict=False)]

    facts = Agreement.facts


def broadcast_object(value: Any, root_rank: int, name: str | None, process_set: ProcessSet) -> Any:
    engine = engine_of(process_set)
    rank, index = root_in(engine, root_rank)
    is_root = index == engine.channels.rank
    data = cloudpickle.dumps(value) if is_root else b""
    parts = engine.run(_ShareBytes(engine.channels, "broadcast_object", data, name, {"the root rank": str(rank)}))
    return value if is_root else pickle.loads(parts[index])


def allgather_object(value: Any, name: str | None, process_set: ProcessSet) -> list[Any]:
    engine = engine_of(process_set)
    parts = engine.run(_ShareBytes(engine.channels, "allgather_object", cloudpickle.dumps(value), name, {}))
    return [pickle.loads(part) for part in parts]
