"""A model's metrics in the middle of an epoch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from horovod._keras import variables
from horovod._keras.arrays import as_array, to_portable


def _variables_of(model: Any) -> list[Any]:
    return [variable for metric in model.metrics for variable in metric.variables]


def read(model: Any) -> list[Any]:
    return [to_portable(variables.copy_of(variable)) for variable in _variables_of(model)]


def write(model: Any, values: Sequence[Any], batch: Any) -> None:
    """Metrics that are not those of the values are left as they are. `batch` is one of the model's, or None."""
    is_traced = hasattr(model, "distribute_strategy") and not model.run_eagerly
    if len(_variables_of(model)) < len(values) and is_traced and batch is not None:
        _trace_step(model, batch)
    metrics = _variables_of(model)
    if [list(variable.shape) for variable in metrics] == [list(value.shape) for value in values]:
        variables.assign_all(zip(metrics, values, strict=True))


def _trace_step(model: Any, batch: Any) -> None:
    """On TensorFlow, the metrics get their variables when the first step is traced. Tracing trains nothing."""
    from horovod._keras.backends.tensorflow import tf

    trace = tf.function(lambda data: model.train_step(data)).get_concrete_function
    if hasattr(model, "_autoconvert_optionals"):  # Keras 3 turns an absent input back into None.
        trace = model._autoconvert_optionals(trace)
    trace(batch)


def plain_logs(logs: Any) -> Any:
    """Return the logs of a step as Python's own numbers and lists."""
    if isinstance(logs, Mapping):
        return {name: plain_logs(value) for name, value in logs.items()}
    return as_array(logs).tolist()
