"""Changes to TensorFlow and Keras. Each function is given the library, which its caller has imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from horovod._core import is_initialized
from horovod._patches.wrapping import wrap


def order_gradient_graphs(tf: Any, handle: Any) -> None:
    """Patch TensorFlow to chain the ops that use the token variable in the graph of a gradient.

    TensorFlow orders the uses of a variable in a traced function, but not in its gradient, so two ranks could run two
    collectives in opposite orders. No public hook sees that graph being built.
    """

    def create_in_order(create: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        operation = create(graph, *args, **kwargs)
        if not graph._add_control_dependencies:
            captured = graph.function_captures.by_val_internal.get(id(handle))
            if captured is not None and any(tensor is captured for tensor in operation.inputs):
                operation._add_control_inputs(graph.control_outputs[-1:])
                graph.control_outputs.append(operation)
        return operation

    wrap(tf.__internal__.FuncGraph, "_create_op_internal", create_in_order)


def keep_auto_jit_off(keras: Any) -> None:
    """Keras 3 resolves jit_compile="auto" to XLA when TensorFlow sees a GPU, and XLA cannot call the engine."""

    def resolve_for_job(resolve: Any, model: Any) -> bool:
        is_trained_in_job = is_initialized() and getattr(model, "optimizer", None) is not None
        return not is_trained_in_job and resolve(model)

    wrap(keras.Model, "_resolve_auto_jit_compile", resolve_for_job)


def after_construction(kind: Any, callback: Callable[[Any], None]) -> None:
    """Pass each new object of a class, such as LossScaleOptimizer, to `callback`."""

    def initialize_and_report(initialize: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        callback(self)

    wrap(kind, "__init__", initialize_and_report)
