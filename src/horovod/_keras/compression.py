"""Compressing tensors before they are sent."""

from __future__ import annotations

from typing import Any

from horovod._keras.backends import backend_of


class Compressor:
    """What a compressor provides. The ranks' compressed tensors are reduced as they are."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Return the tensor to send, and whatever decompress() needs to know."""
        raise NotImplementedError("A compressor must define compress(tensor).")

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        raise NotImplementedError("A compressor must define decompress(tensor, ctx).")


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class FP16Compressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        backend = backend_of(tensor)
        return backend.cast(tensor, "float16") if backend.is_floating(tensor) else tensor, tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return backend_of(tensor).cast(tensor, ctx)


class Compression:
    """`none` sends tensors as they are, and `fp16` sends floating-point ones in 16 bits."""

    none = NoneCompressor
    fp16 = FP16Compressor
