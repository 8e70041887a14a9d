"""A quick start for a small allreduce that is like an earlier one, since checking and describing it cost the most."""

from __future__ import annotations

from ctypes import string_at
from typing import Any

import torch

from horovod._core.collectives import Allreduce, unpacking_area
from horovod._core.transport.arithmetic import combine
from horovod._core.transport.channels import Channels

_MOST_PRECEDENTS = 256


class Repeat(Allreduce):
    """To its peers it is an Allreduce like any other."""

    def __init__(self, precedent: _Precedent, source: torch.Tensor, target: torch.Tensor, name: str | None) -> None:
        self._precedent, self.spec, self.name, self.targets = precedent, precedent.spec, name, [target]
        self.detail = string_at(source.data_ptr(), precedent.nbytes)

    def execute(self, channels: Channels, details: dict[int, Any]) -> list[torch.Tensor]:
        precedent = self._precedent
        if len(details) < channels.size:  # some ranks have joined
            self.reduction = precedent.reduction
            return super().execute(channels, details)
        precedent.memory[:] = b"".join(map(details.__getitem__, precedent.ranks))
        combine(precedent.parts, self.targets[0], precedent.fold, precedent.divisor)
        return self.targets


class _Precedent:
    def __init__(self, channels: Channels, earlier: Allreduce) -> None:
        source, reduction = earlier.sources[0], earlier.reduction
        self.spec, self.nbytes, self.ranks = earlier.spec, source.nbytes, range(channels.size)
        self.reduction, self.fold, self.divisor = reduction, reduction.fold, reduction.divisor(channels.size)
        self.memory, self.parts = unpacking_area(id(channels), source.dtype, source.shape, channels.size)


def repeat(channels: Channels, tensor: Any, name: Any, op: Any, in_place: bool) -> Repeat | None:
    """The operation, if one with this op, dtype and shape has ridden along with its request before."""
    if type(tensor) is not torch.Tensor or not (name is None or type(name) is str):
        return None
    try:
        precedent = channels.precedents.get((op, tensor.dtype, tensor.shape))
        if precedent is None or not tensor.is_cpu or not tensor.is_contiguous():
            return None
    except (TypeError, RuntimeError):  # a bad op, or a sparse or nested tensor
        return None
    if tensor.requires_grad or tensor.is_neg() or tensor.is_inference() or not tensor.data_ptr():
        return None
    if not in_place and torch.is_inference_mode_enabled():
        return None
    return Repeat(precedent, tensor, tensor if in_place else torch.empty_like(tensor), name or None)


def remember(channels: Channels, operation: Allreduce, op: Any) -> None:
    if operation.detail is not None:
        if len(channels.precedents) >= _MOST_PRECEDENTS:
            channels.precedents.clear()
        source = operation.sources[0]
        channels.precedents[op, source.dtype, source.shape] = _Precedent(channels, operation)
