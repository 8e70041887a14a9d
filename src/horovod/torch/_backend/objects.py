"""Recognizing torch.distributed's calls on Python objects. See [Note: Authenticated bytes].

They reach a back end as calls on plain tensors, first of the lengths and then of the pickles. Only the caller tells
them from others, which must not pay for the check.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.distributed as dist

_CALLS = (
    "all_gather_object", "broadcast_object_list", "gather_object", "recv_object_list", "scatter_object_list",
    "send_object_list",
)  # fmt: skip
_CODES = {id(inspect.unwrap(getattr(dist, name)).__code__) for name in _CALLS}
_DTYPES = (torch.int64, torch.uint8)


def is_part_of_object_call(tensor: Any) -> bool:
    """Whether this thread passes `tensor` from inside one of those calls."""
    if getattr(tensor, "dtype", None) not in _DTYPES:
        return False
    frame = inspect.currentframe()
    while frame is not None and id(frame.f_code) not in _CODES:
        frame = frame.f_back
    return frame is not None
