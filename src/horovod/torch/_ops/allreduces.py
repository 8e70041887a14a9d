"""The forms of allreduce.

`op` is Average unless given; `average` is the older way to choose between that and Sum. Each rank's tensor is
multiplied by `prescale_factor`, and the result by `postscale_factor`. Calls are matched across ranks by `name`,
or by their order if they have none. A MismatchError is raised on every rank if the shapes, dtypes or ops differ.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from horovod._core import (
    Allreduce,
    Engine,
    ProcessSet,
    SparseAllreduce,
    choose_op,
    engine_of,
    global_process_set,
    reduction_of,
)
from horovod.torch._ops import derivatives
from horovod.torch._ops.handles import FIRST, Handle, start, synchronize
from horovod.torch.compression import Compression, _while_compressed


def _prepare(
    tensors: list[Tensor],
    average: bool | None,
    name: str | None,
    op: int | None,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    in_place: bool,
    is_async: bool = True,
) -> tuple[Engine, Allreduce]:
    if op is None or average is not None:
        op = choose_op(op, average)
    engine, reduction = engine_of(process_set), reduction_of(op, prescale, postscale)
    return engine, Allreduce(engine.communicator, tensors, name, reduction, in_place, is_async)


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return the reduction of every rank's `tensor`, with the same bits on all. Differentiable."""
    options = average, name, compression, op, prescale_factor, postscale_factor, process_set
    return grouped_allreduce([tensor], *options)[0]


def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """allreduce() for a list of tensors, as one operation."""
    engine, reduction = engine_of(process_set), reduction_of(choose_op(op, average), prescale_factor, postscale_factor)
    return _while_compressed(compression, tensors, lambda each: derivatives.allreduce(engine, each, name, reduction))


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """allreduce() in place. Returns `tensor`."""
    engine, operation = _prepare(
        [tensor], average, name, op, prescale_factor, postscale_factor, process_set, True, False
    )
    engine.run(operation)
    return tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start an allreduce(). Leave `tensor` unchanged until the handle is done."""
    prepared = _prepare([tensor], average, name, op, prescale_factor, postscale_factor, process_set, False)
    return start(*prepared, FIRST)


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start an allreduce_(). Leave `tensor` alone until the handle is done."""
    engine, operation = _prepare([tensor], average, name, op, prescale_factor, postscale_factor, process_set, True)
    engine.submit(operation)
    return Handle(engine, operation, FIRST if operation.targets[0] is tensor else lambda _: tensor)


def grouped_allreduce_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """grouped_allreduce() in place. Returns the tensors."""
    group = list(tensors)
    engine, operation = _prepare(group, average, name, op, prescale_factor, postscale_factor, process_set, True, False)
    engine.run(operation)
    return group


def grouped_allreduce_async(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start a grouped_allreduce()."""
    prepared = _prepare(list(tensors), average, name, op, prescale_factor, postscale_factor, process_set, False)
    return start(*prepared, list)


def grouped_allreduce_async_(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Start a grouped_allreduce_()."""
    group = list(tensors)
    prepared = _prepare(group, average, name, op, prescale_factor, postscale_factor, process_set, True)
    return start(*prepared, lambda _: group)


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Start a Sum or Average of sparse COO tensors. Call what it returns to wait for the result."""
    handle = start(engine_of(process_set), SparseAllreduce(tensor, name, reduction_of(op)), FIRST)
    return lambda: synchronize(handle)
