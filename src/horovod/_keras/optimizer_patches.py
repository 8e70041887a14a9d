"""Making a Keras optimizer reduce its gradients before it scales, checks, clips or applies them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from horovod._errors import ArgumentError
from horovod._keras.backends import Backend
from horovod._keras.gradients import Reducer
from horovod._keras.library import keras
from horovod._patches.keras import after_construction

# This is kept outside the optimizers, because they save and track their attributes.
_reducers: weakref.WeakKeyDictionary[Any, Reducer] = weakref.WeakKeyDictionary()


def reducer_of(optimizer: Any) -> Reducer | None:
    return _reducers.get(optimizer)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a LossScaleOptimizer, or else the one given."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_optimizer(value: Any) -> bool:
    names = {base.__name__ for base in type(value).__mro__ if base.__module__.startswith(("keras.", "tf_keras."))}
    return bool(names & {"BaseOptimizer", "_BaseOptimizer", "OptimizerV2"})


def is_keras_3(optimizer: Any) -> bool:
    return hasattr(optimizer, "stateless_apply")


def is_built(optimizer: Any) -> bool:
    if is_keras_3(optimizer):
        return optimizer.built
    inner = innermost(optimizer)
    return getattr(inner, "_built", False) or bool(getattr(inner, "_slots", None))


def build(optimizer: Any, variables: Sequence[Any]) -> None:
    if not is_built(optimizer):
        inner = optimizer if is_keras_3(optimizer) else innermost(optimizer)
        (inner.build if hasattr(inner, "build") else inner._create_all_weights)(list(variables))


def distribute(optimizer: Any, reducer: Reducer) -> None:
    """Make an optimizer distributed in place, so that it keeps its state and every reference to it reduces."""
    _follow_loss_scaling(keras if is_keras_3(optimizer) else importlib.import_module("tf_keras"))
    for candidate in (optimizer, innermost(optimizer)):
        if candidate not in _reducers:
            object.__setattr__(candidate, "__class__", _distributed_class(candidate.__class__, reducer.backend))
        _reducers[candidate] = reducer


@functools.cache
def _follow_loss_scaling(library: Any) -> None:
    """Also distribute the LossScaleOptimizer in which compile() may wrap a distributed optimizer.

    Otherwise a rank that overflows would skip the inner optimizer, and with it the reduction.
    """

    def distribute_if_inner_is(wrapper: Any) -> None:
        reducer = reducer_of(wrapper.inner_optimizer)
        if reducer:
            distribute(wrapper, reducer)

    public = library.mixed_precision.LossScaleOptimizer
    for wrapper in [public] if is_keras_3(public) else public.__subclasses__():
        after_construction(wrapper, distribute_if_inner_is)


@functools.cache
def _distributed_class(base: Any, backend: Backend) -> type:
    if "_is_distributed" in vars(base):  # The class is already distributed, as after from_config().
        return base

    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> None:
        variables = list(self._trainable_variables if trainable_variables is None else trainable_variables)
        given = trainable_variables and variables
        _apply(self, list(grads), variables, lambda reduced: base.apply(self, reduced, given))

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        gradients, variables = [pair[0] for pair in pairs], [pair[1] for pair in pairs]

        def step(reduced: Sequence[Any]) -> None:
            base.apply_gradients(self, list(zip(reduced, variables, strict=True)), *args, **kwargs)

        _apply(self, gradients, variables, step)
        return self.iterations

    def stateless_apply(self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        def step(reduced: Sequence[Any]) -> Any:
            return base.stateless_apply(self, optimizer_variables, reduced, trainable_variables)

        reducer = _required_reducer(self)
        if reducer.is_applying or not self.built:
            return step(grads)
        with keras.StatelessScope(list(zip(self._trainable_variables, trainable_variables, strict=True))):
            reduced, is_step = _reduce(self, reducer, grads, self._trainable_variables)
        with _applying(reducer):
            if reducer.exchange.passes_per_step == 1:
                return step(reduced)
            pairs = zip(self.variables, optimizer_variables, strict=True)
            counted = [value + 1 if variable is _counter(self) else value for variable, value in pairs]
            return backend.cond(is_step, lambda: step(reduced), lambda: (list(trainable_variables), counted))

    def register_local_var(self: Any, var: Any) -> None:
        """Keep a variable's gradient out of the reduction."""
        _required_reducer(self).add_local(var)

    hooks: list[Any] = [apply, stateless_apply] if is_keras_3(base) else [apply_gradients]
    members = {hook.__name__: backend.unconverted(hook) for hook in [*hooks, register_local_var]}
    # The subclass takes its base's name and module, so that it is saved as a plain optimizer.
    return type(base)(base.__name__, (base,), members | {"__module__": base.__module__, "_is_distributed": True})


def _required_reducer(optimizer: Any) -> Reducer:
    if (reducer := reducer_of(optimizer)) is None:
        raise ArgumentError("This optimizer is a copy of a distributed one. Pass it to hvd.DistributedOptimizer too.")
    return reducer


@contextlib.contextmanager
def _applying(reducer: Reducer) -> Iterator[None]:
    reducer.is_applying = True
    try:
        yield
    finally:
        reducer.is_applying = False


def _counter(optimizer: Any) -> Any:
    return innermost(optimizer)._iterations if is_keras_3(optimizer) else optimizer.iterations


def _reduce(optimizer: Any, reducer: Reducer, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
    inner = innermost(optimizer)
    if getattr(inner, "global_clipnorm", None) and any(map(reducer.is_local, variables)):
        raise ArgumentError(
            "With local variables, global_clipnorm would scale the shared gradients differently on each rank. "
            "Use clipnorm or clipvalue, or give the local variables an optimizer of their own."
        )
    return reducer.reduce(gradients, variables, skips_on_overflow=inner is not optimizer, optimizer=optimizer)


def _apply(optimizer: Any, gradients: list[Any], variables: list[Any], step: Callable[[Sequence[Any]], None]) -> None:
    reducer = _required_reducer(optimizer)
    if reducer.is_applying or not gradients or not variables:
        return step(gradients)
    reduced, is_step = _reduce(optimizer, reducer, gradients, variables)

    def count_pass() -> None:
        _counter(optimizer).assign_add(1)

    with _applying(reducer):
        if reducer.exchange.passes_per_step == 1:
            return step(reduced)
        reducer.backend.outside_graph(lambda: build(optimizer, variables))
        reducer.backend.cond(is_step, lambda: step(reduced), count_pass)
