"""The rules that order a collective against the caller's CUDA streams, with no wait on the host.

[Note: Stream order]
A collective runs on its process set's side stream, so that it can overlap the caller's kernels. Three rules keep
that safe:

1. The side stream waits for every stream that wrote an input. Autograd accumulates each gradient on the stream of
   its forward pass, so one bucket can have several.
2. The stream that collects the result waits for the side stream.
3. The caching allocator must not reuse a tensor's memory while the side stream uses it. The tensors are held until
   they are collected. That is enough if the collecting stream is the only one that wrote them. In any other case
   they get `record_stream`, which costs an event for each tensor.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import cuda

from horovod import _torch_private
from horovod._errors import ArgumentError


def is_capturing() -> bool:
    """Whether this thread's stream is being captured into a CUDA graph."""
    return cuda.is_initialized() and cuda.is_current_stream_capturing()


def refuse_capture(what: str, fix: str) -> None:
    if is_capturing():
        raise ArgumentError(f"{what} cannot be captured in a CUDA graph. {fix}")


class SideStreams(dict[torch.device, Any]):
    """One process set's side stream on each device. Sets that shared one could queue in different orders."""

    def __missing__(self, device: torch.device) -> Any:
        return self.setdefault(device, cuda.Stream(device, priority=-1))


class WriterStreams:
    """The streams of one device on which a bucket's gradients were accumulated."""

    def __init__(self, device: torch.device) -> None:
        self._seen: set[tuple[int, int, int]] = set()
        self.clear = self._seen.clear
        current = iter(functools.partial(_torch_private.current_stream_data, device.index), None)
        # It is a hook on every gradient, so it is made of built-in functions, which run no Python frame. The hook's
        # argument becomes the default of next(), which is never used.
        self.add_current = functools.partial(next, map(self._seen.add, current))

    def __iter__(self) -> Iterator[Any]:
        for stream_id, index, device_type in list(self._seen):
            yield cuda.Stream(stream_id=stream_id, device_index=index, device_type=device_type)


class StreamOrder:
    """Applies [Note: Stream order] to one operation. Make it on the caller's thread, when the inputs are queued."""

    def __init__(self, writers: Iterable[Any], tensors: Iterable[torch.Tensor] = ()) -> None:
        self._finished: dict[Any, Any] = {}  # an event on each side stream
        self._tensors = list(tensors)
        self._written = {stream: stream.record_event() for stream in writers}
        self.is_captured = cuda.is_current_stream_capturing()

    @classmethod
    def after_current(cls, devices: Iterable[torch.device], tensors: Iterable[torch.Tensor] = ()) -> StreamOrder:
        return cls(map(cuda.current_stream, devices), tensors)

    @contextlib.contextmanager
    def running(self, side_streams: SideStreams) -> Iterator[None]:
        for writer, written in self._written.items():
            side_streams[writer.device].wait_event(written)
        sides = {side_streams[writer.device] for writer in self._written}
        with contextlib.ExitStack() as stack:
            for side in sides:
                # Without the device, leaving the stream would open a context on this thread's default, GPU 0.
                stack.enter_context(cuda.device(side.device))
                stack.enter_context(cuda.stream(side))
            try:
                yield
            finally:
                self._finished = {side: side.record_event() for side in sides}

    def has_finished(self) -> bool:
        """Whether the GPU has done the operation, so that any stream may read its result."""
        if self.is_captured:  # No event of a capture may be queried. The stream that is captured must wait instead.
            self.collect()
            return True
        return all(finished.query() for finished in self._finished.values())

    def collect(self, result: Any = None) -> None:
        """Make the current streams wait. `result` may be a list with tensors that the side stream allocated."""
        collectors = {side.device: cuda.current_stream(side.device) for side in self._finished}
        for side, finished in self._finished.items():
            collectors[side.device].wait_event(finished)
        held = set(map(id, self._tensors))
        if isinstance(result, list):
            for tensor in result:
                if isinstance(tensor, torch.Tensor) and tensor.device in collectors and id(tensor) not in held:
                    for part in (tensor.indices(), tensor.values()) if tensor.is_sparse else (tensor,):
                        part.record_stream(collectors[tensor.device])
        if set(self._written) != set(collectors.values()):
            self._record_side_streams()
        self._tensors = []

    def _record_side_streams(self) -> None:
        for side in self._finished:
            for tensor in self._tensors:
                if tensor.device == side.device:
                    tensor.record_stream(side)

    __del__ = _record_side_streams  # for a handle that is dropped without synchronize()


def order_for(list_tensors: Callable[[], Iterable[torch.Tensor | None]]) -> StreamOrder | None:
    """The order for an operation on the gradients of these parameters, or None if none is on a GPU."""
    if not cuda.is_initialized():
        return None
    devices = {tensor.device for tensor in list_tensors() if tensor is not None and tensor.is_cuda}
    return StreamOrder.after_current(devices) if devices else None


class HostCopy:
    """An asynchronous copy of a small tensor to the host, which can be read later without waiting for the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def values(self) -> list[Any] | None:
        """None until the copy has arrived."""
        return self._copy.tolist() if self._arrival is None or self._arrival.query() else None
