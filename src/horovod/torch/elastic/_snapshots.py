"""Copies of state that share no memory with it."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from horovod._elastic.checkpoints import on_success
from horovod._torch_private import copy_each
from horovod.torch._in_place import LiveOptimizer, optimizers_inside
from horovod.torch.elastic._dtensors import is_dtensor


def snapshot(value: Any, previous: Any = None) -> Any:
    """Copy a state_dict(). The tensors of `previous`, an earlier snapshot, are reused.

    Inside a transaction, they are overwritten only at its end.

    An optimizer inside it is not copied, since its holder, such as a scheduler, must keep using the live optimizer.
    """
    targets: list[torch.Tensor] = []
    sources: list[torch.Tensor] = []

    def visit(new: Any, old: Any) -> Any:
        if _is_ordinary(new):
            if not (_is_ordinary(old) and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)):
                return new.detach().clone()
            targets.append(old)
            sources.append(new)
            return old
        if is_dtensor(new):
            if not (is_dtensor(old) and _layout_of(old) == _layout_of(new)):
                return new.detach().clone()
            targets.append(old.to_local())
            sources.append(new.to_local())
            return old
        if type(new) in (dict, collections.OrderedDict):
            olds, copied = old if isinstance(old, dict) else {}, copy.copy(new)  # keeps a module's `_metadata`
            for key, item in new.items():
                copied[key] = visit(item, olds.get(key))
            return copied
        if type(new) in (list, tuple):
            is_alike = type(old) is type(new) and len(old) == len(new)
            return type(new)(map(visit, new, old if is_alike else [None] * len(new)))
        return copy.deepcopy(new, {id(optimizer): LiveOptimizer() for optimizer in optimizers_inside(new)})

    # A commit under inference_mode() must not create inference tensors, which a later commit could not overwrite.
    with torch.inference_mode(False), torch.no_grad():
        result = visit(value, previous)
    if targets:
        on_success(lambda: _overwrite(targets, sources))
    return result


def _layout_of(dtensor: Any) -> tuple[Any, ...]:
    return dtensor.shape, dtensor.dtype, dtensor.device_mesh, dtensor.placements


def _overwrite(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    with torch.inference_mode(False), torch.no_grad():
        copy_each(targets, sources)


def on_gpus_of(present: Any, loaded: Any) -> Any:
    """A checkpoint holds its tensors on the CPU. Move each to the GPU of the tensor that it replaces, if any."""
    if isinstance(loaded, torch.Tensor):
        return loaded.to(present.device) if isinstance(present, torch.Tensor) and not present.is_cpu else loaded
    if type(loaded) in (dict, collections.OrderedDict) and isinstance(present, dict):
        moved = copy.copy(loaded)
        moved.update({key: on_gpus_of(present.get(key), item) for key, item in loaded.items()})
        return moved
    if type(loaded) in (list, tuple) and isinstance(present, list | tuple) and len(present) == len(loaded):
        return type(loaded)(map(on_gpus_of, present, loaded))
    return loaded


def _is_ordinary(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_quantized


class DetachedCopies(TorchFunctionMode):
    """Lets deepcopy() take a tensor that has a graph, such as the last loss."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
