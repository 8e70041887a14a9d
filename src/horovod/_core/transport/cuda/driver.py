"""The calls of the CUDA driver that PyTorch does not expose in every supported release."""

from __future__ import annotations

import ctypes
import functools
import os
import socket
import uuid

import torch

_RELAXED_CAPTURE_MODE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@functools.cache
def _driver() -> ctypes.CDLL | None:
    return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None


def gpu_identity(index: int) -> str:
    """A name that two processes share only if they use the same GPU, whatever CUDA_VISIBLE_DEVICES says.

    It asks the driver, because asking PyTorch would initialize CUDA in a job that may never use it.
    """
    handle, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    driver = _driver()
    has_handle = driver and not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(handle), index))
    if driver and has_handle and not driver.cuDeviceGetUuid_v2(found, handle):
        return str(uuid.UUID(bytes=found.raw))
    visible = [value for name, value in sorted(os.environ.items()) if name.endswith("_VISIBLE_DEVICES")]
    return f"{socket.gethostname()}/{visible}/{index}"


def allow_queries_during_capture() -> bool:
    """Let this thread query events while another captures a CUDA graph, which would otherwise spoil the capture."""
    driver, mode = _driver(), ctypes.c_int(_RELAXED_CAPTURE_MODE)
    return driver is not None and driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
