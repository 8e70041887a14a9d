"""The places in PyTorch at which a script is watched, and which offer no hook. See [Note: Watching a script]."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from horovod._patches.wrapping import wrap
from horovod._torch_private import LoaderIterator


def around_loading(wrapper: Callable[..., Any]) -> None:
    wrap(DataLoader, "__iter__", wrapper)
    wrap(LoaderIterator, "__next__", wrapper)


def around_waits(start: Callable[[Any], bool], end: Callable[[Any, bool], None]) -> None:
    """Call these around each Work.wait(). Both get the work, and `end` also what `start` has returned."""
    original = dist.Work.wait

    # C++ calls this for a Python subclass of Work, and tells by its name and `self` that it must not do so again.
    @functools.wraps(original)
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(self, *args, **kwargs)
        has_started = start(self)
        try:
            return original(self, *args, **kwargs)
        finally:
            end(self, has_started)

    dist.Work.wait = wait  # type: ignore[method-assign]


def after_ddp_is_made(callback: Callable[[Any], None]) -> None:
    def initialize(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        callback(model)

    wrap(DistributedDataParallel, "__init__", initialize)


def before_no_sync(callback: Callable[[Any], None]) -> None:
    def no_sync(original: Callable[[Any], Any], model: Any) -> Any:
        callback(model)
        return original(model)

    wrap(DistributedDataParallel, "no_sync", no_sync)
