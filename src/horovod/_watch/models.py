"""Finding the weights that DDP or FSDP2 trains, and the ranks with which it does so.

No weak reference to a tensor is kept, since torch.utils.swap_tensors() refuses such a tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._import_hooks import after_import
from horovod._patches.watching import after_ddp_is_made, before_no_sync

# The communication hooks of these modules give every rank the same gradient. Another may differ on purpose.
_EQUAL_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "horovod.torch._compressors.ddp")


class ParallelWeight(NamedTuple):
    name: str
    weight: torch.Tensor  # the parameter that an optimizer has
    in_backward: torch.Tensor  # the tensor to which autograd gives this rank's own gradient
    ranks: tuple[int, ...]  # those that each take other rows for it
    replicas: tuple[int, ...]  # those that must hold the same values
    is_in_step: bool = True  # False if its ranks may take different numbers of steps, as in DDP's join()


listeners: list[Callable[[ParallelWeight], None]] = []  # Each gets every weight once, before its first backward pass.
_ddp_models: list[weakref.ref[Any]] = []  # Each step reads it, which takes five times as long with a WeakSet.
_unsynced_models: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have been stepped with local gradients
_users_of_no_sync: weakref.WeakSet[Any] = weakref.WeakSet()
_fsdp_parameters: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


@functools.cache
def follow_wrappers() -> None:
    after_ddp_is_made(_note_ddp_model)
    before_no_sync(_users_of_no_sync.add)
    after_import(_torch_private.FSDP_PARAMETERS, lambda: _torch_private.after_fsdp_gathers(_note_fsdp_parameter))


def is_any_wrapped() -> bool:
    return bool(_fsdp_parameters) or any(known() is not None for known in _ddp_models)


def note_step() -> None:
    """A step after a pass in no_sync() is local SGD, whose replicas differ on purpose from then on."""
    for known in _ddp_models:
        model = known()
        if model is None or model.require_forward_param_sync:
            continue
        if model in _users_of_no_sync or not model.require_backward_grad_sync:  # An evaluation clears that flag too.
            _unsynced_models.add(model)


def parallel_weights() -> Iterator[ParallelWeight]:
    for model in [known() for known in _ddp_models]:
        if model is not None:
            yield from _weights_of_ddp(model)
    for parameter in list(_fsdp_parameters):
        if (weight := _weight_of_fsdp(parameter)).weight.requires_grad:
            yield weight


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor itself, detached."""
    detached: Any = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def _note_ddp_model(model: Any) -> None:
    _ddp_models[:] = [*(known for known in _ddp_models if known() is not None), weakref.ref(model)]
    for listener in listeners:
        for weight in _weights_of_ddp(model):
            listener(weight)


def _note_fsdp_parameter(parameter: Any) -> None:
    if parameter not in _fsdp_parameters:
        _fsdp_parameters[parameter] = None
        for listener in listeners:
            listener(_weight_of_fsdp(parameter))


def _weight_of_fsdp(parameter: Any) -> ParallelWeight:
    name, sharded, gathered, mesh, replicated_in = _torch_private.parts_of_fsdp_parameter(parameter)
    return ParallelWeight(name, sharded, gathered, *_ranks_in(mesh, replicated_in))


def _ranks_in(mesh: Any, replicated_in: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return all ranks of a mesh, and those in line with this one in the dimension of the replicas."""
    grid = mesh.mesh
    if replicated_in is None:
        return tuple(sorted(grid.flatten().tolist())), ()
    lines = grid.movedim(replicated_in, -1).reshape(-1, grid.shape[replicated_in]).tolist()
    replicas = next(line for line in lines if mesh.get_rank() in line)
    return tuple(sorted(grid.flatten().tolist())), tuple(sorted(replicas))


def _weights_of_ddp(model: Any) -> Iterator[ParallelWeight]:
    if model.process_group not in _torch_private.process_groups():  # The script has destroyed its group.
        return
    ranks = tuple(sorted(dist.get_process_group_ranks(model.process_group)))
    hooks, has_joined = _torch_private.comm_hooks_of(model), _torch_private.has_used_join(model)
    has_equal_gradients = all(str(getattr(hook, "__module__", "")).endswith(_EQUAL_HOOKS) for hook, _ in hooks)
    replicas = ranks if has_equal_gradients and model not in _unsynced_models else ()
    for name, weight in model.module.named_parameters():
        if weight.requires_grad and name not in model.parameters_to_ignore:
            yield ParallelWeight(name, weight, weight, ranks, replicas, not has_joined)
