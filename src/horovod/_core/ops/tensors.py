"""Checking a caller's tensors, and describing them to other ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from horovod._errors import ArgumentError, TensorTypeError

Form = tuple[str, str, tuple[int, ...]]  # dtype, kind of device, shape

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if "qint" not in name and "quint" not in name}
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def usable(tensor: Any, what: str, in_place: bool = False) -> torch.Tensor:
    """Return an alias of `tensor` that any thread may read and write, outside autograd."""
    if type(tensor) not in _ORDINARY or tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        _refuse_unless_dense(tensor, what)
    if tensor.is_nested or tensor.dtype not in _DTYPE_NAMES:
        raise TensorTypeError(f"{what} got a {'nested' if tensor.is_nested else 'quantized'} tensor; pass a plain one.")
    if not tensor.data_ptr() and tensor.numel():
        if in_place or not tensor.untyped_storage().nbytes():
            raise TensorTypeError(f"{what} got a tensor that holds no memory. If it is a gradient, pass its clone().")
        tensor = tensor.clone()  # autograd's shorthand for zeros
    if tensor.is_inference():
        with torch.inference_mode(False):
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return tensor.detach() if tensor.requires_grad else tensor


def _refuse_unless_dense(tensor: Any, what: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TensorTypeError(
            f"{what} needs a torch.Tensor, not {type(tensor).__name__}. Convert it with torch.as_tensor(), "
            "or use broadcast_object() or allgather_object()."
        )
    if tensor.layout is not torch.strided:
        raise TensorTypeError(
            f"{what} needs a dense tensor, and got layout {tensor.layout}. "
            "Call to_dense() on it, or use sparse_allreduce_async()."
        )
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TensorTypeError(f"{what} got a tensor on device '{tensor.device}'. Move it to the CPU or a CUDA device.")
    if torch.nn.parameter.is_lazy(tensor):
        raise TensorTypeError(f"{what} got a lazy parameter. Run one batch through the model first.")
    if tensor.numel() and not tensor.data_ptr():
        raise TensorTypeError(f"{what} got a {type(tensor).__name__}, which holds no memory; pass a plain tensor.")


def sources_of(tensors: Sequence[Any], what: str, in_place: bool) -> list[torch.Tensor]:
    sources = [usable(tensor, what, in_place) for tensor in tensors]
    if len(sources) != 1 and len({source.device for source in sources}) != 1:
        devices = " and ".join(sorted({str(source.device) for source in sources})) or "an empty list"
        raise ArgumentError(f"{what} needs one or more tensors, all on one device, and got {devices}.")
    return sources


def targets_for(sources: list[torch.Tensor], in_place: bool, what: str) -> list[torch.Tensor]:
    if in_place:
        for source in sources:
            if not source.is_contiguous() and overlaps_itself(source):
                raise ArgumentError(f"{what} cannot write into an expanded tensor. Pass its clone().")
        return sources
    if torch.is_inference_mode_enabled():  # another thread may have to fill them
        with torch.inference_mode(False):
            return targets_for(sources, in_place, what)
    return [torch.empty_like(source) for source in sources]


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


def form_of(tensor: torch.Tensor) -> Form:
    return _DTYPE_NAMES[tensor.dtype], "cpu" if tensor.is_cpu else "cuda", (*tensor.shape,)


def form_facts(forms: Sequence[Form], labels: Sequence[str] = (), shape_label: str = "shape") -> dict[str, str]:
    facts = {"the number of tensors": str(len(forms))}
    for at, (dtype, device, shape) in enumerate(forms):
        whose = f" of {labels[at]!r}" if labels else f" of tensor {at}" if len(forms) > 1 else ""
        facts |= {
            f"the {shape_label}{whose}": str(list(shape)),
            f"the dtype{whose}": dtype,
            f"the device{whose}": device,
        }
    return facts
