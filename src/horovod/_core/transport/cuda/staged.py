"""A transport for tensors that are not on the device that the real transport uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from horovod._core.transport.arithmetic import ReduceOp
from horovod._core.transport.base import Transport
from horovod._core.transport.cuda.nccl import Nccl


class Staged(Transport):
    """Copies tensors to `device` and back: to the CPU when ranks share a GPU, or to the GPU that NCCL is bound to."""

    # In one collective, some ranks may reach NCCL through this and others directly.
    fuse_below = Nccl.fuse_below
    fuse_bytes = Nccl.fuse_bytes

    def __init__(self, inner: Transport, device: torch.device) -> None:
        self._inner, self._device, self.rank, self.size = inner, device, inner.rank, inner.size

    def _buffer_for(self, tensor: torch.Tensor) -> torch.Tensor:
        # Copies from and to pinned memory run at the full speed of the bus, and PyTorch caches the allocations.
        is_pinned = tensor.is_cuda and self._device.type == "cpu"
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device, pin_memory=is_pinned)

    def _through(
        self, source: torch.Tensor, target: torch.Tensor, move: Callable[[torch.Tensor, torch.Tensor], None]
    ) -> None:
        staged = self._buffer_for(source).copy_(source)
        result = staged if source is target else self._buffer_for(target)
        move(staged, result)
        target.copy_(result, non_blocking=True)

    def allreduce_each(self, tensors: Sequence[torch.Tensor], op: ReduceOp, divisor: float = 1) -> None:
        staged = [self._buffer_for(tensor).copy_(tensor) for tensor in tensors]
        self._inner.allreduce_each(staged, op, divisor)
        for tensor, result in zip(tensors, staged, strict=True):
            tensor.copy_(result, non_blocking=True)

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        self._through(source, target, lambda staged, result: self._inner.allreduce(staged, result, op, divisor))

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        self._through(data, data, lambda staged, _: self._inner.broadcast(staged, root))

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        self._through(source, target, lambda staged, result: self._inner.allgather(staged, result, counts))

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        self._through(source, target, lambda staged, result: self._inner.alltoall(staged, result, counts))

    def reducescatter(
        self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int], op: ReduceOp, divisor: float = 1
    ) -> None:
        self._through(source, target, lambda whole, part: self._inner.reducescatter(whole, part, counts, op, divisor))

    def close(self) -> None:
        """The inner transport is closed by its owner."""
