"""The collectives, eager or in a graph. All that take tensors are differentiable.

Calls are matched across ranks by `name`, or by their order if they have none. Name scopes are no part of a name, and
tensors travel through the host's memory, so `ignore_name_scope` and the device arguments change nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from horovod._core import ProcessSet, Reduction, choose_op, global_process_set, reduction_of
from horovod._core.exports import Average, Sum
from horovod._keras.backends.tensorflow import BACKEND, in_explicit_graph, tf
from horovod._keras.compression import Compression
from horovod.tensorflow import _derivatives
from horovod.tensorflow._job_ops import ask


def _while_compressed(compression: Any, tensors: Sequence[Any], run: Callable[[list[Any]], list[Any]]) -> list[Any]:
    if not tensors:
        return []
    compressed, contexts = zip(*(compression.compress(tf.convert_to_tensor(tensor)) for tensor in tensors), strict=True)
    return [compression.decompress(*pair) for pair in zip(run(list(compressed)), contexts, strict=True)]


def _reduce_slices(slices: list[Any], reduction: Reduction, name: str | None, process_set: ProcessSet) -> list[Any]:
    if not slices:
        return []
    if reduction.op not in (Average, Sum) or (reduction.prescale, reduction.postscale) != (1, 1):
        raise NotImplementedError(
            "tf.IndexedSlices are reduced with op=Average or op=Sum, and without scale factors. "
            "Make the tensor dense with tf.convert_to_tensor() first."
        )
    parts = grouped_allgather(
        [part for indexed in slices for part in (indexed.values, indexed.indices)], name, False, process_set
    )
    values, indices = parts[::2], parts[1::2]
    if reduction.op == Average:
        size = ask(process_set.size)
        values = [value / tf.cast(size, value.dtype) for value in values]
    return [
        tf.IndexedSlices(*pair, indexed.dense_shape) for *pair, indexed in zip(values, indices, slices, strict=True)
    ]


@BACKEND.unconverted
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Return the mean of every rank's tensor or tf.IndexedSlices, or the reduction that `op` names."""
    factors = prescale_factor, postscale_factor
    return grouped_allreduce([tensor], average, "", "", compression, op, *factors, process_set, name=name)[0]


@BACKEND.unconverted
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """As allreduce, for a list in one operation."""
    tensors, reduction = list(tensors), reduction_of(choose_op(op, average), prescale_factor, postscale_factor)
    sparse = _reduce_slices(list(filter(BACKEND.is_sparse, tensors)), reduction, name, process_set)
    dense = _while_compressed(
        compression,
        [tensor for tensor in tensors if not BACKEND.is_sparse(tensor)],
        lambda compressed: _derivatives.allreduce(compressed, reduction, name, process_set),
    )
    return [(sparse if BACKEND.is_sparse(tensor) else dense).pop(0) for tensor in tensors]


@BACKEND.unconverted
def allgather(
    tensor: Any, name: str | None = None, ignore_name_scope: bool = False, process_set: ProcessSet = global_process_set
) -> Any:
    """Return every rank's tensor, joined along the first dimension, in which alone they may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set)[0]


@BACKEND.unconverted
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """As allgather, for a list in one operation."""
    dense = [tf.convert_to_tensor(tensor) for tensor in tensors]
    return dense and _derivatives.allgather(dense, name, process_set)


@BACKEND.unconverted
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's tensor."""
    return _derivatives.broadcast([tf.convert_to_tensor(tensor)], root_rank, name, process_set)[0]


@BACKEND.unconverted
def broadcast_(
    variables: Iterable[Any], root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Assign the root's values to a list of variables, and return those values."""
    variables = list(variables)
    tensors = [tf.convert_to_tensor(variable) for variable in variables]
    values = tensors and _derivatives.broadcast(tensors, root_rank, name, process_set)
    assignments = [variable.assign(value) for variable, value in zip(variables, values, strict=True)]
    if not in_explicit_graph():
        return values
    with tf.control_dependencies(assignments):  # a session runs only what its results need
        return [tf.identity(value) for value in values]


@BACKEND.unconverted
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[r]` rows to rank r, by default equal shares, and return the rows that arrive.

    With `splits`, the result is a pair: those rows, and how many came from each rank.
    """
    counts = tf.zeros([0], tf.int32) if splits is None else tf.convert_to_tensor(splits)
    rows, received = _derivatives.alltoall(tf.convert_to_tensor(tensor), counts, name, process_set)
    return rows if splits is None else (rows, received)


@BACKEND.unconverted
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Return this rank's rows of the reduction. The first ranks get any spare ones."""
    factors = prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], "", compression, op, process_set, *factors, name=name)[0]


@BACKEND.unconverted
def grouped_reducescatter(
    tensors: Iterable[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
) -> list[Any]:
    """As reducescatter, for a list in one operation."""
    reduction = reduction_of(op, prescale_factor, postscale_factor)
    return _while_compressed(
        compression, list(tensors), lambda each: _derivatives.reducescatter(each, reduction, name, process_set)
    )
