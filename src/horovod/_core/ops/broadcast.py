"""Broadcast: every rank gets the root's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import in_rank_order
from horovod._core.ops.base import TensorOperation, form_facts, form_of
from horovod._core.transport import Communicator


class Broadcast(TensorOperation):
    kind = "broadcast"
    rule = STRICT
    has_large_payloads = True

    def __init__(
        self,
        communicator: Communicator,
        tensors: Sequence[Any],
        name: str | None,
        root: tuple[int, int],
        in_place: bool,
        labels: Sequence[str] = (),
    ) -> None:
        """`root` is the root's hvd.rank() and its index in the process set. `labels` name the tensors in errors."""
        what = self._set_sources(tensors, name, in_place)
        self._set_targets(in_place, what)
        self.root = root[1]
        self.spec = root[0], tuple(map(form_of, self.sources)), tuple(labels)
        # Without a payload all ranks send the same request, which costs no work for each rank.
        if self._fits_inline(communicator, self.sources[0].nbytes):
            self.detail = communicator.inline.payload_of(self.sources[0]) if communicator.rank == self.root else b""

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        transport = self._transport(communicator, [None] if self.detail is None else in_rank_order(details))

        def move(source: torch.Tensor, target: torch.Tensor) -> None:
            if communicator.rank == self.root and source is not target:
                target.copy_(source)
            if target.numel():
                transport.broadcast(target, self.root)

        communicator.fuser.move_all(transport, move, self.sources, self.targets)
        return self.targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the root rank": str(spec[0])} | form_facts(spec[1], spec[2]) | {"the order": ", ".join(spec[2][:8])}


def broadcast_all(communicator: Communicator, tensors: Sequence[torch.Tensor], root: int) -> None:
    """From inside another operation, broadcast tensors of one device in place. `root` is an index in the set."""
    if tensors := [tensor for tensor in tensors if tensor.numel()]:
        transport = communicator.transport(tensors[0].device)
        communicator.fuser.move_all(transport, lambda _, flat: transport.broadcast(flat, root), tensors, tensors)
