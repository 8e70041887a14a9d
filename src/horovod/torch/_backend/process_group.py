"""Registering the back end with PyTorch, and creating its process groups."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._core import ACCELERATOR, Group, torch_groups
from horovod._errors import HorovodInternalError
from horovod.torch._backend.collectives import Collectives
from horovod.torch._backend.futures import Future
from horovod.torch._backend.other_backends import NAME, create_other_backends
from horovod.torch._backend.routing import Routing
from horovod.torch._backend.work import CombinedWork, FinishedWork, Work

_DEVICES = ["cpu", ACCELERATOR]
# Before 2.7, destroy_process_group() does not shut down a group like ours. The comparison admits pre-releases.
IS_SUPPORTED = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 7)


class _GroupMethods(Collectives):
    def name(self) -> str:
        return NAME

    getBackendName = name

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Close the group, once this rank's asynchronous calls are done. destroy_process_group() calls this."""
        self._group.finish_pending()
        torch_groups.close_group(self._group)

    def abort(self) -> None:
        self._group.fail(HorovodInternalError("the process group was aborted"))
        torch_groups.close_group(self._group)


class RoundelProcessGroup(_GroupMethods, _torch_private.PythonProcessGroup):
    """A process group on the roundel back end.

    PyTorch's Python functions call its methods directly. C++ callers reach them through it, or through the back end of
    a device, which has the same methods.
    """

    def __init__(self, group: Group, rank: int, size: int, devices: Sequence[str] = _DEVICES) -> None:
        _torch_private.PythonProcessGroup.__init__(self, rank, size)
        self.attach(group)
        if devices and (backend := _torch_private.add_python_backend(self, _GroupMethods, devices)) is not None:
            backend.attach(group)


class MixedProcessGroup(Routing, RoundelProcessGroup):
    """A roundel group in which PyTorch's own back ends serve some devices, as NCCL does the GPUs."""

    def __init__(self, group: Group, plain_group: Any, is_one_name: bool) -> None:
        backends = _torch_private.backends_of(plain_group)
        super().__init__(group, plain_group.rank(), plain_group.size(), [] if "cpu" in backends else ["cpu"])
        self.bound_device_id = plain_group.bound_device_id
        for device, backend in backends.items():
            _torch_private.add_backend(self, device, backend)
        self.route(plain_group, is_one_name)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        super().set_timeout(timeout)
        self._plain.set_timeout(timeout)
        if self._nccl is not None:
            self._nccl.set_timeout(timeout.total_seconds())

    def shutdown(self) -> None:
        super().shutdown()
        for backend in self._unwatched:
            backend.shutdown()

    def abort(self) -> None:
        super().abort()
        for backend in self._unwatched:
            backend.abort()

    def split_group(self, ranks: list[int], timeout: datetime.timedelta | None = None, **options: Any) -> Any:
        """torch.distributed.split_group() calls this, as does a device mesh if the default group has a `device_id`."""
        devices = options.get("device_types")
        has_cpu = devices is None or any(device.type == "cpu" for device in devices)
        if devices is not None and self._serves_cpu:
            options["device_types"] = [device for device in devices if device.type != "cpu"]
        plain = self._plain.split_group(ranks, timeout=timeout, **options)
        if plain is None or not has_cpu:
            return plain
        plain.bound_device_id = self.bound_device_id
        title = f"process group {[self._group.ranks[rank] for rank in ranks]}"
        seconds = self._group.timeout if timeout is None else timeout.total_seconds()
        group = torch_groups.open_group(plain.get_group_store(), plain.rank(), plain.size(), False, title, seconds)
        child = MixedProcessGroup(group, plain, self._is_one_name)
        _torch_private.copy_names(plain, child)
        return child


_torch_private.never_trace(
    Collectives, Routing, _GroupMethods, MixedProcessGroup, Work, FinishedWork, CombinedWork, Future
)


def check_pytorch_version() -> None:
    if not IS_SUPPORTED:
        raise RuntimeError(
            f"The roundel back end of torch.distributed needs PyTorch 2.7 or later, and this is {torch.__version__}. "
            'Upgrade PyTorch, or call torch.distributed.init_process_group("gloo"). '
            "Horovod's own calls work on this release."
        )


def _create(options: Any, pg_options: Any = None) -> RoundelProcessGroup:
    check_pytorch_version()
    request = _torch_private.group_request()
    if isinstance(pg_options, Group):  # hvd.init_process_group() passes its group as PyTorch's `pg_options`.
        group, pg_options = pg_options, None
    else:
        group = _open(options)
    try:
        if group.failure is None:
            create_other_backends(group, request, options, pg_options)
    except BaseException:
        torch_groups.close_group(group)
        raise
    if _torch_private.backends_of(request.plain_group):
        return MixedProcessGroup(group, request.plain_group, set(request.backend_names.values()) == {NAME})
    return RoundelProcessGroup(group, options.group_rank, options.group_size)


def _open(options: Any) -> Group:
    members = list(options.global_ranks_in_group)  # It is empty for the default group.
    is_world = not members or members == list(range(dist.get_world_size()))
    title, seconds = f"process group {members}" if members else "", options.timeout.total_seconds()
    return torch_groups.open_group(options.store, options.group_rank, options.group_size, is_world, title, seconds)


def register() -> None:
    """Make the name known to PyTorch. `import horovod.torch` calls this, as does PyTorch through an entry point."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_DEVICES)
