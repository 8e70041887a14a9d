"""Elastic states over TensorFlow's and Keras's variables, and the decorator that keeps a job going."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from horovod._core import basics, engine_if_member, registered
from horovod._elastic import ObjectState, run_fn
from horovod._errors import ArgumentError, HorovodInternalError
from horovod._keras import library
from horovod._keras.contents import KerasContents, VariableContents, broadcast_object


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Run a training function, whose first argument is a state, again each time that workers come or go."""

    @functools.wraps(func)
    def translated(state: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with state._contents.training() if isinstance(state, VariableState) else contextlib.nullcontext():
                result = func(state, *args, **kwargs)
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
    """The list in `variables`, and plain values by keyword."""

    _contents: VariableContents

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(broadcast_object, basics.rank, **kwargs)

    def _make_contents(self, values: dict[str, Any]) -> VariableContents:
        return VariableContents(self, values)

    def on_reset(self) -> None:
        super().on_reset()
        library.backend().settle()  # A step that a reset callback dispatched must finish while steps are still local.


class KerasState(VariableState):
    """A built model, its optimizer (by default the compiled one), and plain values by keyword.

    It also keeps how far the model's fit() has come. See [Note: Continuing a fit].
    """

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ArgumentError("An elastic state needs a built model. Call model.build(input_shape) first.")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        super().__init__(**kwargs)

    def _make_contents(self, values: dict[str, Any]) -> KerasContents:
        return KerasContents(self, values)
