"""Whether the models and optimizers of a state are between a backward pass and its step."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from horovod._patches.pytorch import patch_grad_scaler
from horovod._torch_private import fsdp_keeps_gradients
from horovod.torch._optimizer import has_local_state, inner_optimizers, unused_gradients
from horovod.torch.optimizer import _DistributedOptimizer


def follow(objects: list[Any]) -> None:
    """Prepare for is_step_pending(). Call it again when the optimizers or their parameters may have changed."""
    patch_grad_scaler()
    for optimizers in _nested_optimizers(objects):
        sees_passes = any(map(_sees_passes, optimizers))
        for optimizer in optimizers:
            if sees_passes:
                unused_gradients.forget(optimizer)
            else:
                unused_gradients.follow(optimizer)


def is_step_pending(objects: list[Any]) -> bool:
    for optimizers in _nested_optimizers(objects):
        trackers = [optimizer._stepper for optimizer in optimizers if _sees_passes(optimizer)]
        if any(tracker.is_accumulating() for tracker in trackers):
            return True
        if not trackers and any(map(unused_gradients.exist_for, optimizers)):
            return True
    return any(map(fsdp_keeps_gradients, _fsdp_modules(objects)))


def _nested_optimizers(objects: list[Any]) -> list[list[Any]]:
    """Each optimizer, followed by those that it wraps."""
    return [[value, *inner_optimizers(value)] for value in objects if isinstance(value, torch.optim.Optimizer)]


def _sees_passes(optimizer: Any) -> bool:
    return isinstance(optimizer, _DistributedOptimizer) and not has_local_state(optimizer)


def _fsdp_modules(objects: list[Any]) -> Iterator[Any]:
    fsdp_module = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)  # Its import is slow.
    if fsdp_module is None:
        return
    for model in objects:
        if isinstance(model, torch.nn.Module):
            yield from (module for module in model.modules() if isinstance(module, fsdp_module))
