"""Collectives in a tf.Graph that a session runs.

Nothing orders such a graph's ops, so each collective is matched by a fixed name, and waits on a thread of its own.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from horovod._core import ProcessSet
from horovod._keras.arrays import Form, HostFunction, call_on_arrays
from horovod._keras.backends.tensorflow import BACKEND, in_explicit_graph, refuse_unsupported_graph, tf

_NOT_AT_TOP_LEVEL = (
    "In an explicit tf.Graph, a collective cannot be inside a tf.function, tf.cond or tf.while_loop, where one name "
    "could stand for several calls. Move it to the graph's top level, or call the tf.function with no tf.Graph open."
)
_call_ids = itertools.count()
_calls: dict[int, Callable[[], list[Any]]] = {}
_outcomes: dict[int, list[Any] | Exception] = {}


def _once_per_graph(make: Callable[[], Any]) -> Any:
    # The names are kept in a graph collection. It is freed with its graph, and is not exported unless its key is a
    # string.
    kept = tf.compat.v1.get_default_graph().get_collection_ref((make,))
    if not kept:
        kept.append(make())
    return kept[0]


def fixed_name(name: str | None, kind: str, process_set: ProcessSet) -> str | None:
    """In an explicit graph, a name that no other op of this kind and process set has. Elsewhere, `name`."""
    if not in_explicit_graph() or not isinstance(name, str | None):
        return name
    uses, key = _once_per_graph(collections.Counter), (name or None, kind, id(process_set))
    uses[key] += 1
    return name if name and uses[key] == 1 else f"{name or 'graph op'} #{uses[key]}"


def run(function: HostFunction, inputs: Sequence[Any], forms: Sequence[Form], name: str | None) -> list[Any]:
    """As BACKEND.run, but also in an explicit graph if `function` communicates under a fixed name."""
    if name is None or not in_explicit_graph():
        return BACKEND.run(function, inputs, forms)
    refuse_unsupported_graph()
    graph = tf.compat.v1.get_default_graph()
    if graph.building_function or graph._get_control_flow_context() is not None:
        raise NotImplementedError(_NOT_AT_TOP_LEVEL)
    call_id = tf.numpy_function(functools.partial(_deposit, function), list(inputs), tf.int64, name="HorovodStart")
    dtypes = [tf.as_dtype(dtype) for dtype, _ in forms]
    outputs = tf.numpy_function(_collect, [_call_on_own_thread(call_id)], dtypes, name="Horovod")
    for output, (_, shape) in zip(outputs, forms, strict=True):
        output.set_shape(shape)
    return list(outputs)


def _call_on_own_thread(call_id: Any) -> Any:
    """Run a function without holding an inter-op thread, which the op that a peer waits for may need.

    It runs as the map function of a dataset, because reading a dataset is asynchronous and uses a thread of its own.
    """
    scalar = {"output_types": [tf.int64], "output_shapes": [[]]}
    dataset = tf.raw_ops.MapDataset(
        input_dataset=tf.raw_ops.TensorDataset(components=[call_id], output_shapes=[[]]),
        other_arguments=[],
        f=_once_per_graph(_trace_call),
        use_inter_op_parallelism=False,
        **scalar,
    )
    return tf.raw_ops.DatasetToSingleElement(dataset=dataset, **scalar)[0]


def _trace_call() -> Any:
    traced = tf.function(lambda call_id: tf.numpy_function(_call, [call_id], tf.int64), autograph=False)
    return traced.get_concrete_function(tf.TensorSpec([], tf.int64))


def _deposit(function: HostFunction, *arrays: Any) -> Any:
    call_id = next(_call_ids)
    _calls[call_id] = functools.partial(call_on_arrays, function, *arrays)
    return np.int64(call_id)


def _call(call_id: Any) -> Any:
    try:
        _outcomes[int(call_id)] = _calls.pop(int(call_id))()
    except Exception as error:
        _outcomes[int(call_id)] = error
    return call_id


def _collect(call_id: Any) -> list[Any]:
    if isinstance(outcome := _outcomes.pop(int(call_id)), Exception):
        raise outcome
    return outcome
