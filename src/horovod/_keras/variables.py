"""Finding, copying and broadcasting the variables of models and optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from horovod._core import Agreement, Broadcast, ProcessSet, engine_of, root_in
from horovod._keras import optimizer_patches
from horovod._keras.arrays import as_array, to_numpy, to_torch

_BATCH_BYTES = 256 << 20  # No more than this is copied to the host at once, unless one variable is larger.


def variables_of(optimizer: Any) -> list[Any]:
    """Return an object's variables. In Keras 2, `variables` is a method, and omits the learning rate and loss scale."""
    if optimizer_patches.is_keras_3(optimizer):
        return list(optimizer.variables)
    inner = optimizer_patches.innermost(optimizer)
    found = [inner.iterations, *inner.variables(), getattr(inner, "learning_rate", None)]
    if scale := getattr(optimizer, "_loss_scale", None):
        found += [getattr(scale, "current_loss_scale", None), getattr(scale, "counter", None)]
    return list({id(variable): variable for variable in found if hasattr(variable, "assign")}.values())


def optimizers_of(model: Any) -> list[Any]:
    """Return a model's compiled optimizer, and any that a model with its own train_step holds as attributes."""
    found = [value for _, value in sorted(vars(model).items()) if optimizer_patches.is_optimizer(value)]
    return list({id(optimizer): optimizer for optimizer in found}.values())


def rate_or_schedule_of(optimizer: Any) -> Any:
    """Return the learning rate or schedule as it was given. Only Keras 2's legacy optimizers make it public."""
    return optimizer._learning_rate if hasattr(optimizer, "_learning_rate") else optimizer.learning_rate


def learning_rates_of(model: Any) -> list[Any]:
    """Return those learning rates of a model's optimizers that are variables."""
    rates = [rate_or_schedule_of(optimizer_patches.innermost(optimizer)) for optimizer in optimizers_of(model)]
    return [rate for rate in rates if hasattr(rate, "assign")]


def loss_scale_of(optimizer: Any) -> Any:
    """Return the variable of a dynamic loss scale, or None."""
    if optimizer_patches.is_keras_3(optimizer):
        return getattr(optimizer, "dynamic_scale", None)
    return getattr(getattr(optimizer, "_loss_scale", None), "current_loss_scale", None)


def take_from_step(model: Any) -> None:
    """During fit() on JAX, the values are not in a model's variables until this is called."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def copy_of(variable: Any) -> Any:
    return np.array(variable.numpy())


def with_copies(variables: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(variable, copy_of(variable)) for variable in variables]


def assign(variable: Any, value: Any) -> None:
    """Assign a copy of an array or of a PyTorch tensor, since the variable may adopt the memory."""
    variable.assign(np.array(as_array(value)))


def assign_all(pairs: Iterable[tuple[Any, Any]]) -> None:
    for variable, value in pairs:
        assign(variable, value)


def shared_variables(model: Any, optimizers: Sequence[Any], local: Iterable[Any] = ()) -> list[Any]:
    """Return the variables that must be equal on all ranks. Seeds, local variables and their slots are left out."""
    reducers = filter(None, map(optimizer_patches.reducer_of, optimizers))
    local = [*local, *(variable for reducer in reducers for variable in reducer.local.values())]
    own = {id(variable) for variable in local} | {id(getattr(variable, "value", variable)) for variable in local}
    weights = [
        weight for weight in model.weights if id(weight) not in own and id(getattr(weight, "_value", weight)) not in own
    ]
    slots = [variable for optimizer in optimizers for variable in variables_of(optimizer)]
    local_names, shared_names = list(map(_flat_name, local)), list(map(_flat_name, weights))
    return weights + [slot for slot in slots if not _is_local_slot(_flat_name(slot), local_names, shared_names)]


def _is_local_slot(slot: str, local: list[str], shared: list[str]) -> bool:
    """Keras names a slot after its variable, and keeps no other link between them.

    The name of one variable may be part of another's, as with "head/kernel" and "aux_head/kernel". The longer one wins.
    """
    return any(
        name in slot and not any(other != name and name in other and other in slot for other in shared)
        for name in local
    )


def _flat_name(variable: Any) -> str:
    return f"_{getattr(variable, 'path', variable.name).partition(':')[0].replace('/', '_')}_"


def broadcast(variables: Sequence[Any], root_rank: int, process_set: ProcessSet) -> None:
    engine = engine_of(process_set)
    root = root_in(engine, root_rank)
    engine.run(Agreement("broadcast_variables", {"the number of variables": str(len(variables))}))
    waiting, tensors, size = [], [], 0
    for count, variable in enumerate(variables, 1):
        waiting.append(variable)
        tensors.append(to_torch(variable))
        size += tensors[-1].nbytes
        if size >= _BATCH_BYTES or count == len(variables):
            received = engine.run(Broadcast(engine.communicator, tensors, "variables", root, in_place=False))
            for target, tensor in zip(waiting, received, strict=True):
                target.assign(to_numpy(tensor))
            waiting, tensors, size = [], [], 0
