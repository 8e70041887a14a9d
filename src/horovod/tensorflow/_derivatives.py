"""Each collective on a list of dense tensors, with its gradient. The gradients are scaled as Horovod's are."""

from __future__ import annotations

import functools
from typing import Any

import torch

from horovod._core import (
    AVERAGE,
    SUM,
    Allgather,
    ProcessSet,
    ReduceOp,
    Reducescatter,
    Reduction,
    backward_name,
    engine_of,
)
from horovod._errors import ArgumentError
from horovod._keras import host
from horovod._keras.arrays import Form, with_any_rows
from horovod._keras.backends.tensorflow import tf
from horovod._keras.differentiable import Tensors, differentiable
from horovod._keras.explicit_graph import fixed_name, run
from horovod.tensorflow._job_ops import ask, rank_op


def _same(tensors: Tensors) -> list[Form]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]


def _any_rows(tensors: Tensors) -> list[Form]:
    return [(tensor.dtype, with_any_rows(tensor.shape)) for tensor in tensors]


def allreduce(tensors: Tensors, reduction: Reduction, name: str | None, process_set: ProcessSet) -> list[Any]:
    name = fixed_name(name, "allreduce", process_set)

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        if reduction.is_additive:
            return allreduce(gradients, reduction, backward_name(name), process_set)
        totals = allreduce(gradients, SUM, backward_name(name), process_set)
        stacks = allgather([tensor[None] for tensor in tensors], backward_name(name), process_set)
        place = ask(process_set.rank)
        return [total * _slope(stack, reduction)[place] for total, stack in zip(totals, stacks, strict=True)]

    forward = host.allreduce(reduction, name, process_set)
    return differentiable(forward, tensors, _same(tensors), backward, name, process_set)


def _slope(stack: Any, reduction: Reduction) -> Any:
    """Return the derivative of a Min, Max or Product over the first dimension with respect to each input."""
    if not stack.dtype.is_floating:
        return tf.zeros_like(stack)
    fold = {ReduceOp.Min: tf.reduce_min, ReduceOp.Max: tf.reduce_max, ReduceOp.Product: tf.reduce_prod}[reduction.op]
    with tf.GradientTape() as tape:
        tape.watch(stack)
        result = fold(stack * reduction.prescale, 0) * reduction.postscale
    return tape.gradient(result, stack)


def allgather(tensors: Tensors, name: str | None, process_set: ProcessSet) -> list[Any]:
    name = fixed_name(name, "allgather", process_set)

    def own_rows(name: str | None, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        engine, (*gradients, counts) = engine_of(process_set), inputs
        rows = engine.run(Allgather(engine.communicator, [counts[None]], name))[0].T.tolist()
        return engine.run(Reducescatter(engine.communicator, gradients, name, AVERAGE, rows))

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        counts = tf.stack([tf.reduce_prod(tf.shape(tensor)[:1]) for tensor in tensors])  # a scalar is one row
        back = fixed_name(backward_name(name), "allgather", process_set)
        parts = run(functools.partial(own_rows, back), [*gradients, counts], _any_rows(gradients), back)
        return [tf.reshape(part, tf.shape(tensor)) for part, tensor in zip(parts, tensors, strict=True)]

    return differentiable(host.allgather(name, process_set), tensors, _any_rows(tensors), backward, name, process_set)


def broadcast(tensors: Tensors, root_rank: int, name: str | None, process_set: ProcessSet) -> list[Any]:
    name = fixed_name(name, "broadcast", process_set)

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        means = allreduce(gradients, AVERAGE, backward_name(name), process_set)
        is_root = tf.equal(rank_op(), root_rank)
        return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]

    forward = host.broadcast(root_rank, name, process_set)
    return differentiable(forward, tensors, _same(tensors), backward, name, process_set)


def alltoall(tensor: Any, splits: Any, name: str | None, process_set: ProcessSet) -> list[Any]:
    name = fixed_name(name, "alltoall", process_set)

    def backward(gradients: Tensors, outputs: Tensors) -> Tensors:
        return [alltoall(gradients[0], outputs[1], backward_name(name), process_set)[0], None]

    forms = [*_any_rows([tensor]), (tf.int32, [None])]
    return differentiable(host.alltoall(name, process_set), [tensor, splits], forms, backward, name, process_set)


def reducescatter(tensors: Tensors, reduction: Reduction, name: str | None, process_set: ProcessSet) -> list[Any]:
    name = fixed_name(name, "reducescatter", process_set)

    def backward(gradients: Tensors, _: Tensors) -> Tensors:
        if not reduction.is_additive:
            raise ArgumentError(
                f"reducescatter with op={reduction.op.name} has no gradient. Slice an allreduce instead."
            )
        ranks = ask(process_set.size) if reduction.op == ReduceOp.Sum else 1
        scale = tf.cast(ranks, tf.float64) * (reduction.prescale * reduction.postscale)
        scaled = [gradient * tf.cast(scale, gradient.dtype) for gradient in gradients]
        return allgather(scaled, backward_name(name), process_set)

    forward = host.reducescatter(reduction, name, process_set)
    return differentiable(forward, tensors, _any_rows(tensors), backward, name, process_set)
