"""Ordering an operation on CUDA tensors against its caller's stream, with no wait on the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch


class SideStreams(dict[torch.device, Any]):
    """One process set's. On a stream that they shared, two sets could queue in different orders on two ranks."""

    def __missing__(self, device: torch.device) -> Any:
        return self.setdefault(device, torch.cuda.Stream(device, priority=-1))


class StreamOrder:
    """The operation runs on a side stream, after what the caller had queued and before what it queues on collecting."""

    def __init__(self, devices: Iterable[torch.device], tensors: Iterable[torch.Tensor] = ()) -> None:
        self._tensors = list(tensors)
        self._submitted = {device: torch.cuda.current_stream(device).record_event() for device in devices}
        self._finished: dict[torch.device, Any] = {}

    @contextlib.contextmanager
    def running(self, side: SideStreams) -> Iterator[None]:
        with contextlib.ExitStack() as streams:
            for device, submitted in self._submitted.items():
                # The device first, or leaving the stream would open a context on this thread's default, GPU 0.
                streams.enter_context(torch.cuda.device(device))
                side[device].wait_event(submitted)
                streams.enter_context(torch.cuda.stream(side[device]))
            for tensor in self._tensors:  # the caller may drop them without ever collecting
                tensor.record_stream(side[tensor.device])
            yield
            self._finished = {device: side[device].record_event() for device in self._submitted}

    def collect(self, result: Any) -> None:
        for device, finished in self._finished.items():
            torch.cuda.current_stream(device).wait_event(finished)
        for tensor in result if isinstance(result, list) else ():
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                for part in (tensor.indices(), tensor.values()) if tensor.is_sparse else (tensor,):
                    part.record_stream(torch.cuda.current_stream(tensor.device))


def order_for(tensors: Iterable[torch.Tensor | None]) -> StreamOrder | None:
    """The order for an operation on the gradients of these parameters, or None if none is on a GPU."""
    if not torch.cuda.is_initialized():
        return None
    devices = {tensor.device for tensor in tensors if tensor is not None and tensor.is_cuda}
    return StreamOrder(devices) if devices else None
