"""Each collective as a function that autograd can differentiate. The gradients are scaled as Horovod's are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core import (
    AVERAGE,
    SUM,
    Allgather,
    Allreduce,
    Alltoall,
    Broadcast,
    Engine,
    ReduceOp,
    Reducescatter,
    Reduction,
    backward_name,
)
from horovod._errors import ArgumentError

Tensors = Sequence[torch.Tensor]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Tensors], backward: Callable[[Tensors], Tensors], *_: Any) -> Any:
        ctx.backward_of = backward
        return tuple(forward())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return None, None, *ctx.backward_of(gradients)


def _run(engine: Engine, operation: Any, inputs: Tensors, backward: Callable[[Tensors], Tensors]) -> Tensors:
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return engine.run(operation)

    def forward() -> Tensors:
        # Return aliases. Otherwise the graph would hold the operation, which holds the graph's outputs, in a cycle.
        return [output.detach() for output in engine.run(operation)]

    return _Collective.apply(forward, backward, *inputs)


def allreduce(engine: Engine, tensors: Tensors, name: str | None, reduction: Reduction) -> Tensors:
    operation = Allreduce(engine.communicator, tensors, name, reduction, in_place=False)
    if reduction.is_additive:
        return _run(engine, operation, tensors, lambda each: allreduce(engine, each, backward_name(name), reduction))

    def backward(gradients: Tensors) -> Tensors:
        totals = allreduce(engine, gradients, backward_name(name), SUM)
        own = [source[None] for source in operation.sources]
        inputs = engine.run(Allgather(engine.communicator, own, backward_name(name)))
        slopes = [_slope(stack, reduction)[engine.communicator.rank] for stack in inputs]
        return [total * slope for total, slope in zip(totals, slopes, strict=True)]

    return _run(engine, operation, tensors, backward)


def _slope(stack: torch.Tensor, reduction: Reduction) -> torch.Tensor:
    """Return the derivative of a Min, Max or Product over the first dimension with respect to each input."""
    if not stack.is_floating_point():
        return torch.zeros_like(stack)
    fold: Any = {ReduceOp.Min: torch.amin, ReduceOp.Max: torch.amax, ReduceOp.Product: torch.prod}[reduction.op]
    with torch.enable_grad():
        result = fold(stack.requires_grad_() * reduction.prescale, 0) * reduction.postscale
        return torch.autograd.grad(result.sum(), stack)[0]


def allgather(engine: Engine, tensors: Tensors, name: str | None) -> Tensors:
    operation = Allgather(engine.communicator, tensors, name)
    # A derivative needs only these, and should not keep the tensors alive.
    rows, shapes = operation.rows, [tensor.shape for tensor in tensors]

    def backward(gradients: Tensors) -> Tensors:
        parts = reducescatter(engine, gradients, backward_name(name), AVERAGE, rows)
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    return _run(engine, operation, tensors, backward)


def broadcast(engine: Engine, tensor: torch.Tensor, name: str | None, root: tuple[int, int]) -> torch.Tensor:
    def backward(gradients: Tensors) -> Tensors:
        (mean,) = allreduce(engine, gradients, backward_name(name), AVERAGE)
        return [mean if engine.communicator.rank == root[1] else mean * 0]

    return _run(engine, Broadcast(engine.communicator, [tensor], name, root, in_place=False), [tensor], backward)[0]


def alltoall(engine: Engine, tensor: torch.Tensor, name: str | None, splits: Any) -> Tensors:
    def backward(gradients: Tensors) -> Tensors:
        return alltoall(engine, gradients[0], backward_name(name), received_rows)[:1]

    outputs = _run(engine, Alltoall(engine.communicator, tensor, name, splits), [tensor], backward)
    received_rows = outputs[1].tolist()
    return outputs


def reducescatter(
    engine: Engine, tensors: Tensors, name: str | None, reduction: Reduction, rows: Sequence[Sequence[int]] = ()
) -> Tensors:
    def backward(gradients: Tensors) -> Tensors:
        if not reduction.is_additive:
            raise ArgumentError(
                f"reducescatter with op={reduction.op.name} has no gradient. Slice an allreduce instead."
            )
        count = engine.communicator.size if reduction.op == ReduceOp.Sum else 1
        scale = reduction.prescale * reduction.postscale * count
        return allgather(engine, [gradient * scale for gradient in gradients], backward_name(name))

    return _run(engine, Reducescatter(engine.communicator, tensors, name, reduction, rows), tensors, backward)
