"""Registering the back end with PyTorch, and creating its process groups."""

from __future__ import annotations

import datetime
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._core import Group, torch_groups
from horovod.torch._backend.collectives import Collectives

NAME = "roundel"
_DEVICES = ["cpu", "cuda"]
# Before 2.7, destroy_process_group() does not shut down a group like ours. The comparison admits pre-releases.
IS_SUPPORTED = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 7)


class _GroupMethods(Collectives):
    def getBackendName(self) -> str:
        return NAME

    def name(self) -> str:
        return NAME

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._group.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        """Close the group, once this rank's asynchronous calls are done. destroy_process_group() calls this."""
        self._group.finish_pending()
        self.abort()

    def abort(self) -> None:
        torch_groups.close_group(self._group)


class RoundelProcessGroup(_GroupMethods, _torch_private.PythonProcessGroup):
    """A process group on the roundel back end.

    PyTorch's Python functions call its methods directly. C++ callers reach them through it, or through the back end of
    a device, which has the same methods.
    """

    def __init__(self, group: Group, rank: int, size: int) -> None:
        _torch_private.PythonProcessGroup.__init__(self, rank, size)
        self.attach(group)
        if (backend := _torch_private.add_python_backend(self, _GroupMethods, _DEVICES)) is not None:
            backend.attach(group)


def check_pytorch_version() -> None:
    if not IS_SUPPORTED:
        raise RuntimeError(
            f"The roundel back end of torch.distributed needs PyTorch 2.7 or later, and this is {torch.__version__}. "
            'Upgrade PyTorch, or call torch.distributed.init_process_group("gloo"). '
            "Horovod's own calls work on this release."
        )


def _create(options: Any, connected: Any = None) -> RoundelProcessGroup:
    check_pytorch_version()
    rank, size, is_default = options.group_rank, options.group_size, not options.global_ranks_in_group
    if isinstance(connected, Group):  # hvd.init_process_group() passes its group as PyTorch's `pg_options`.
        return RoundelProcessGroup(connected, rank, size)
    is_world = is_default or list(options.global_ranks_in_group) == list(range(dist.get_world_size()))
    title = "" if is_default else f"process group {list(options.global_ranks_in_group)}"
    group = torch_groups.open_group(options.store, rank, size, is_world, title, options.timeout.total_seconds())
    return RoundelProcessGroup(group, rank, size)


def register() -> None:
    """Make the name known to PyTorch. `import horovod.torch` calls this, as does PyTorch through an entry point."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_DEVICES)
