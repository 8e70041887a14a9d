"""The collectives of sharding. A rank that waits in join() shadows both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core import Communicator, Operation, broadcast_all, order_for


class ShardCollective(Operation):
    """Calls `act(communicator, ranks, spec)`, where `ranks` are those that have not joined."""

    kind = "optimizer shards"

    def __init__(self, name: str, spec: Any, act: Callable[[Communicator, list[int], Any], None]) -> None:
        self.name, self.spec, self._act = name, spec, act

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        self._act(communicator, sorted(details), self.spec)

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the purpose": spec[0], "the digest of the parameters' names and shapes": str(spec[1])}


class WeightBroadcast(Operation):
    """Each owner sends the rows that it has stepped."""

    kind = "sharded weights"
    name = 0

    def __init__(self, parts: Sequence[tuple[int, list[torch.Tensor]]], digest: int) -> None:
        """`parts` has an owner and its tensors, which are all on one device."""
        self._parts, self.spec = parts, digest
        self.order = order_for(tensors[0] for _, tensors in parts)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        parts = self._parts
        if len(details) < communicator.size:  # a joined rank keeps its weights, and receives into spare tensors
            forms = [(owner, [(str(t.dtype), t.device.type, t.numel()) for t in tensors]) for owner, tensors in parts]
            forms = communicator.share(forms)[min(details)]
            if communicator.rank not in details:
                parts = [(owner, [_spare(*form) for form in each]) for owner, each in forms]
        for owner, tensors in parts:
            broadcast_all(communicator, tensors, owner)

    def describe(self) -> str:
        return "the new weights of a sharded optimizer.step()"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the digest of which parameters are trained": str(spec)}


def _spare(dtype: str, device: str, numel: int) -> torch.Tensor:
    return torch.empty(numel, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
