"""Which column belongs to which input or output of a Keras model.

A list of inputs or outputs is matched by position, and a dict by name. Given a list for a dict, Keras would match it
with the keys in alphabetical order, so a dict always gets a dict here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from horovod._errors import ArgumentError
from horovod._keras.library import keras
from horovod.spark._tables import reshaped

Keys = Sequence[str] | None  # The dict's key for each column, or None if there is no dict.


def is_functional(model: Any) -> bool:
    return bool(getattr(model, "inputs", None)) and not isinstance(model, keras.Sequential)


def keys_for(structure: Any, columns: Sequence[str], parameter: str, names: Sequence[str] = ()) -> Keys:
    """Match columns with a model's inputs or outputs, which may have `names`. Raise if the match is in doubt."""
    members = structure.values() if isinstance(structure, Mapping) else structure if _is_nested(structure) else ()
    if any(map(_is_nested, members)):
        raise ArgumentError(f"{parameter} cannot be matched with nested tensors. Give the model one list or dict.")
    if not isinstance(structure, Mapping):
        if sorted(names) == sorted(columns) and list(names) != list(columns):
            raise ArgumentError(
                f"{parameter} is {list(columns)}, and is matched by position with the model's {list(names)}. Put both "
                "into one order."
            )
        return None
    if len(structure) == len(columns) == 1:
        return list(structure)
    if not set(columns) <= set(structure):
        raise ArgumentError(
            f"{parameter} is {list(columns)}, and is matched by name with the model's dict of {list(structure)}. Name "
            "the keys after the columns, or give the model a list in their order."
        )
    return list(columns)


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)


def input_keys(model: Any, columns: Sequence[str]) -> Keys:
    if not is_functional(model):
        return None
    return keys_for(model.input, columns, "feature_cols", [tensor.name for tensor in model.inputs])


def packed(values: Sequence[Any], keys: Keys) -> Any:
    if keys is not None:
        return dict(zip(keys, values, strict=True))
    return values[0] if len(values) == 1 else tuple(values)


def unpacked(structure: Any, keys: Keys) -> list[Any]:
    if keys is not None:
        return [structure[key] for key in keys]
    return list(structure) if isinstance(structure, list | tuple) else [structure]


def _declared_inputs(model: Any, columns: Sequence[str], keys: Keys) -> list[Any]:
    """Return the input of each column, or None for each if the model is a subclass, which declares none."""
    inputs = getattr(model, "inputs", None) or [None] * len(columns)
    if len(inputs) != len(columns):
        raise ArgumentError(f"The model has {len(inputs)} inputs, and needs one for each of the columns {columns}.")
    return list(inputs) if keys is None else unpacked(model.input, keys)


def inputs_for(model: Any, arrays: Sequence[np.ndarray], columns: Sequence[str], keys: Keys) -> Any:
    """Give each feature the shape of its input. A subclassed model has no such shapes, and gets them as they are."""
    inputs = []
    for array, name, declared in zip(arrays, columns, _declared_inputs(model, columns, keys), strict=True):
        if declared is None:
            inputs.append(as_floats_of(model, array))
        elif (dtype := on_this_backend(declared.dtype)).startswith(("int", "uint")) or dtype == "float64":
            # On the way through the model's own float32, an id in a column of doubles would be rounded.
            inputs.append(reshaped(array.astype(dtype), tuple(declared.shape), name))
        else:
            inputs.append(reshaped(as_floats_of(model, array), tuple(declared.shape), name))
    return packed(inputs, keys)


def as_floats_of(model: Any, array: np.ndarray) -> np.ndarray:
    """Convert floats and booleans to the model's type, and leave integers as they are."""
    return array.astype(model.dtype) if array.dtype.kind in "fb" else array


def as_tensors(inputs: Any) -> Any:
    """Convert what inputs_for() gives a model without declared inputs, as fit() does before it calls the model."""
    convert = keras.ops.convert_to_tensor if hasattr(keras, "ops") else np.asarray  # Keras 2 converts in the call.
    return tuple(map(convert, inputs)) if isinstance(inputs, tuple) else convert(inputs)


def feature_dtypes(model: Any, columns: Sequence[str], keys: Keys) -> dict[str, str]:
    dtypes = ["int64" if declared is None else declared.dtype for declared in _declared_inputs(model, columns, keys)]
    return {name: on_this_backend(dtype) for name, dtype in zip(columns, dtypes, strict=True)}


def on_this_backend(dtype: Any) -> str:
    """JAX has no types of 64 bits unless it is set up for them, and converts to 32 without an error."""
    if keras.backend.backend() == "jax":
        import jax

        dtype = jax.dtypes.canonicalize_dtype(dtype)
    return str(getattr(dtype, "name", dtype))
