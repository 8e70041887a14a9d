"""Keras on JAX. A compiled step calls the engine through an ordered callback."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from horovod._keras.arrays import Form, HostFunction, call_on_arrays
from horovod._keras.backends.base import Backend, Sampler

_SAMPLED_ELEMENTS = 16


class Jax(Backend):
    def run(self, function: HostFunction, inputs: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
        if self.is_tracing(inputs):
            outputs = [jax.ShapeDtypeStruct(shape, dtype) for dtype, shape in forms]
            return list(io_callback(functools.partial(call_on_arrays, function), outputs, *inputs, ordered=True))
        self.settle()
        return [jnp.asarray(array) for array in call_on_arrays(function, *inputs)]

    def convert(self, value: Any) -> Any:
        return value.todense() if hasattr(value, "todense") else jnp.asarray(value)

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tensor.astype(dtype)

    def is_floating(self, tensor: Any) -> bool:
        return jnp.issubdtype(tensor.dtype, jnp.floating)

    def zeros_like(self, variable: Any) -> Any:
        return jnp.zeros(variable.shape, variable.dtype)

    def is_tracing(self, tensors: Sequence[Any]) -> bool:
        return any(isinstance(tensor, jax.core.Tracer) for tensor in tensors)

    def cond(self, flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        choose = jax.lax.cond if self.is_tracing([flag]) else super().cond
        return choose(flag, if_true, if_false)

    def sampler(self, variables: Sequence[Any]) -> tuple[list[Any], Sampler]:
        # While a step runs, the variables are empty: their values exist only inside it.
        heads = [variable.value.ravel()[:_SAMPLED_ELEMENTS].astype("float32") for variable in variables]
        sizes = [1, *(head.size for head in heads)]
        joined = jnp.concatenate([jnp.zeros(1, "float32"), *heads])
        return [joined], lambda extras, sample_slice: list(extras[0].split(sizes)[1:][sample_slice])

    def settle(self) -> None:
        jax.effects_barrier()

    def recover(self) -> None:
        # The token that orders callbacks carries a failure into every later one, and has no public reset.
        jax._src.dispatch.runtime_tokens.clear()


BACKEND = Jax()
