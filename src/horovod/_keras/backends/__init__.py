"""One back end for each array library. Each is imported only when it is asked for."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from horovod._errors import ArgumentError
from horovod._keras.backends.base import Backend


@functools.cache
def backend_named(name: str) -> Backend:
    if name not in ("tensorflow", "torch", "jax"):
        raise ArgumentError(
            f"Keras cannot train on its {name} back end. Set KERAS_BACKEND to tensorflow, torch or jax."
        )
    return importlib.import_module(f"{__name__}.{name}").BACKEND


def backend_of(tensor: Any) -> Backend:
    if isinstance(tensor, torch.Tensor):
        return backend_named("torch")
    return backend_named("jax" if type(tensor).__module__.startswith("jax") else "tensorflow")
