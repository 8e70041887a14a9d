"""Synchronizing a model's batch norms."""

from __future__ import annotations

from torch import nn

from horovod._core import ProcessSet
from horovod._errors import ArgumentError
from horovod.torch._batch_norms import synchronize_batch_norms


def convert_syncbn_model(
    module: nn.Module, process_group: ProcessSet | None = None, channel_last: bool = False
) -> nn.Module:
    """Make each batch norm in `module` use all ranks' rows, and return it. A subclass keeps its own forward()."""
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"convert_syncbn_model needs a torch.nn.Module, not a {type(module).__name__}.")
    if not isinstance(process_group, ProcessSet | None):
        raise ArgumentError(f"process_group must be a hvd.ProcessSet or None, not a {type(process_group).__name__}.")
    if channel_last:
        raise ArgumentError("channel_last=True is not supported. Use memory_format=torch.channels_last instead.")
    if any(
        isinstance(layer, nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d) for layer in module.modules()
    ):
        raise ArgumentError("A lazy batch norm has no size yet. Run the model once before convert_syncbn_model.")
    synchronize_batch_norms(module, process_group)
    return module
