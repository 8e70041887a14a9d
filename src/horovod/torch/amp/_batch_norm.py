"""Replacing a model's batch norms."""

from __future__ import annotations

from torch import nn

from horovod._core import ProcessSet
from horovod._errors import ArgumentError
from horovod._torch_private import BatchNorm
from horovod.torch.sync_batch_norm import SyncBatchNorm


def convert_syncbn_model(
    module: nn.Module, process_group: ProcessSet | None = None, channel_last: bool = False
) -> nn.Module:
    """Return `module` with a SyncBatchNorm for each batch norm. They keep their tensors, so optimizers stay valid."""
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"convert_syncbn_model needs a torch.nn.Module, not a {type(module).__name__}.")
    if not isinstance(process_group, ProcessSet | None):
        raise ArgumentError(f"process_group must be a hvd.ProcessSet or None, not a {type(process_group).__name__}.")
    if channel_last:
        raise ArgumentError("channel_last=True is not supported. Use memory_format=torch.channels_last instead.")
    if any(isinstance(each, nn.LazyBatchNorm1d | nn.LazyBatchNorm2d | nn.LazyBatchNorm3d) for each in module.modules()):
        raise ArgumentError("A lazy batch norm has no size yet. Run the model once before convert_syncbn_model.")
    if isinstance(module, BatchNorm):
        synced = SyncBatchNorm(
            module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
        )
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(synced, name, getattr(module, name))
        synced._process_set = process_group
        return synced.train(module.training)
    # named_children() would list a shared layer only once, and leave its other uses unconverted.
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if isinstance(child, BatchNorm):
            parent, _, attribute = name.rpartition(".")
            module.get_submodule(parent).add_module(attribute, convert_syncbn_model(child, process_group))
    return module
