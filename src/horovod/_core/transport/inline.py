"""Collectives on small CPU tensors whose bytes have already arrived with the requests.

[Note: Inline payloads]
A negotiation cycle sends a message from every rank to every rank. A small tensor's bytes are put into that message,
so its collective needs no second exchange: each rank computes its result from the payloads that it received. The
path can change the bits of a sum. Where it would, only the size decides it, and never the timing: ranks whose tensors
were not ready for their requests exchange the payloads afterwards.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Sequence
from ctypes import memmove, string_at
from typing import Any

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine
from horovod._core.transport.base import Transport
from horovod._core.transport.fusion import flatten, is_plain_memory

_SUM = ReduceOp.Sum
_SCALARS: dict[torch.dtype, tuple[Any, Any]] = {
    torch.float32: ("f", ctypes.c_float),
    torch.float64: ("d", ctypes.c_double),
}


class InlineTransport(Transport):
    """Makes a rank's payload before a cycle, and runs a collective on all payloads after it. It sends nothing."""

    def __init__(self, rank: int, size: int, most_bytes: int) -> None:
        """`most_bytes` is the size of an allreduce's longest payload."""
        self.rank, self.size = rank, size
        self._payloads: Sequence[bytes] = ()
        self._scratch = bytearray(size * most_bytes)
        self._views = functools.lru_cache(maxsize=256)(functools.partial(_views_of, self._scratch))

    def payload_of(self, tensor: torch.Tensor, start: int = 0, stop: int = 0) -> bytes:
        """Return a CPU tensor's bytes, without those from `start` to `stop`."""
        plain = tensor if is_plain_memory(tensor) else flatten(tensor)
        address = plain.data_ptr()
        rest = string_at(address + stop, plain.nbytes - stop)
        return string_at(address, start) + rest if start else rest

    def holding(self, payloads: Sequence[bytes]) -> InlineTransport:
        """Use these payloads, which are in rank order, for the next collective."""
        self._payloads = payloads
        return self

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        """`target` may have any shape and layout. A rank that is in join() has sent no payload, and is left out."""
        joined, dtype = b"".join(self._payloads), target.dtype
        if len(self._payloads[0]) <= 8 and op == _SUM and dtype in _SCALARS and target.numel() == 1:
            # Python adds single floats, such as metrics, in double precision. With PyTorch's addition, a 4-byte
            # allreduce between two ranks of one host takes about 1.4 times as long. sum() is avoided because its
            # rounding depends on the version of Python.
            code, c_type = _SCALARS[dtype]
            result = functools.reduce(operator.add, memoryview(joined).cast(code)) / divisor
            c_type.from_address(target.data_ptr()).value = -result if target.is_neg() else result
        else:
            self._scratch[: len(joined)] = joined
            combine(self._views(dtype, target.shape, len(self._payloads)), target, op, divisor)

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        if self.rank != root:
            _fill(data, self._payloads[root])

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        _fill(target, b"".join(self._payloads))

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        """A payload leaves out the part that its sender keeps, so the offsets after that part are smaller."""
        me, item, writing = self.rank, target.itemsize, target.data_ptr()
        assert source.numel() == sum(counts[me]) and target.numel() == sum(row[me] for row in counts)
        for sender, row in enumerate(counts):
            start, length = sum(row[:me]) * item, row[me] * item
            if sender == me:
                memmove(writing, source.data_ptr() + start, length)
            else:
                start -= row[sender] * item if sender < me else 0
                part = self._payloads[sender][start : start + length]
                assert len(part) == length
                memmove(writing, part, length)
            writing += length

    def close(self) -> None:
        """There is no connection to close."""


def _views_of(scratch: bytearray, dtype: torch.dtype, shape: torch.Size, count: int) -> Sequence[torch.Tensor]:
    with torch.inference_mode(False):
        return torch.frombuffer(scratch, dtype=dtype, count=count * shape.numel()).view(count, *shape).unbind()


def _fill(target: torch.Tensor, data: bytes) -> None:
    assert target.nbytes == len(data)
    memmove(target.data_ptr(), data, len(data))
