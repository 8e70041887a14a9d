"""Ways to shrink a tensor before it is sent."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from horovod._errors import ArgumentError
from horovod.torch._compressors import ErrorFeedback, Int4, Int8, PowerSGD

__all__ = [
    "BF16Compressor",
    "Compression",
    "Compressor",
    "FP16Compressor",
    "Int4",
    "Int8",
    "NoneCompressor",
    "PowerSGD",
]


class Compressor:
    """Subclass this, or provide the same two methods. Compressed tensors are added element by element."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return the tensor to send, and a context that is passed to decompress()."""
        raise NotImplementedError

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        """Turn the reduced tensor back into one like the original."""
        raise NotImplementedError


class NoneCompressor(Compressor):
    """Sends tensors as they are."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor


class FP16Compressor(Compressor):
    """Sends floating-point tensors as float16."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return _narrowed(tensor, torch.float16), tensor.dtype

    @staticmethod
    def decompress(tensor: torch.Tensor, ctx: Any) -> torch.Tensor:
        return tensor.to(ctx)


class BF16Compressor(Compressor):
    """Sends floating-point tensors as bfloat16, which has float32's range and less precision than float16."""

    @staticmethod
    def compress(tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        return _narrowed(tensor, torch.bfloat16), tensor.dtype

    decompress = staticmethod(FP16Compressor.decompress)


def _narrowed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.itemsize > dtype.itemsize else tensor


class Compression:
    """The values for a `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
    int8 = Int8
    int4 = Int4
    powersgd = PowerSGD


def _check(compression: Any) -> None:
    if compression in (Int8, Int4, PowerSGD):
        name = compression.__name__.lower()
        raise ArgumentError(f"Compression.{name} needs a call, as in compression=hvd.Compression.{name}().")
    if isinstance(compression, ErrorFeedback):
        raise ArgumentError(
            f"Compression.{compression!r} remembers each parameter's gradients, so it serves only a "
            "DistributedOptimizer that averages or sums them. Use Compression.fp16 or Compression.bf16 here."
        )
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise ArgumentError(
            f"compression must be one of hvd.Compression's, or have compress() and decompress(); got {compression!r}."
        )


def _while_compressed(
    compression: Any,
    tensors: Iterable[torch.Tensor],
    collective: Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]],
) -> list[torch.Tensor]:
    if compression is NoneCompressor:
        return list(collective(list(tensors)))
    _check(compression)
    packed = [compression.compress(tensor) for tensor in tensors]
    results = collective([tensor for tensor, _ in packed])
    return [compression.decompress(result, context) for result, (_, context) in zip(results, packed, strict=True)]
