"""Changes to PyTorch itself. Those that concern gradients wait for the first DistributedOptimizer."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from horovod._core import global_process_set, is_initialized, registered, size
from horovod._errors import ArgumentError
from horovod._patches.wrapping import wrap
from horovod._torch_private import BatchNorm, before_clipping
from horovod.torch._batch_norms import SynchronizedForward, call_over
from horovod.torch._gradients import record_clipping, while_swapping
from horovod.torch._optimizer import unused_gradients
from horovod.torch.optimizer import distributed_optimizers, wrap_listeners


def register() -> None:
    _patch_sync_batch_norm()
    wrap(torch.utils.data.DistributedSampler, "__init__", _initialize_sampler)
    wrap_listeners.append(_patch_for_optimizers)


@functools.cache
def patch_grad_scaler() -> None:
    wrap(torch.amp.GradScaler, "step", _scaler_step)


@functools.cache
def _patch_for_optimizers() -> None:
    patch_grad_scaler()
    wrap(torch.amp.GradScaler, "unscale_", _scaler_unscale)
    wrap(torch.utils, "swap_tensors", _swap_tensors)
    before_clipping(record_clipping)


def _initialize_sampler(original: Any, sampler: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(sampler, *args, **kwargs)
    except ValueError as error:
        if not is_initialized() or dist.is_initialized() or "process group" not in str(error):
            raise
        raise ArgumentError(
            "DistributedSampler asks torch.distributed for the rank, and hvd.init() makes no default group there. Pass "
            "num_replicas=hvd.size() and rank=hvd.rank(), or call hvd.init_process_group() first."
        ) from None


def _scaler_step(original: Any, self: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Tell a DistributedOptimizer, or a wrapper of one, before the scaler reads gradients."""
    if self.is_enabled() and hasattr(optimizer, "_before_scaler_step"):
        optimizer._before_scaler_step(self)
    result = original(self, optimizer, *args, **kwargs)
    unused_gradients.note_step()  # The scaler may have skipped it.
    return result


def _scaler_unscale(original: Any, self: torch.amp.GradScaler, optimizer: Any) -> None:
    if self.is_enabled() and hasattr(optimizer, "_before_unscaling"):
        optimizer._before_unscaling()
    original(self, optimizer)


def _swap_tensors(original: Any, t1: Tensor, t2: Tensor) -> None:
    """Run torch.utils.swap_tensors while Roundel holds no reference to either tensor.

    Modules use it to convert and load parameters when PyTorch's swap setting is on. It refuses a tensor that has a
    weak reference, drops the tensor's hooks, and offers no hook of its own.
    """
    with while_swapping(t1), while_swapping(t2):
        original(t1, t2)


def _patch_sync_batch_norm() -> None:
    """Without a default group, torch.nn.SyncBatchNorm uses this rank's rows. Have it use those of the whole job."""
    original = nn.SyncBatchNorm.forward

    @functools.wraps(original)
    def forward(self: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if not self.training:
            return original(self, input)
        if isinstance(vars(self).get("forward"), SynchronizedForward):
            return BatchNorm.forward(self, input)
        if dist.is_initialized() or not is_initialized() or size() == 1:
            return original(self, input)
        _refuse_beside_process_sets()
        return call_over(global_process_set, original, self, input)[0]

    nn.SyncBatchNorm.forward = forward  # type: ignore[method-assign]


def _refuse_beside_process_sets() -> None:
    if len(registered) > 1 and any(
        optimizer.process_set is not global_process_set for optimizer in distributed_optimizers()
    ):
        raise ArgumentError(
            "This job trains in process sets, and a torch.nn.SyncBatchNorm does not say whose rows it is to use. Call "
            "hvd.amp.convert_syncbn_model(model, process_set) first."
        )
