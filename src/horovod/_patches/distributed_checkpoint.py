"""Refusing a torch.distributed.checkpoint in which each rank would take itself for the only one."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from horovod import _torch_private
from horovod._core import is_initialized, size
from horovod._errors import ArgumentError
from horovod._import_hooks import after_import


def register() -> None:
    after_import("torch.distributed.checkpoint.logger", lambda: _torch_private.before_checkpoint_calls(_check))


def _check(name: str, options: dict[str, Any]) -> None:
    """The group cannot be made here, since the script may save on one rank alone."""
    if name not in ("save", "async_save") or options.get("no_dist") or dist.is_initialized():
        return
    if is_initialized() and size() > 1:
        raise ArgumentError(
            f"torch.distributed.checkpoint.{name}() finds no default group, so each of the {size()} ranks would "
            "overwrite the others' parts. Call hvd.init_process_group() on every rank first. If this rank is to write "
            "a checkpoint of its own, pass no_dist=True."
        )
