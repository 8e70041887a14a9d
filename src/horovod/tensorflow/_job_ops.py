"""Questions about the job as int32 tensors. A graph asks each time that it runs, so they follow an elastic reset."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from horovod._core import basics, is_initialized, registered
from horovod._errors import ArgumentError
from horovod._keras.backends.tensorflow import BACKEND, refuse_unsupported_graph, tf

_NOT_INITIALIZED, _UNKNOWN_SET = -1, -2


@BACKEND.unconverted
def ask(question: Callable[[], Any], name: str | None = None) -> Any:
    if tf.executing_eagerly():
        return tf.constant(int(question()), tf.int32)
    refuse_unsupported_graph()
    return tf.ensure_shape(tf.numpy_function(lambda: np.int32(question()), [], tf.int32, name=name), [])


@BACKEND.unconverted
def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """The number of ranks in a process set, by default the job."""

    def size() -> int | None:
        basics.size()  # raises before init()
        if process_set_id not in registered:
            raise ArgumentError(f"No process set has the id {process_set_id}. Register it with add_process_set().")
        return registered[process_set_id].size()

    return ask(size, name)


@BACKEND.unconverted
def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is in the process set and 0 if not; -1 before init(), and -2 if there is no such set."""

    def included() -> int | None:
        if not is_initialized():
            return _NOT_INITIALIZED
        return registered[process_set_id].included() if process_set_id in registered else _UNKNOWN_SET

    return ask(included, name)


def rank_op(name: str | None = None) -> Any:
    """As rank()."""
    return ask(basics.rank, name)


def local_rank_op(name: str | None = None) -> Any:
    """As local_rank()."""
    return ask(basics.local_rank, name)


def local_size_op(name: str | None = None) -> Any:
    """As local_size()."""
    return ask(basics.local_size, name)
