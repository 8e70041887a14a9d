"""The control channel and the transport of a process set that has one rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine
from horovod._core.transport.base import ControlChannel, Transport


class SingleRank(ControlChannel, Transport):
    rank, size = 0, 1
    fuse_below = 0

    def exchange(self, message: bytes, may_listen: bool = False) -> list[bytes]:
        return [message]

    def listen(self) -> None:
        """There is nobody to wait for."""

    def wake(self) -> None:
        """listen() never blocks."""

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        combine([source], target, op, divisor)

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        """The root has the data already."""

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        target.copy_(source)

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        target.copy_(source)

    def close(self) -> None:
        """Nothing is held."""
