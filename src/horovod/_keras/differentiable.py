"""Giving a collective a gradient in TensorFlow."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core import Barrier, Engine, ProcessSet, elastic, engine_of
from horovod._keras.arrays import Form, HostFunction
from horovod._keras.backends.tensorflow import BACKEND, tf
from horovod._keras.explicit_graph import run

Tensors = Sequence[Any]
_serials: weakref.WeakKeyDictionary[Engine, tuple[int, int]] = weakref.WeakKeyDictionary()


def _next_serial(engine: Engine) -> int:
    """The number is equal on all ranks, because it starts again after an elastic reset and after join()."""
    joins, serial = _serials.get(engine, (0, 0))
    serial = serial + 1 if joins == engine.joins else 1
    _serials[engine] = engine.joins, serial
    return serial


class _SameGradient(Barrier):
    """Checks that all ranks are about to differentiate the same unnamed collective.

    Ranks whose graphs differ may reach them in different orders in the backward pass.
    """

    def __init__(self, serial: int) -> None:
        self.spec = serial

    def describe(self) -> str:
        return "the order of gradients (the ranks' graphs must have the same structure)"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the next collective to differentiate": f"number {spec}"}


def differentiable(
    function: HostFunction,
    inputs: Tensors,
    forms: Sequence[Form],
    backward: Callable[[Tensors, Tensors], Tensors],
    name: str | None,
    process_set: ProcessSet,
) -> list[Any]:
    """`backward` gets the outputs' gradients, and the outputs."""

    def forward(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        results = function(tensors)
        is_counted = name is None and not elastic.is_awaiting_sync()
        return [*results, torch.tensor(_next_serial(engine_of(process_set)) if is_counted else 0, device="cpu")]

    def check_order(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if serial := int(tensors[0]):
            engine_of(process_set).run(_SameGradient(serial))
        return [tensors[0].clone()]

    @tf.custom_gradient
    def collective(*tensors: Any) -> Any:
        *outputs, serial = run(forward, tensors, [*forms, (tf.int64, [])], name)

        def gradient(*given: Any) -> Any:
            if name is None:
                BACKEND.run(check_order, [serial], [(tf.int64, [])])
            pairs = zip(given, outputs, strict=True)
            dense = [
                tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
                for gradient, output in pairs
            ]
            return list(backward(dense, outputs))

        return outputs, gradient

    return list(collective(*inputs))
