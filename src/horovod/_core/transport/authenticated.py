"""Checking the pickles that cross a network.

[Note: Authenticated bytes]
Gloo and the direct connections do not sign what they carry, and loading a pickle runs code. So after a transfer of
pickles, each sender announces the SHA-256 of what it sent on the control channel, where every frame has an HMAC, and
each receiver compares it before the call returns. Shared memory and inline payloads need no check, and other tensors
get none.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from horovod._core.transport.arithmetic import ReduceOp
from horovod._core.transport.base import Transport
from horovod._errors import HorovodInternalError


def _digest(flat: torch.Tensor) -> bytes:
    if not flat.nbytes:  # An empty tensor may have no address.
        return b""
    array = (ctypes.c_char * 2**48).from_address(flat.data_ptr())
    return hashlib.sha256(memoryview(array).cast("B")[: flat.nbytes]).digest()


def _check(received: torch.Tensor, announced: bytes) -> None:
    if _digest(received) != announced:
        raise HorovodInternalError(
            f"{received.nbytes:,} bytes from another rank are not those that it sent, so they were not used. The "
            "network between the hosts is faulty, or somebody has changed its traffic. Check it, or choose another "
            "with --network-interface."
        )


class Authenticated(Transport):
    """A CPU transport whose copies are checked. `announce` gathers a value from each rank over the control channel."""

    def __init__(self, inner: Transport, announce: Callable[[Any], list[Any]]) -> None:
        self._inner, self._announce = inner, announce
        self.rank, self.size, self.has_fixed_order = inner.rank, inner.size, inner.has_fixed_order
        self.fuse_below, self.fuse_bytes = inner.fuse_below, inner.fuse_bytes

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        self._inner.broadcast(data, root)
        digests = self._announce(_digest(data) if self.rank == root else None)
        if self.rank != root:
            _check(data, digests[root])

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        self._inner.allgather(source, target, counts)
        for part, digest in zip(target.split(list(counts)), self._announce(_digest(source)), strict=True):
            _check(part, digest)

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        outgoing = source.split(list(counts[self.rank]))
        sent = {receiver: _digest(part) for receiver, part in enumerate(outgoing) if len(part)}
        self._inner.alltoall(source, target, counts)
        incoming = target.split([row[self.rank] for row in counts])
        for part, digests in zip(incoming, self._announce(sent), strict=True):
            _check(part, digests.get(self.rank, b""))

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> NoReturn:
        raise TypeError("pickles can be copied, but not reduced")

    def close(self) -> None:
        """The communicator owns the inner transport, and closes it."""
