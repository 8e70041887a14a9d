"""Collectives on small tensors that have already travelled, with their requests."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import memmove, string_at

import torch

from horovod._core.transport.base import Mover
from horovod._core.transport.fusion import flatten, is_plain_memory


def payload_of(tensor: torch.Tensor) -> bytes:
    plain = tensor if is_plain_memory(tensor) else flatten(tensor)
    return string_at(plain.data_ptr(), plain.nbytes)


class Carried(Mover):
    """Holds every rank's source, so it reads no tensor and sends nothing."""

    def __init__(self, rank: int, payloads: Sequence[bytes]) -> None:
        self.rank, self.size, self._payloads = rank, len(payloads), payloads

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        if self.rank != root:
            _fill(data, self._payloads[root])

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        _fill(target, b"".join(self._payloads))

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        parts, item = [], target.itemsize
        for payload, row in zip(self._payloads, counts, strict=True):
            start = sum(row[: self.rank]) * item
            parts.append(payload[start : start + row[self.rank] * item])
        _fill(target, b"".join(parts))


def _fill(target: torch.Tensor, data: bytes) -> None:
    assert target.nbytes == len(data)
    memmove(target.data_ptr(), data, len(data))
