"""The collectives of horovod.keras. Each takes a number, an array or a tensor, and returns the back end's tensor."""

from __future__ import annotations

from typing import Any

from horovod._core import ProcessSet, choose_op, global_process_set, objects, reduction_of
from horovod._core.exports import Average
from horovod._keras import host
from horovod._keras.arrays import HostFunction
from horovod._keras.compression import Compression
from horovod._keras.library import backend, keras


def _tensor(value: Any) -> Any:
    return keras.ops.convert_to_tensor(value) if hasattr(keras, "ops") else backend().convert(value)


def _run(function: HostFunction, tensor: Any, keeps_shape: bool) -> Any:
    return backend().run(function, [tensor], [(tensor.dtype, tensor.shape if keeps_shape else None)])[0]


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = Compression.none,
) -> Any:
    """Return the mean of every rank's value, or the reduction that `op` names."""
    reduction = reduction_of(choose_op(op, average), prescale_factor, postscale_factor)
    tensor, context = compression.compress(_tensor(value))
    return compression.decompress(_run(host.allreduce(reduction, name, global_process_set), tensor, True), context)


def allgather(value: Any, name: str | None = None) -> Any:
    """Return every rank's value, joined along the first dimension."""
    return _run(host.allgather(name, global_process_set), _tensor(value), False)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Return the root's value."""
    return _run(host.broadcast(root_rank, name, global_process_set), _tensor(value), True)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Return this rank's rows of the reduction."""
    return _run(host.reducescatter(reduction_of(op), name, global_process_set), _tensor(value), False)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the root's object, which must be picklable."""
    backend().settle()
    return objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set) -> list[Any]:
    """Return every rank's object, in the order of the ranks."""
    backend().settle()
    return objects.allgather_object(obj, name, process_set)


def broadcast_global_variables(root_rank: int) -> None:
    """Always raises: only TensorFlow 1 has global variables."""
    raise NotImplementedError(
        "broadcast_global_variables() needs a TensorFlow 1 session, which Roundel does not support. Use "
        "hvd.callbacks.BroadcastGlobalVariablesCallback(0), or hvd.broadcast_variables(model.variables, root_rank=0)."
    )
