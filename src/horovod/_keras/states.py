"""Elastic states over TensorFlow's and Keras's variables, and the decorator that keeps a job going."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from horovod._core import basics, engine_if_member, global_process_set, objects, registered
from horovod._errors import ArgumentError, HorovodInternalError
from horovod._keras import gradients, library, optimizer_patches, variables
from horovod._keras.arrays import to_numpy, to_torch
from horovod.common.elastic import ObjectState, run_fn

_VARIABLES = "roundel.variables"  # their key in a state_dict(), which no keyword can take


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Run a training function, whose first argument is a state, again each time that workers come or go."""

    @functools.wraps(func)
    def translated(*args: Any, **kwargs: Any) -> Any:
        try:
            result = func(*args, **kwargs)
            library.backend().settle()
            return result
        except Exception as error:
            # What a collective raises inside a graph comes out as the framework's own error, so ask the engines.
            failures = (engine.failure for engine in map(engine_if_member, registered.values()) if engine is not None)
            loss = next((failure for failure in failures if isinstance(failure, HorovodInternalError)), None)
            if loss is None or isinstance(error, HorovodInternalError):
                raise
            raise HorovodInternalError(str(loss)) from error

    return run_fn(translated if callable(func) else func, library.backend().recover)


class VariableState(ObjectState):
    """Variables, and plain values by keyword."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(_broadcast_object, basics.rank, **kwargs)
        self._save_variables()

    def _kept_variables(self) -> Sequence[Any]:
        raise NotImplementedError

    def _shared_variables(self) -> Sequence[Any]:
        return self._kept_variables()

    def on_reset(self) -> None:
        super().on_reset()
        library.backend().settle()  # A step that a reset callback dispatched must finish while steps are still local.

    def save(self) -> None:
        super().save()
        self._save_variables()

    def restore(self) -> None:
        library.backend().recover()
        _drop_waiting_gradients()
        for variable, value in self._snapshot:
            variable.assign(value.copy())  # the variable may adopt the array's memory
        super().restore()

    def _save_variables(self) -> None:
        self._snapshot = [(variable, np.array(variable.numpy())) for variable in self._kept_variables()]

    def _exported_names(self) -> list[str]:
        return [*super()._exported_names(), _VARIABLES]

    def _exported(self) -> dict[str, Any]:
        return super()._exported() | {_VARIABLES: [_portable(each.numpy()) for each in self._kept_variables()]}

    def _exported_commit(self, is_first_rank: bool) -> dict[str, Any]:
        shared = set() if is_first_rank else set(map(id, self._shared_variables()))
        values = [None if id(variable) in shared else _portable(value) for variable, value in self._snapshot]
        return super()._exported_commit(is_first_rank) | {_VARIABLES: values}

    def _import(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        kept, saved = self._kept_variables(), values[_VARIABLES]
        if len(kept) != len(saved):
            raise ArgumentError(f"The state has {len(kept)} variables, and the saved one has {len(saved)}.")
        pairs = [(variable, value) for variable, value in zip(kept, saved, strict=True) if value is not None]
        for variable, value in pairs:
            if list(variable.shape) != list(value.shape):
                raise ArgumentError(f"{variable.name} has the shape {variable.shape}, and was saved as {value.shape}.")
        for variable, value in pairs:
            variable.assign(np.array(to_numpy(value) if isinstance(value, torch.Tensor) else value))
        super()._import(values, is_own_only)

    def _broadcast(self) -> None:
        library.backend().settle()
        _drop_waiting_gradients()  # A newcomer may have some left from its warm-up.
        variables.broadcast(self._shared_variables(), 0, global_process_set)
        super()._broadcast()

    def _is_between_steps(self) -> bool:
        library.backend().settle()
        return not any(reducer.exchange.waiting for reducer in gradients.accumulating)


def _portable(value: Any) -> Any:
    """A PyTorch tensor where it has the dtype, since a checkpoint holds those without pickling."""
    array = np.asarray(value)
    return array if array.dtype.kind in "OSU" else to_torch(array)


def _broadcast_object(value: Any) -> Any:
    return objects.broadcast_object(value, 0, None, global_process_set)


def _drop_waiting_gradients() -> None:
    for reducer in gradients.accumulating:
        reducer.exchange.waiting.clear()


class KerasState(VariableState):
    """A built model, its optimizer (by default the compiled one), and plain values by keyword."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ArgumentError("An elastic state needs a built model. Call model.build(input_shape) first.")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        for each in self._optimizers():
            if optimizer_patches.innermost(each) is optimizer_patches.innermost(self.optimizer):
                optimizer_patches.build(
                    each, model.trainable_variables
                )  # Otherwise a newcomer would lack the optimizer's slots.
        super().__init__(**kwargs)

    def _optimizers(self) -> list[Any]:
        """Return each optimizer once. One that has a LossScaleOptimizer is represented by that wrapper."""
        found = [each for each in (self.optimizer, *variables.optimizers_of(self.model)) if each is not None]
        found.sort(key=lambda each: optimizer_patches.innermost(each) is not each)
        return list({id(optimizer_patches.innermost(each)): each for each in found}.values())

    def _kept_variables(self) -> Sequence[Any]:
        if hasattr(self.model, "jax_state_sync"):  # during fit(), the values are not in the variables
            self.model.jax_state_sync()
        return [*self.model.variables, *(each for one in self._optimizers() for each in variables.variables_of(one))]

    def _shared_variables(self) -> Sequence[Any]:
        return variables.shared_variables(self.model, self._optimizers())
