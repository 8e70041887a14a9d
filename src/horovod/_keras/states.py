"""Elastic states over TensorFlow's and Keras's variables, and the decorator that keeps a job going."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from horovod._core import basics, global_process_set, objects, registered
from horovod._errors import ArgumentError, HorovodInternalError
from horovod._keras import gradients, library, optimizer_patches, variables
from horovod.common.elastic import ObjectState, run_fn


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
            failures = (each._engine.failure for each in registered.values() if each._engine is not None)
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
        self._save_variables()
        super().save()

    def restore(self) -> None:
        library.backend().recover()
        _drop_waiting_gradients()
        for variable, value in self._snapshot:
            variable.assign(value.copy())  # the variable may adopt the array's memory
        super().restore()

    def _save_variables(self) -> None:
        self._snapshot = [(variable, np.array(variable.numpy())) for variable in self._kept_variables()]

    def _broadcast(self) -> None:
        library.backend().settle()
        _drop_waiting_gradients()  # A newcomer may have some left from its warm-up.
        variables.broadcast(self._shared_variables(), 0, global_process_set)
        super()._broadcast()

    def _is_between_steps(self) -> bool:
        library.backend().settle()
        return not any(reducer.exchange.waiting for reducer in gradients.accumulating)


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
