"""Gradient tapes and optimizers that reduce over the ranks."""

from __future__ import annotations

from typing import Any

from horovod._core import ProcessSet, global_process_set
from horovod._core.exports import Average
from horovod._errors import ArgumentError
from horovod._keras import optimizer as keras_optimizer
from horovod._keras.backends.tensorflow import BACKEND, NO_SESSIONS, tf
from horovod._keras.compression import Compression
from horovod._keras.gradients import Reducer, weights_of

_GradientTape: Any = tf.GradientTape


class _DistributedTape(_GradientTape):
    """A view of a tape. The two share everything that is recorded, before or after the view is made."""

    __slots__ = ("_reducer", "_source_tape")

    def __init__(self, tape: Any, reducer: Reducer) -> None:
        object.__setattr__(self, "__dict__", tape.__dict__)
        self._source_tape: Any = tape._source_tape if isinstance(tape, _DistributedTape) else tape
        self._reducer = reducer

    def register_local_source(self, source: Any) -> None:
        """Keep a source's gradient out of the reduction."""
        self._reducer.add_local(source)

    @BACKEND.unconverted
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """As tf.GradientTape.gradient, reduced over the ranks."""
        flat = tf.nest.flatten(sources)
        gradients = self._source_tape.gradient(target, flat, output_gradients, unconnected_gradients)
        return tf.nest.pack_sequence_as(sources, flat and self._reducer.reduce(gradients, flat)[0])

    @BACKEND.unconverted
    def get_local_and_global_gradients(
        self, target: Any, sources: Any, output_gradients: Any = None, use_generic_names: bool = False
    ) -> tuple[list[Any], list[Any]]:
        """Return (source, gradient) pairs in two lists: those of the local sources, and the rest."""
        flat = tf.nest.flatten(sources)
        pairs = list(zip(flat, self.gradient(target, flat, output_gradients), strict=True))
        is_local = self._reducer.is_local
        return [pair for pair in pairs if is_local(pair[0])], [pair for pair in pairs if not is_local(pair[0])]


@BACKEND.unconverted
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Return a tape whose gradient() gives the mean over the ranks, or the reduction that `op` names.

    One call's gradients always travel together through the host's memory, so the devices and groups change nothing.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise ArgumentError(f"DistributedGradientTape needs a tf.GradientTape, and got {gradtape!r}.")
    options = compression, sparse_as_dense, op, gradient_predivide_factor, groups, process_set, scale_local_gradients
    return _DistributedTape(gradtape, Reducer(BACKEND, "DistributedGradientTape", *options))


@BACKEND.unconverted
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """As DistributedGradientTape, but each rank trains its own `local_layers`.

    Their gradients are divided by the number of ranks, unless `scale_local_gradients` is false.
    """
    tape = DistributedGradientTape(
        gradtape, device_dense, device_sparse, compression, sparse_as_dense, op, gradient_predivide_factor, num_groups,
        groups, process_set, scale_local_gradients,
    )  # fmt: skip
    for weight in weights_of(local_layers):
        tape.register_local_source(weight)
    return tape


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """As horovod.keras.DistributedOptimizer, with the arguments in this module's order."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise NotImplementedError(f"{NO_SESSIONS} Replace {type(optimizer).__name__} with a Keras optimizer.")
    return keras_optimizer.DistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor, op,
        backward_passes_per_step, average_aggregated_gradients, num_groups, groups, process_set, scale_local_gradients,
    )  # fmt: skip


def BroadcastGlobalVariablesHook(root_rank: int, device: str = "") -> Any:
    """Always raises: only TensorFlow 1 has session hooks."""
    raise NotImplementedError(NO_SESSIONS)
