"""Converting between NumPy arrays and the PyTorch tensors that the engine takes, without a copy."""

from __future__ import annotations

import importlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from horovod._errors import TensorTypeError

# A host function runs a collective on PyTorch tensors. It must not write to its inputs.
HostFunction = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
Form = tuple[Any, Any]  # the dtype and shape of an output, which a graph must know beforehand


def to_torch(value: Any) -> torch.Tensor:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value, order="C")
    if array.dtype.kind not in "biufc":
        if array.dtype.name == "bfloat16":
            return to_torch(array.view(np.int16)).view(torch.bfloat16)
        raise TensorTypeError(
            f"A collective needs numbers, and got dtype {array.dtype}. Use broadcast_object() or allgather_object()."
        )
    if not array.flags.writeable:  # PyTorch would warn about a read-only array, though nothing writes to it.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def to_numpy(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(importlib.import_module("ml_dtypes").bfloat16)
    return tensor.numpy()


def to_portable(value: Any) -> Any:
    """A PyTorch tensor where it has the dtype, since a checkpoint holds those without pickling."""
    array = np.asarray(value)
    return array if array.dtype.kind in "OSU" else to_torch(array)


def as_array(value: Any) -> Any:
    """Like np.asarray(), but it also takes a PyTorch tensor that is on a GPU or requires a gradient."""
    return to_numpy(value.detach().cpu()) if isinstance(value, torch.Tensor) else np.asarray(value)


def call_on_arrays(function: HostFunction, *arrays: Any) -> list[Any]:
    return [to_numpy(tensor) for tensor in function([to_torch(array) for array in arrays])]


def with_any_rows(shape: Any) -> Any:
    """Return a TensorFlow shape whose first dimension is unknown."""
    return None if shape.rank is None else [None, *shape[1:]]
