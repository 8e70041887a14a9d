"""Sending each call of a group to the back end of its tensors' device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._core import ACCELERATOR
from horovod.torch._backend.collectives import Collectives
from horovod.torch._backend.nccl_calls import NcclCalls

# The methods of a group that take tensors, under the name by which a script knows them. Releases of PyTorch have
# different ones of each list.
_COLLECTIVES = {
    "all_gather": ["allgather", "allgather_coalesced"],
    "all_gather_into_tensor": [
        _torch_private.FLAT_ALLGATHER,
        "all_gather_single",
        "all_gather_single_coalesced",
        "allgather_into_tensor_coalesced",
    ],
    "all_reduce": ["allreduce", "allreduce_coalesced"],
    "all_to_all": ["alltoall"],
    "all_to_all_single": ["all_to_all_single", "alltoall_base"],
    "broadcast": ["broadcast"],
    "gather": ["gather", "gather_single"],
    "reduce": ["reduce"],
    "reduce_scatter": ["reduce_scatter"],
    "reduce_scatter_tensor": [
        _torch_private.FLAT_REDUCESCATTER,
        "reduce_scatter_single",
        "reduce_scatter_single_coalesced",
        "reduce_scatter_tensor_coalesced",
    ],
    "scatter": ["scatter"],
}


class Routing(Collectives):
    """The methods of a group in which PyTorch's own back ends serve some devices."""

    def route(self, plain_group: Any, is_one_name: bool) -> None:
        """`plain_group` is a ProcessGroup with those back ends. `is_one_name` is true for a plain "roundel" group."""
        backends = _torch_private.backends_of(plain_group)
        self._plain, self._is_one_name, self._serves_cpu = plain_group, is_one_name, "cpu" not in backends
        has_nccl = ACCELERATOR in backends and backends[ACCELERATOR].name() == "nccl"
        self._nccl = NcclCalls(self._group, backends[ACCELERATOR]) if has_nccl else None
        self._unwatched = [backend for device, backend in backends.items() if not (has_nccl and device == ACCELERATOR)]

    def _is_ours(self, tensor: Any) -> bool:
        return tensor is None or (tensor.is_cpu and self._serves_cpu)

    def _pass_on(self, method: str, what: str, tensor: Any, peer: int | None, args: Any, kwargs: Any) -> Any:
        call = getattr(self._plain, method)
        if self._nccl is None or tensor.is_cpu:
            return call(*args, **kwargs)
        return self._nccl.launch(what, tensor.get_device(), peer, call, args, kwargs, 1, tensor.nbytes)

    def send(self, tensors: Any, dst: int, tag: int = 0) -> Any:
        if self._is_ours(tensor := _first_tensor(tensors)):
            return super().send(tensors, dst, tag)
        return self._pass_on("send", f"send to rank {self._group.ranks[dst]}", tensor, dst, (tensors, dst, tag), {})

    def recv(self, tensors: Any, src: int, tag: int = 0) -> Any:
        if self._is_ours(tensor := _first_tensor(tensors)):
            return super().recv(tensors, src, tag)
        return self._pass_on("recv", f"recv from rank {self._group.ranks[src]}", tensor, src, (tensors, src, tag), {})

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Any:
        if self._is_ours(_first_tensor(tensors)):
            return super().recv_anysource(tensors, tag)
        return self._plain.recv_anysource(tensors, tag)

    recvAnysource = recv_anysource

    def barrier(self, opts: Any = None, timeout: Any = None) -> Any:
        """A script that has changed "nccl" to "roundel" relies on a barrier to wait for the GPUs too."""
        options = opts if isinstance(opts, dist.BarrierOptions) else dist.BarrierOptions()
        if options is not opts and (limit := timeout or opts):
            options.timeout = limit
        device = options.device or torch.device("cpu")
        gpu = device.index if device.type == ACCELERATOR else None
        if gpu is None and self._nccl is not None and self._is_one_name:
            gpu = self._nccl.collective_gpu  # All members agree on whether there has been one.
        if gpu is not None and self._nccl is not None:
            options.device, options.device_ids = torch.device(ACCELERATOR, gpu), [gpu]
            return self._nccl.launch("barrier", gpu, None, self._plain.barrier, (options,), {})
        if self._serves_cpu and device.type == "cpu":
            return super().barrier(options)
        return self._plain.barrier(options)

    def start_coalescing(self, device: Any = None) -> None:
        device = _as_device(device)
        if device.type == "cpu" and self._serves_cpu:
            super().start_coalescing()
            return
        _torch_private.start_coalescing(self._plain, device)
        if self._nccl is not None and device.type == ACCELERATOR:
            self._nccl.start_coalescing()

    def end_coalescing(self, device: Any = None) -> Any:
        device, end = _as_device(device), functools.partial(_torch_private.end_coalescing, self._plain)
        if device.type == "cpu" and self._serves_cpu:
            return super().end_coalescing()
        return self._nccl.end_coalescing(device, end) if self._nccl and device.type == ACCELERATOR else end(device)


def _as_device(device: Any) -> torch.device:
    """Python passes a device, and C++ passes its type as an enum."""
    return device if isinstance(device, torch.device) else torch.device(getattr(device, "name", "cpu").lower())


def _first_tensor(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, (list, tuple)):
            value = _first_tensor(value)
        if isinstance(value, torch.Tensor):
            return value
    return None


def _routed(method: str, what: str) -> Callable[..., Any]:
    ours = getattr(Collectives, method)

    def call(self: Routing, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        tensor = first[0] if type(first) is list and first else first
        if type(tensor) is not torch.Tensor:  # The usual call needs no search.
            tensor = _first_tensor((*args, *kwargs.values()))
        if tensor is not None and not tensor.is_cpu and self._nccl is not None:  # This saves two calls before a launch.
            plain = getattr(self._plain, method)
            return self._nccl.launch(what, tensor.get_device(), None, plain, args, kwargs, 1, tensor.nbytes)
        if self._is_ours(tensor):
            return ours(self, *args, **kwargs)
        return self._pass_on(method, what, tensor, None, args, kwargs)

    return call


for _what, _methods in _COLLECTIVES.items():
    for _method in filter(vars(dist.ProcessGroup).__contains__, _methods):
        setattr(Routing, _method, _routed(_method, _what))
