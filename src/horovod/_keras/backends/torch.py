"""Keras on PyTorch, whose tensors are the engine's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from horovod._keras.arrays import Form, HostFunction, to_torch
from horovod._keras.backends.base import Backend, Sampler, Writer


class Torch(Backend):
    def run(self, function: HostFunction, inputs: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
        if torch.compiler.is_compiling():
            return list(torch.compiler.disable(function)([tensor.detach() for tensor in inputs]))
        return list(function([tensor.detach() for tensor in inputs]))

    def convert(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return to_torch(value)
        return value.to_dense() if value.is_sparse else value

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def is_floating(self, tensor: Any) -> bool:
        return tensor.is_floating_point()

    def zeros_like(self, variable: Any) -> Any:
        return torch.zeros_like(variable.value)

    def sampler(self, variables: Sequence[Any]) -> tuple[list[Any], Sampler]:
        return [], lambda _, sample_slice: [variable.value.detach() for variable in variables[sample_slice]]

    def writer(self, variables: Sequence[Any]) -> Writer | None:
        return lambda at, values: variables[at].value.detach().copy_(values)


BACKEND = Torch()
