"""Making torchmetrics reduce over the job, where by itself it knows only torch.distributed's default group."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torchmetrics
from torchmetrics.metric import jit_distributed_available

import horovod.torch as hvd
from horovod._patches.wrapping import wrap


@functools.cache
def sync_over_job() -> None:
    """Patch the Metric class, not its instances, since a metric may be made at any time or live in a callback."""
    wrap(torchmetrics.Metric, "sync", _sync)


def _sync(
    original: Any,
    self: Any,
    dist_sync_fn: Callable[..., Any] | None = None,
    process_group: Any = None,
    should_sync: bool = True,
    distributed_available: Callable[[], bool] | None = None,
) -> None:
    if hvd.is_initialized() and hvd.size() > 1 and not jit_distributed_available():
        dist_sync_fn = dist_sync_fn or _gather
        if distributed_available is None and self.distributed_available_fn is jit_distributed_available:
            distributed_available = hvd.is_initialized
    original(self, dist_sync_fn, process_group, should_sync, distributed_available)


def _gather(state: torch.Tensor, group: hvd.ProcessSet | None = None) -> list[torch.Tensor]:
    """Gather a metric's state as objects, since ranks may differ in any dimension, and in dtype if one has seen no
    rows.
    """
    own = state.detach().to("cpu", copy=True)  # a view would be pickled with all its storage
    states = hvd.allgather_object(own, "torchmetrics", hvd.global_process_set if group is None else group)
    return [tensor.to(state.device) for tensor in states]
