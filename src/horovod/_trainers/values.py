"""Keeping values as they were at the end of a step, cheaply enough to do it at every step."""

from __future__ import annotations

import collections
import copy
import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch

SMALL = 2**14  # A tensor with no more elements than this is copied at every step.
_SAMPLED = 16  # elements of each tensor


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor whose values are all in this process."""
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not is_plain(value):
            return NotImplemented
        return _tensor_from, (as_bytes(value).cpu().numpy().tobytes(), value.dtype, tuple(value.shape))


def _tensor_from(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)


def pack(value: Any) -> bytes:
    """Equal values give equal bytes. These go only to the job's own ranks, and never to a file."""
    packer = _Packer(file := io.BytesIO())
    packer.fast = True  # Otherwise the bytes would depend on which equal objects are the same object.
    packer.dump(value)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    """Tensors come back on the CPU."""
    return pickle.loads(data)


def frozen(value: Any, large: list[torch.Tensor]) -> Any:
    """Copy the containers and the small tensors. Larger tensors are added to `large`, for a Sample to watch."""
    if isinstance(value, torch.Tensor):
        if value.numel() <= SMALL:
            return value.detach().clone()
        large.append(value)
        return value
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = frozen(item, large)
        return copied
    if type(value) in (list, tuple):
        return type(value)([frozen(item, large) for item in value])
    return copy.copy(value) if isinstance(value, set | collections.deque) else value


def spread_over(tensor: torch.Tensor, most: int) -> torch.Tensor:
    """A view of up to `most` elements, from all over the tensor's memory."""
    span = tensor.numel()
    if span and not tensor.is_contiguous():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    count = min(most, span)
    return tensor.as_strided((count,), (span // max(count, 1),))


class Sample:
    """A few elements of tensors that are too large to copy, which show later whether a hook has rewritten them."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if is_plain(tensor)]
        self._values = self._take()

    @torch.no_grad()
    def _take(self) -> list[torch.Tensor]:
        groups = collections.defaultdict(list)
        for tensor in self._tensors:
            groups[tensor.device, tensor.dtype].append(spread_over(tensor, _SAMPLED))
        return [torch.cat(group) for group in groups.values()]

    def has_changed(self) -> bool:
        return pack(self._take()) != pack(self._values)
