"""CPU tensors on the memory of CUDA tensors, which is host memory here."""

from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """An operator's arguments or results, with each tensor replaced."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


def extent(tensor: torch.Tensor) -> int:
    """The number of elements from the tensor's first to its last, gaps included."""
    if tensor.numel() == 0 or tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """What a CPU kernel gets in place of this tensor.

    The alias does not keep the memory alive. As on a GPU, a tensor that is freed too early gets overwritten.
    A CPU tensor is copied, since a real kernel takes its value at the launch.
    """
    if not tensor.is_cuda:
        return tensor.clone()
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def zeros_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Like `on_host`, but with zeros in memory of its own in place of a CUDA tensor's values."""
    if not tensor.is_cuda:
        return tensor.clone()
    return torch.zeros(extent(tensor), dtype=tensor.dtype, device=CPU).as_strided(tensor.shape, tensor.stride())
