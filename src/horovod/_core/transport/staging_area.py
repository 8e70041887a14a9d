"""The reused buffer through which small tensors travel together."""

from __future__ import annotations

import array
import contextlib
import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence

import torch

from horovod._torch_private import copy_each

MOST_TENSORS = 1024  # IOV_MAX

_libc = ctypes.CDLL(None)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COPIED_AS_THEY_ARE = {
    *_INTEGERS.values(),
    torch.uint8,
    torch.bool,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
}


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """The multi-tensor copy has no CUDA kernel for some dtypes, such as uint32 and float8. Those go as integers."""
    if (dtype := targets[0].dtype) not in _COPIED_AS_THEY_ARE and not dtype.is_complex:
        targets, sources = ([each.view(_INTEGERS[dtype.itemsize]) for each in side] for side in (targets, sources))
    copy_each(targets, sources)


class StagingArea:
    """On the CPU it is also a file in memory, so that one system call can fill or empty it.

    For small tensors that takes a third of the time of PyTorch's copies, which are dispatched one by one.
    """

    def __init__(self, device: torch.device, length: int) -> None:
        self.descriptor: int | None = None
        self.bytes = torch.empty(length, dtype=torch.uint8, device=device)
        with contextlib.suppress(AttributeError, OSError):  # PyTorch's copies still work
            if device.type == "cpu":
                self._back_with_file(length)

    def _back_with_file(self, length: int) -> None:
        for call in (_libc.preadv, _libc.pwritev):
            call.argtypes, call.restype = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_long], ctypes.c_long
        descriptor = os.memfd_create("roundel-staging")
        weakref.finalize(self, os.close, descriptor)
        os.posix_fallocate(descriptor, 0, length)
        self.bytes = torch.frombuffer(mmap.mmap(descriptor, length), dtype=torch.uint8)
        self.descriptor = descriptor


class Parcel:
    """Tensors of one dtype and these numbers of elements, end to end at the start of a staging area."""

    def __init__(self, area: StagingArea, dtype: torch.dtype, counts: Sequence[int]) -> None:
        self.flat = area.bytes.view(dtype)[: sum(counts)]
        self._area, self._counts = area, list(counts)
        self._spans = array.array("L", [field for count in counts for field in (0, count * dtype.itemsize)])  # iovecs
        self._is_aimed = False
        self._shapes: list[torch.Size] = []
        self._views: list[torch.Tensor] = []

    def pack(self, tensors: Sequence[torch.Tensor]) -> None:
        if not (self._is_aimed and self._copy_with(_libc.pwritev)):
            _copy(self._views_like(tensors), tensors)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> None:
        if not (self._is_aimed and self._copy_with(_libc.preadv)):
            _copy(tensors, self._views_like(tensors))

    def _views_like(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            with torch.inference_mode(False):
                self._views = list(map(torch.Tensor.view, self.flat.split(self._counts), shapes))
            self._shapes = shapes
        return self._views

    def aim_at(self, tensors: Sequence[torch.Tensor]) -> None:
        """Name the tensors of the pack() or unpack() that follows."""
        self._is_aimed = (
            self._area.descriptor is not None
            and not self.flat.is_complex()  # conjugation and negation can be lazy
            and all(map(torch.Tensor.is_contiguous, tensors))
            and not any(map(torch.Tensor.is_neg, tensors))
        )
        if self._is_aimed:
            self._spans[::2] = array.array("L", map(torch.Tensor.data_ptr, tensors))

    def _copy_with(self, call: ctypes._NamedFuncPointer) -> bool:
        return bool(call(self._area.descriptor, self._spans.buffer_info()[0], len(self._counts), 0) == self.flat.nbytes)
