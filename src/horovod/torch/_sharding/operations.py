"""The collectives of sharding. A rank that waits in join() shadows both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._control.health import SHARED_MEMORY
from horovod._core import CPU, FUSE_BELOW, Communicator, Operation, broadcast_all, is_plain_memory, order_for

Parts = Sequence[tuple[int, list[torch.Tensor]]]  # each has an owner and its tensors, which are all on one device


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

    def __init__(self, parts: Parts, digest: int) -> None:
        self._parts, self.spec = parts, digest
        self.order = order_for(lambda: [tensors[0] for _, tensors in parts])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        parts = self._parts
        if len(details) < communicator.size:  # a joined rank keeps its weights, and receives into spare tensors
            forms = [
                (owner_rank, [(str(t.dtype), t.device.type, t.numel()) for t in tensors])
                for owner_rank, tensors in parts
            ]
            forms = communicator.allgather_object(forms)[min(details)]
            if communicator.rank not in details:
                parts = [(owner_rank, [_spare(*form) for form in owned_forms]) for owner_rank, owned_forms in forms]
        if communicator.size == 2 and communicator.path == SHARED_MEMORY:
            parts = _swap_large(communicator, parts)
        for owner_rank, tensors in parts:
            broadcast_all(communicator, tensors, owner_rank)

    def describe(self) -> str:
        return "the new weights of a sharded optimizer.step()"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the digest of which parameters are trained": str(spec)}


def _swap_large(communicator: Communicator, parts: Parts) -> Parts:
    """Have both ranks of a pair send their large CPU tensors at the same time, and return the other tensors.

    Between cores that share no cache, this is several times as fast as one broadcast after the other.
    """
    me, transport = communicator.rank, communicator.transport(CPU)
    unsent: tuple[list[torch.Tensor], ...] = [], []  # for each owner, runs of bytes
    rest, copies = [], []
    for owner_rank, tensors in parts:
        rest.append((owner_rank, [tensor for tensor in tensors if not _is_large(tensor)]))
        for tensor in filter(_is_large, tensors):
            plain = tensor if is_plain_memory(tensor) else tensor.clone(memory_format=torch.contiguous_format)
            unsent[owner_rank].append(plain.view(-1).view(torch.uint8))
            if plain is not tensor and owner_rank != me:
                copies.append((tensor, plain))
    while all(unsent):
        length = min(len(runs[-1]) for runs in unsent)
        pair = [runs.pop() for runs in unsent]
        transport.alltoall(pair[me][:length], pair[1 - me][:length], [[0, length], [length, 0]])
        for runs, run in zip(unsent, pair, strict=True):
            if len(run) > length:
                runs.append(run[length:])
    for owner_rank, runs in enumerate(unsent):
        broadcast_all(communicator, runs, owner_rank)
    for tensor, plain in copies:
        tensor.copy_(plain)
    return rest


def _is_large(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.nbytes >= FUSE_BELOW


def _spare(dtype: str, device: str, numel: int) -> torch.Tensor:
    return torch.empty(numel, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device)
