"""Changes to TensorFlow and Keras. Each function is given the library, which its caller has imported."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from horovod._core import is_initialized


def order_gradient_graphs(tf: Any, handle: Any) -> None:
    """Patch TensorFlow to chain the ops that use the token variable in the graph of a gradient.

    TensorFlow orders the uses of a variable in a traced function, but not in its gradient, so two ranks could run two
    collectives in opposite orders. No public hook sees that graph being built.
    """
    create = tf.__internal__.FuncGraph._create_op_internal

    @functools.wraps(create)
    def create_in_order(graph: Any, *args: Any, **kwargs: Any) -> Any:
        operation = create(graph, *args, **kwargs)
        if not graph._add_control_dependencies:
            captured = graph.function_captures.by_val_internal.get(id(handle))
            if captured is not None and any(tensor is captured for tensor in operation.inputs):
                operation._add_control_inputs(graph.control_outputs[-1:])
                graph.control_outputs.append(operation)
        return operation

    tf.__internal__.FuncGraph._create_op_internal = create_in_order


def keep_auto_jit_off(keras: Any) -> None:
    """Keras 3 resolves jit_compile="auto" to XLA when TensorFlow sees a GPU, and XLA cannot call the engine."""
    resolve = keras.Model._resolve_auto_jit_compile

    @functools.wraps(resolve)
    def resolve_for_job(model: Any) -> bool:
        is_trained_in_job = is_initialized() and getattr(model, "optimizer", None) is not None
        return not is_trained_in_job and resolve(model)

    keras.Model._resolve_auto_jit_compile = resolve_for_job


def after_construction(kind: Any, callback: Callable[[Any], None]) -> None:
    """Pass each new object of a class, such as LossScaleOptimizer, to `callback`."""
    initialize = kind.__init__

    @functools.wraps(initialize)
    def initialize_and_report(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        callback(self)

    kind.__init__ = initialize_and_report
