"""Making batch norms of other classes use all ranks' rows, as hvd.SyncBatchNorm does.

[Note: Subclasses of BatchNorm]
A subclass may do more than normalize, as timm's BatchNormAct2d does, so it keeps its class and its forward(). Some
reach batch_norm() through super().forward(), and others call it themselves. Each such call is redirected while that
forward() runs. A layer that trains without making one computes its statistics in an unknown way, and is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from horovod._core import ProcessSet, global_process_set, uncompiled
from horovod._errors import ArgumentError
from horovod._torch_private import BatchNorm
from horovod.torch.sync_batch_norm import SyncBatchNorm, _batch_norm_over

_PLAIN_CLASSES = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_FIRST_ARGUMENTS = {
    nn.functional.batch_norm: ("input", "running_mean", "running_var", "weight", "bias"),
    torch.batch_norm: ("input", "weight", "bias", "running_mean", "running_var"),
}
_LAST_ARGUMENTS = "training", "momentum", "eps"

Changes = list[tuple[nn.Module, type]]  # Each layer that was changed, with the class that it had.


def synchronize_batch_norms(model: nn.Module, process_set: ProcessSet | None = None) -> Changes:
    """Change a model's batch norms in place, so that they keep their tensors and hooks. None means all ranks."""
    changes: Changes = []
    for layer in model.modules():
        # A torch.nn.SyncBatchNorm with a group of its own is synchronized over that group by PyTorch.
        if not isinstance(layer, BatchNorm) or getattr(layer, "process_group", None) is not None:
            continue
        forward = vars(layer).get("forward")
        if isinstance(layer, SyncBatchNorm) or isinstance(forward, SynchronizedForward):
            continue
        changes.append((layer, type(layer)))
        if type(layer) in _PLAIN_CLASSES and forward is None:
            layer.__class__ = SyncBatchNorm
        else:
            vars(layer)["forward"] = SynchronizedForward(layer, forward)
    if process_set is not None:
        for layer in model.modules():
            if isinstance(layer, BatchNorm):
                vars(layer)["_process_set"] = process_set
    return changes


def revert_batch_norms(changes: Changes) -> None:
    for layer, kind in changes:
        if type(layer) is SyncBatchNorm:
            layer.__class__ = kind
        elif isinstance(forward := vars(layer).get("forward"), SynchronizedForward):
            del vars(layer)["forward"]
            if forward.replaced is not None:
                vars(layer)["forward"] = forward.replaced


class _OverRanks(TorchFunctionMode):
    """Inside this context, batch_norm() takes its batch statistics from all these ranks' rows."""

    def __init__(self, ranks: ProcessSet) -> None:
        super().__init__()
        self._ranks = ranks
        self.has_normalized = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FIRST_ARGUMENTS:
            self.has_normalized = True
            given = dict(zip(_FIRST_ARGUMENTS[func] + _LAST_ARGUMENTS, args, strict=False)) | kwargs
            if given["training"]:
                tensors = (given[name] for name in _FIRST_ARGUMENTS[nn.functional.batch_norm])
                return _batch_norm_over(self._ranks, *tensors, given["momentum"], given["eps"])  # type: ignore[call-arg]
        return func(*args, **kwargs)


@uncompiled
def call_over(ranks: ProcessSet, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """Return what `forward` gives with these ranks' statistics, and whether it has called batch_norm()."""
    with _OverRanks(ranks) as mode:
        return forward(*args, **kwargs), mode.has_normalized


class SynchronizedForward:
    """See [Note: Subclasses of BatchNorm]. Unlike a closure, it is copied and pickled with its layer."""

    def __init__(self, layer: BatchNorm, replaced: Callable[..., Any] | None) -> None:
        self._layer = layer
        self.replaced = replaced  # This is a forward() that had been set on the instance.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        forward = self.replaced or functools.partial(type(layer).forward, layer)
        ranks = vars(layer).get("_process_set", global_process_set)
        if (not layer.training and layer.running_mean is not None) or ranks.size() == 1 or not ranks.included():
            return forward(*args, **kwargs)
        output, has_normalized = call_over(ranks, forward, *args, **kwargs)
        if not has_normalized:
            raise ArgumentError(
                f"{type(layer).__name__} is a batch norm whose forward() never calls batch_norm(), so its statistics "
                "cannot be synchronized. Have it call super().forward() or torch.nn.functional.batch_norm(), or leave "
                "the model unconverted and put hvd.SyncBatchNorm where you want it."
            )
        return output
