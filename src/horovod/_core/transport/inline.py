"""Collectives on small tensors that have already travelled, with their requests."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import memmove, string_at

import torch

from horovod._core.transport.base import Mover
from horovod._core.transport.fusion import flatten, is_plain_memory


def payload_of(tensor: torch.Tensor, start: int = 0, stop: int = 0) -> bytes:
    """A tensor's bytes, without those from `start` to `stop`."""
    plain = tensor if is_plain_memory(tensor) else flatten(tensor)
    address = plain.data_ptr()
    rest = string_at(address + stop, plain.nbytes - stop)
    return string_at(address, start) + rest if start else rest


class Carried(Mover):
    """Holds every rank's payload, so it sends nothing."""

    def __init__(self, rank: int, payloads: Sequence[bytes]) -> None:
        self.rank, self.size, self._payloads = rank, len(payloads), payloads

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        if self.rank != root:
            _fill(data, self._payloads[root])

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        _fill(target, b"".join(self._payloads))

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        """Each payload lacks its sender's own part."""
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


def _fill(target: torch.Tensor, data: bytes) -> None:
    assert target.nbytes == len(data)
    memmove(target.data_ptr(), data, len(data))
