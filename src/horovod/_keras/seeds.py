"""The states of random generators that a model draws from, but that are not among its variables."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from horovod._keras import variables

_GLOBAL = "global"


def keep_in_variables(model: Any) -> None:
    """Switch the random layers of a Keras 2 model to tf.random.Generator, as enable_tf_random_generator() would have.

    By default their state is inside TensorFlow's kernels, where nothing can read or set it.
    """
    generators = [generator for generator in _keras_2_generators(model) if generator._rng_type == "legacy_stateful"]
    for generator in generators:
        generator._rng_type, generator._built = "stateful", False
        generator._maybe_init()
    if generators:
        model.train_function = None  # The next step is traced again.


def read(model: Any) -> dict[str, Any]:
    return {name: variables.copy_of(variable) for name, variable in _variables_of(model, False).items()}


def write(model: Any, values: Mapping[str, Any]) -> None:
    for name, variable in _variables_of(model, _GLOBAL in values).items():
        if name in values:
            variables.assign(variable, values[name])


def _variables_of(model: Any, creates_global: bool) -> dict[str, Any]:
    if hasattr(model, "stateless_call"):  # Keras 3 makes its global generator when something first draws from it.
        module = importlib.import_module("keras.src.random.seed_generator")
        exists = module.global_state.get_global_attribute("global_seed_generator") is not None
        return {_GLOBAL: module.global_seed_generator().state} if exists or creates_global else {}
    generators = [getattr(generator, "_generator", None) for generator in _keras_2_generators(model)]
    return {str(number): generator.state for number, generator in enumerate(generators) if generator is not None}


def _keras_2_generators(model: Any) -> list[Any]:
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else []
    return [layer._random_generator for layer in layers if hasattr(layer, "_random_generator")]
