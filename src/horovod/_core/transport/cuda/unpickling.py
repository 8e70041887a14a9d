"""Unpickling another rank's objects, whose CUDA tensors name that rank's GPU."""

from __future__ import annotations

import io
from typing import Any

import torch

from horovod import _torch_private
from horovod._core.transport.own_classes import OwnClassesUnpickler


def own_gpu() -> torch.device:
    """Return the GPU on which this process works, or the CPU if it has none.

    That is the current device, unless the script has only ever used another, without calling set_device().
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    current = torch.cuda.current_device()
    used = [index for index in range(torch.cuda.device_count()) if _torch_private.has_cuda_context(index)]
    return torch.device("cuda", current if current in used or not used else used[0])


def _place(storage: Any, location: str) -> Any:
    return storage.to(device=own_gpu()) if location.startswith("cuda") else None  # None keeps PyTorch's choice.


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location=_place, weights_only=False)


class OwnGpuUnpickler(OwnClassesUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _load_storage if (module, name) == _torch_private.STORAGE_LOADER else super().find_class(module, name)


def unpickle_on_own_gpu(data: bytes | bytearray) -> Any:
    """Like pickle.loads(), but every CUDA tensor lands on own_gpu()."""
    return OwnGpuUnpickler(io.BytesIO(data)).load()
