"""Two calls of the CUDA driver that PyTorch does not expose in every supported release."""

from __future__ import annotations

import ctypes
import functools
import socket
import uuid

import torch

_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def _driver() -> ctypes.CDLL | None:
    return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None


def gpu_identity(device: torch.device) -> str:
    """A name that two processes share only if they use the same GPU, whatever CUDA_VISIBLE_DEVICES says."""
    if (known := getattr(torch.cuda.get_device_properties(device), "uuid", None)) is not None:  # since PyTorch 2.5
        return str(known)
    handle, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    driver = _driver()
    if not driver or driver.cuDeviceGet(ctypes.byref(handle), device.index) or driver.cuDeviceGetUuid_v2(found, handle):
        return f"{socket.gethostname()}/{device}"
    return str(uuid.UUID(bytes=found.raw))


def allow_queries_during_capture() -> bool:
    """Let this thread query events while another captures a CUDA graph, which would otherwise spoil the capture."""
    driver, mode = _driver(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    return driver is not None and driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
