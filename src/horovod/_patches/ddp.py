"""Carrying DistributedDataParallel models through the resets of an elastic job.

[Note: DDP and resets]
A DDP model keeps its process group, and a reducer whose buckets follow the order of an earlier pass. After a reset,
each model of the old default group gets the new one and a new reducer, so that survivors and new workers begin alike.
That takes no collective. Nor may the constructor take one on a worker that has yet to join, so it then leaves the
weights to the sync of the state.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.nn.parallel import DistributedDataParallel

from horovod import _torch_private
from horovod._core import elastic, is_initialized
from horovod._errors import ArgumentError
from horovod._patches.wrapping import wrap

# For each model, whether its group is the default one.
_models: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@functools.cache
def follow_models() -> None:
    wrap(DistributedDataParallel, "__init__", _initialize)


def move_to_default_group() -> None:
    """See [Note: DDP and resets]."""
    for model, is_in_default_group in list(_models.items()):
        _torch_private.detach_reducer(model)  # The pass that failed has left it waiting for gradients.
        old_group, states = model.process_group, [state for _, state in _torch_private.comm_hooks_of(model)]
        groups = [group for state in states for group in _groups_in(state).values()]
        if not is_in_default_group or any(group is not old_group for group in groups):
            del _models[model]
            model.register_forward_pre_hook(_refuse_pass)
            continue
        model.process_group = dist.group.WORLD
        _torch_private.rebuild_reducer(model, functools.partial(_moved_hook_state, old_group))


def _refuse_pass(*_: Any) -> None:
    raise ArgumentError(
        "This DDP model, or its communication hook, uses a group other than the default one, and that has ended with a "
        "reset. Make the group, the model and the hook inside the function under hvd.elastic.run."
    )


def _initialize(original: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    if is_initialized() and elastic.is_awaiting_sync():
        kwargs["init_sync"] = False
    original(model, *args, **kwargs)
    _models[model] = model.process_group is dist.group.WORLD


def _moved_hook_state(old_group: Any, state: Any) -> Any:
    if state is old_group:
        return dist.group.WORLD
    if isinstance(state, PowerSGDState):  # It is kept by bucket, and a new worker has none. So all start again.
        for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
            memory.clear()
        state.iter = 0
        state.rng.seed(0)
    for name in _groups_in(state):
        setattr(state, name, dist.group.WORLD)
    return state


def _groups_in(state: Any) -> dict[str, Any]:
    """The groups that the state of a hook is or has, by the name of their attribute."""
    if isinstance(state, dist.ProcessGroup):
        return {"": state}
    names = [*getattr(state, "__slots__", ()), *getattr(state, "__dict__", ())]
    return {name: group for name in names if isinstance(group := getattr(state, name, None), dist.ProcessGroup)}
