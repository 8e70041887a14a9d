"""Compression.int8() and Compression.int4(). See [Note: Quantized sums]."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from horovod._core import Communicator, HostLevels, Reduction
from horovod._errors import ArgumentError
from horovod._torch_private import copy_each, foreach_add
from horovod.torch._compressors.blocks import BlockFormat
from horovod.torch._compressors.error_feedback import ErrorFeedback, Parameter
from horovod.torch._compressors.exchange import sum_quantized

_STATE_DICT_VERSION = 1


class _Bucket(NamedTuple):
    """The remainders of some parameters, end to end, and padded to whole units."""

    flat: torch.Tensor
    views: list[torch.Tensor]
    key: tuple[Any, ...]


class _Quantized(ErrorFeedback):
    _blocks: ClassVar[BlockFormat]

    def __init__(self) -> None:
        super().__init__()
        # Each parameter's bucket, and its place there. A bucket is freed when its last parameter has left it.
        self._places: weakref.WeakKeyDictionary[Parameter, tuple[_Bucket, int]] = weakref.WeakKeyDictionary()
        self._loaded: dict[str, torch.Tensor] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}()"

    def ddp_hook(self, process_group: Any = None) -> tuple[Any, Callable[..., Any]]:
        """Return the arguments of DDP's register_comm_hook(). Every rank of the model's group must call it."""
        from horovod.torch._compressors.ddp import QuantizedHook

        return QuantizedHook(self, process_group), QuantizedHook.reduce

    def _reduce_bucket(
        self,
        communicator: Communicator,
        reduction: Reduction,
        parameters: Sequence[Parameter],
        gradients: Sequence[torch.Tensor],
        is_joined: bool,
        is_first: bool,
    ) -> None:
        if len(communicator.hosts) == 1 or not all(map(torch.is_floating_point, gradients)):
            reduction.allreduce(communicator, gradients, gradients)
        else:
            factor = 1 / reduction.divisor(communicator.size)
            self._sum(communicator.host_levels(gradients[0].device), parameters, gradients, factor)

    def _sum(
        self, levels: HostLevels, parameters: Sequence[Parameter], gradients: Sequence[torch.Tensor], factor: float
    ) -> None:
        bucket = self._bucket_for(parameters, gradients)
        foreach_add(bucket.views, gradients)
        result, is_overflow = sum_quantized(levels, self._blocks, bucket.flat, factor)
        self._note_overflow(is_overflow)
        copy_each(gradients, _views_like(result, gradients))

    def _bucket_for(self, parameters: Sequence[Parameter], gradients: Sequence[torch.Tensor]) -> _Bucket:
        key = gradients[0].device, tuple(map(id, parameters)), tuple(map(torch.Tensor.size, gradients))
        places = list(map(self._places.get, parameters))
        first = places[0]
        if first is not None and first[0].key == key and all(place and place[0] is first[0] for place in places):
            return first[0]
        length = sum(map(torch.Tensor.numel, gradients))
        flat = gradients[0].new_zeros(length + -length % self._blocks.unit_length, dtype=torch.float32)
        bucket = _Bucket(flat, _views_like(flat, gradients), key)
        for index, (parameter, place, view) in enumerate(zip(parameters, places, bucket.views, strict=True)):
            earlier = place[0].views[place[1]] if place else self._loaded.pop(parameter.name, None)
            if earlier is not None and earlier.shape == view.shape:
                view.copy_(earlier)
            self._places[parameter] = bucket, index
        return bucket

    def _remainders(self) -> Iterable[torch.Tensor]:
        return {id(bucket): bucket.flat for bucket, _ in self._places.values()}.values()

    def _export(self) -> dict[str, Any]:
        present = {parameter.name: bucket.views[index] for parameter, (bucket, index) in self._places.items()}
        return {"version": _STATE_DICT_VERSION, "remainders": self._loaded | present}

    def _import(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_DICT_VERSION:
            raise ArgumentError(f"Compression.{self!r} needs the state_dict() of one like it, from this Roundel.")
        self._loaded = {name: remainder.clone() for name, remainder in state["remainders"].items()}
        self._places = weakref.WeakKeyDictionary()


class Int8(_Quantized):
    """Sends gradients between hosts as 8-bit integers, with one scale for each 256, and sends what it lost later."""

    __module__ = "horovod.torch.compression"
    _blocks = BlockFormat(8, 256)


class Int4(_Quantized):
    """Sends gradients between hosts as 4-bit integers, with one scale for each 64, and sends what it lost later."""

    __module__ = "horovod.torch.compression"
    _blocks = BlockFormat(4, 64)


def _views_like(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    counts = list(map(torch.Tensor.numel, tensors))
    return list(map(torch.Tensor.view_as, flat[: sum(counts)].split(counts), tensors))
