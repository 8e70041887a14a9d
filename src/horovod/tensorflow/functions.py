"""Sharing variables and Python objects."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from horovod._core import ProcessSet, elastic, global_process_set, objects
from horovod._errors import ArgumentError
from horovod._keras import host, trained_variables
from horovod._keras import variables as _variables
from horovod._keras.backends.tensorflow import BACKEND, NO_SESSIONS, refuse_unsupported_graph, tf

__all__ = ["allgather_object", "broadcast_object", "broadcast_object_fn", "broadcast_variables"]


@BACKEND.unconverted
def broadcast_variables(
    variables: Iterable[Any], root_rank: int, process_set: ProcessSet = global_process_set, inplace: bool = False
) -> None:
    """Assign the root's values to the variables. `inplace` changes nothing.

    An elastic job skips this on a newcomer and in a reset callback, since hvd.elastic.run is about to sync the state.
    """
    variables = list(variables)
    if strays := [variable for variable in variables if not hasattr(variable, "assign")]:
        raise ArgumentError(
            f"broadcast_variables needs variables, and got a {type(strays[0]).__name__}. Use broadcast()."
        )
    if not variables:
        warnings.warn("broadcast_variables got no variables. Call it once the model is built.", stacklevel=3)
    if tf.executing_eagerly():
        trained_variables.note_broadcast()
        if not elastic.is_awaiting_sync():
            _variables.broadcast(variables, root_rank, process_set)
    elif variables:
        send = host.broadcast(root_rank, "variables", process_set)

        def receive(tensors: list[Any]) -> Any:
            trained_variables.note_broadcast()
            return [tensor.clone() for tensor in tensors] if elastic.is_awaiting_sync() else send(tensors)

        tensors = [tf.convert_to_tensor(variable) for variable in variables]
        values = BACKEND.run(receive, tensors, [(tensor.dtype, tensor.shape) for tensor in tensors])
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _need_plain_python(what: str, session: Any) -> None:
    if session is not None:
        raise NotImplementedError(NO_SESSIONS)
    if not tf.executing_eagerly():
        refuse_unsupported_graph()
    if tf.inside_function():
        raise ArgumentError(f"{what} would run only while a tf.function is traced. Call it outside, or send a tensor.")


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return the root's object, which must be picklable."""
    _need_plain_python("broadcast_object", session)
    return objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0, session: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Callable[[Any], Any]:
    """Return broadcast_object with these arguments filled in."""
    _need_plain_python("broadcast_object_fn", session)
    return functools.partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: Any, session: Any = None, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Return every rank's object, in the order of the ranks."""
    _need_plain_python("allgather_object", session)
    return objects.allgather_object(obj, name, process_set)
