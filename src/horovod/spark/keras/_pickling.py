"""Pickling Keras models and optimizers as their configuration and values, with the script's own classes.

Keras's own pickles cannot be loaded without a scope of custom objects, which Spark's readers have no way to open.
Saved Estimators and Models name the two `rebuild` functions, so those must stay here.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import cloudpickle

from horovod._keras.library import keras
from horovod._keras.optimizer_patches import build, is_keras_3, is_optimizer


class _Pickler(cloudpickle.Pickler):
    custom_objects: dict[str, Any]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, keras.Model):
            config = keras.utils.serialize_keras_object(value)
            config.pop("compile_config", None)  # It names the loss, which travels better as an object.
            optimizer = getattr(value, "optimizer", None)
            state = [variable.numpy() for variable in _variables(optimizer)] if optimizer is not None else []
            compiled = optimizer, state, getattr(value, "loss", None)
            return rebuild_model, (config, self.custom_objects, value.get_weights(), *compiled)
        if is_optimizer(value) or isinstance(value, keras.metrics.Metric | keras.losses.Loss):
            kind = type(value)
            own = {} if kind.__module__.startswith(("keras", "tf_keras", "horovod")) else {kind.__name__: kind}
            return rebuild, (keras.utils.serialize_keras_object(value), self.custom_objects | own)
        return super().reducer_override(value)


def _variables(optimizer: Any) -> list[Any]:
    return list(optimizer.variables if is_keras_3(optimizer) else optimizer.variables())


def dumps(value: Any, custom_objects: Mapping[str, Any] | None) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.custom_objects = dict(custom_objects or {})
    pickler.dump(value)
    return file.getvalue()


def rebuild(config: dict[str, Any], custom_objects: dict[str, Any]) -> Any:
    # A pickle runs code in any case, so Keras's safe mode would protect nothing.
    with keras.utils.custom_object_scope(custom_objects):
        return keras.utils.deserialize_keras_object(config, safe_mode=False)


def rebuild_model(
    config: dict[str, Any],
    custom_objects: dict[str, Any],
    weights: list[Any],
    optimizer: Any,
    state: list[Any],
    loss: Any,
) -> Any:
    model = rebuild(config, custom_objects)
    model.set_weights(weights)
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss=loss)
        if len(state) > len(_variables(optimizer)):
            build(optimizer, model.trainable_variables)
        for variable, value in zip(_variables(optimizer), state, strict=True):
            variable.assign(value)
    return model
