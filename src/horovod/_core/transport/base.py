"""What every transport provides."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Collection, Sequence

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine


class Rounds(abc.ABC):
    """Carries one message from every rank to every rank. One thread at a time listens or exchanges."""

    payload_bytes = 0  # the largest tensor that should ride along in a message

    @abc.abstractmethod
    def exchange(self, message: bytes, listeners: Collection[int] = ()) -> list[bytes]:
        """Return every rank's message. `listeners` are the ranks that may be in listen()."""

    @abc.abstractmethod
    def listen(self) -> None:
        """Block until another rank starts an exchange, or wake() is called."""

    @abc.abstractmethod
    def wake(self) -> None:
        """End a listen() on another thread. Not to be called during an exchange."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Mover(abc.ABC):
    """Collectives on flat, contiguous tensors. Every rank makes the same calls in the same order.

    A call returns when its target is complete, and raises HorovodInternalError if a peer is lost.
    """

    rank: int
    size: int
    fuse_below = 2**16  # smaller tensors are worth a copy into a common buffer
    fuse_bytes = 2**18  # the size of that buffer, which should stay in a core's cache

    @abc.abstractmethod
    def broadcast(self, data: torch.Tensor, root: int) -> None: ...

    @abc.abstractmethod
    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        """`counts[a][b]` elements go from rank a to rank b."""

    def reducescatter(
        self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int], op: ReduceOp, divisor: float = 1
    ) -> None:
        parts = source.new_empty(self.size, counts[self.rank])
        self.alltoall(source, parts.view(-1), [counts] * self.size)
        combine(parts.unbind(), target, op, divisor)


class Transport(Mover):
    """A lasting connection between the ranks."""

    @abc.abstractmethod
    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        """Give every rank the same bits. `target` may be `source`."""

    def allreduce_each(self, tensors: Sequence[torch.Tensor], op: ReduceOp, divisor: float = 1) -> None:
        """Reduce tensors of one dtype in place. A transport that can launch them together overrides this."""
        for tensor in tensors:
            self.allreduce(tensor, tensor, op, divisor)

    @abc.abstractmethod
    def close(self) -> None: ...


def offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    # as_strided, because a tensor of one element or none counts as contiguous with any stride.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def even_shares(total: int, size: int) -> list[int]:
    return [total // size + (rank < total % size) for rank in range(size)]
