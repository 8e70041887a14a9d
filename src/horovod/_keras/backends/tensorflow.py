"""TensorFlow, eager and inside tf.function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from horovod import _errors
from horovod._extras import require
from horovod._keras.arrays import Form, HostFunction, call_on_arrays, to_numpy
from horovod._keras.backends.base import Backend, Sampler, Unbundler, Writer
from horovod._patches.keras import order_gradient_graphs

tf = require("tensorflow", extra="tensorflow")

NO_SESSIONS = (
    "Roundel does not support TensorFlow 1 programs. Leave eager execution on, put the step in a "
    "tf.function, and use hvd.DistributedGradientTape and hvd.broadcast_variables(model.variables, root_rank=0)."
)
_ONLY_COLLECTIVES = (
    "In an explicit tf.Graph, Roundel supports only the collectives of horovod.tensorflow. Use grouped_allreduce() "
    "for gradients and broadcast_() for variables, or leave the tf.Graph and put the step in a tf.function."
)
_NO_XLA = (
    "XLA cannot compile a Horovod operation. Leave out jit_compile=True here (in Model.compile, pass "
    "jit_compile=False), and put it on an inner tf.function that computes the loss or the local gradients."
)
_MOST_BUNDLED_ELEMENTS = 1 << 15  # Above this, concatenating a tensor costs more than passing it to Python separately.
_FailedPrecondition: Any = tf.errors.FailedPreconditionError
_InvalidArgument: Any = tf.errors.InvalidArgumentError


# These have the names of Roundel's own, since a traceback shows the name, and an elastic job's launcher goes by it.
class MismatchError(_FailedPrecondition, _errors.MismatchError):
    """It has both types, so a handler for TensorFlow's error, which Horovod raises, or for Roundel's catches it."""


class ArgumentError(_InvalidArgument, _errors.ArgumentError):
    """Like MismatchError, it has both TensorFlow's type and Roundel's."""


def in_explicit_graph() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


def refuse_unsupported_graph() -> None:
    from tensorflow.python.eager import context

    if context.default_execution_mode == context.GRAPH_MODE:  # after disable_eager_execution()
        raise NotImplementedError(NO_SESSIONS)
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(_NO_XLA)


@functools.cache
def _token() -> Any:
    with tf.init_scope(), tf.device("/cpu:0"):
        token = tf.Variable(False, trainable=False, name="horovod_token")
    order_gradient_graphs(tf, token.handle)
    return token


def _handle_in(graph: Any) -> Any:
    """Return the token variable's handle as a graph has captured it, directly or from the graph around it."""
    handle = _token().handle
    if not isinstance(graph, tf.__internal__.FuncGraph):
        return handle
    if id(handle) not in graph.function_captures.by_val_internal:
        handle = _handle_in(graph.outer_graph)
    return graph.capture(handle)


def _write_token() -> Any:
    # The gradient of a branch or a loop can reach a variable only through its forward graph.
    forward = getattr(tf.compat.v1.get_default_graph(), "_forward_graph", None)
    if forward is None:
        return _token().assign(True, read_value=False)
    return tf.raw_ops.AssignVariableOp(resource=_handle_in(forward), value=True)


def _add_in_order(function: HostFunction, inputs: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
    """Add a call of `function` to the graph, ordered after all earlier collectives.

    A collective blocks its thread, so every rank must run a graph's collectives in one order. A write to one token
    variable before and after each orders them, and also the calls, branches and loops that contain them.
    """
    with tf.control_dependencies([_write_token()]):
        call = functools.partial(call_on_arrays, function)
        outputs = tf.numpy_function(call, list(inputs), [tf.as_dtype(dtype) for dtype, _ in forms], name="Horovod")
    with tf.control_dependencies(outputs[:1]):
        _write_token()
    for output, (_, shape) in zip(outputs, forms, strict=True):
        output.set_shape(shape)
    return list(outputs)


class TensorFlow(Backend):
    def run(self, function: HostFunction, inputs: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
        if not tf.executing_eagerly():
            refuse_unsupported_graph()
            if in_explicit_graph():
                raise NotImplementedError(_ONLY_COLLECTIVES)
            return _add_in_order(function, inputs, forms)
        try:
            return [tf.convert_to_tensor(array) for array in call_on_arrays(function, *inputs)]
        except _errors.MismatchError as error:
            raise MismatchError(None, None, str(error)) from None
        except _errors.ArgumentError as error:
            raise ArgumentError(None, None, str(error)) from None

    def bundle(self, tensors: Sequence[Any]) -> tuple[list[Any], Unbundler]:
        alone: list[int] = []
        groups: dict[Any, list[int]] = {}
        sizes = [tensor.shape.num_elements() for tensor in tensors]
        for at, size in enumerate(sizes):
            is_small = size is not None and size <= _MOST_BUNDLED_ELEMENTS
            (groups.setdefault(tensors[at].dtype, []) if is_small else alone).append(at)

        def unbundle(bundles: Sequence[Any]) -> list[Any]:
            results = dict(zip(alone, bundles, strict=False))
            for group, bundle in zip(groups.values(), bundles[len(alone) :], strict=True):
                for at, piece in zip(group, tf.split(bundle, [sizes[at] for at in group]), strict=True):
                    results[at] = tf.reshape(piece, tensors[at].shape)
            return [results[at] for at in range(len(tensors))]

        joined = [tf.concat([tf.reshape(tensors[at], [-1]) for at in group], 0) for group in groups.values()]
        return [*(tensors[at] for at in alone), *joined], unbundle

    def convert(self, value: Any) -> Any:
        return tf.convert_to_tensor(value)

    def cast(self, tensor: Any, dtype: Any) -> Any:
        return tf.cast(tensor, dtype)

    def is_floating(self, tensor: Any) -> bool:
        return tf.as_dtype(tensor.dtype).is_floating

    def zeros_like(self, variable: Any) -> Any:
        return tf.zeros_like(variable)

    def is_tracing(self, tensors: Sequence[Any]) -> bool:
        return not tf.executing_eagerly()

    def is_sparse(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.IndexedSlices)

    def cond(self, flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return tf.cond(flag, if_true, if_false)

    def key(self, variable: Any) -> int:
        return id(_unwrapped(variable))

    def sampler(self, variables: Sequence[Any]) -> tuple[list[Any], Sampler]:
        return super().sampler(
            [variable if isinstance(variable, tf.Variable) else None for variable in map(_unwrapped, variables)]
        )

    def writer(self, variables: Sequence[Any]) -> Writer | None:
        return lambda at, values: _unwrapped(variables[at]).assign(to_numpy(values))

    def outside_graph(self, function: Callable[[], None]) -> None:
        with tf.init_scope():
            function()

    def unconverted(self, function: Any) -> Any:
        return tf.autograph.experimental.do_not_convert(function)


def _unwrapped(variable: Any) -> Any:
    """Return the tf.Variable inside a Keras 3 variable. Any other value is returned as it is."""
    value = getattr(variable, "value", None)
    return value if isinstance(value, tf.Variable) else variable


BACKEND = TensorFlow()
