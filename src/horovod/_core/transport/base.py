"""The contract that every transport implements.

[Note: Transport contract]
A transport runs collectives on flat, contiguous tensors. All ranks make the same calls in the same order, from one
thread at a time. A call, or a wait for one, raises HorovodInternalError if a peer is lost.

Each collective has a blocking form, and all but reducescatter have a `start_` form that returns a `Work`. Until that
work has been waited for, the caller must not touch its tensors.

A transport that does the job on the calling thread, as shared memory does, implements only the blocking forms and
inherits `start_` forms that return `COMPLETED`. On a device with streams, "complete" means that the result is ordered
before later kernels of the current stream.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine

CPU = torch.device("cpu")
MARSHAL_VERSION = 2  # This is the last version in which equal values always give equal bytes.
FUSE_BELOW = 2**16  # the default of Transport.fuse_below, in bytes


class Work(abc.ABC):
    """A collective that has been started."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Return once the target tensor is complete. A second call does nothing."""


class _Completed(Work):
    def wait(self) -> None:
        """The collective finished before this handle was returned."""


COMPLETED: Work = _Completed()


class ControlChannel(abc.ABC):
    """Carries the messages of a negotiation cycle. Only one thread at a time may listen or exchange."""

    payload_bytes = 0  # the size of the largest tensor that should be sent inside a message
    large_payload_bytes = 0  # a limit of their own for broadcast and alltoall, or 0 if they have the same

    @abc.abstractmethod
    def exchange(self, message: bytes, may_listen: bool = False) -> Sequence[bytes]:
        """Send `message` to all ranks, and return every rank's.

        `may_listen` says that some rank may be in listen(), and so must be woken. All ranks must pass the same value.
        """

    @abc.abstractmethod
    def listen(self) -> None:
        """Block until another rank starts an exchange, or wake() is called."""

    @abc.abstractmethod
    def wake(self) -> None:
        """End a listen() on another thread. It must not be called during an exchange."""

    @abc.abstractmethod
    def close(self) -> None: ...


class Transport(abc.ABC):
    """Collectives between a fixed group of ranks. See [Note: Transport contract]."""

    rank: int
    size: int
    fuse_below = FUSE_BELOW  # tensors with fewer bytes are copied into the fusion buffer and sent together
    fuse_bytes = 2**20  # the size of the fusion buffer, which should fit in the CPU cache
    has_fixed_order = False  # the bits of a sum do not depend on where an element lies in the tensor

    @abc.abstractmethod
    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        """Reduce and divide, with the same bits on every rank. `target` may be `source`."""

    def allreduce_each(self, tensors: Sequence[torch.Tensor], op: ReduceOp, divisor: float = 1) -> None:
        """Reduce tensors of one dtype in place. A transport that can launch them together overrides this."""
        for tensor in tensors:
            self.allreduce(tensor, tensor, op, divisor)

    @abc.abstractmethod
    def broadcast(self, data: torch.Tensor, root: int) -> None:
        """Overwrite `data` with that of rank `root`."""

    @abc.abstractmethod
    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        """Concatenate the sources in `target`. Rank r's source has `counts[r]` elements."""

    @abc.abstractmethod
    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        """Send `counts[a][b]` elements from rank a to rank b.

        A transport between hosts with more than two ranks may read only its own rank's row and column of `counts`.
        """

    def reducescatter(
        self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int], op: ReduceOp, divisor: float = 1
    ) -> None:
        """Reduce and divide, and give rank r its `counts[r]` elements. `target` must not overlap `source`."""
        parts = source.new_empty(self.size, counts[self.rank])
        self.alltoall(source, parts.view(-1), [counts] * self.size)
        combine(parts.unbind(), target, op, divisor)

    def start_allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> Work:
        self.allreduce(source, target, op, divisor)
        return COMPLETED

    def start_broadcast(self, data: torch.Tensor, root: int) -> Work:
        self.broadcast(data, root)
        return COMPLETED

    def start_allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> Work:
        self.allgather(source, target, counts)
        return COMPLETED

    def start_alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> Work:
        self.alltoall(source, target, counts)
        return COMPLETED

    @abc.abstractmethod
    def close(self) -> None: ...


def offsets(counts: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(counts)]


def as_bytes(flat: torch.Tensor) -> torch.Tensor:
    # as_strided is needed because a tensor of one element or none counts as contiguous with any stride.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def even_shares(total: int, size: int) -> list[int]:
    return [total // size + (rank < total % size) for rank in range(size)]
