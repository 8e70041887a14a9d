"""DistributedOptimizer, and loading a model that has one."""

from __future__ import annotations

from typing import Any

from horovod._core import ProcessSet, global_process_set
from horovod._core.exports import Average, Sum
from horovod._errors import ArgumentError
from horovod._keras import optimizer_patches
from horovod._keras.backends import backend_named
from horovod._keras.compression import Compression
from horovod._keras.gradients import Reducer, weights_of
from horovod._keras.library import backend, keras


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Make a Keras optimizer reduce gradients over the ranks before it applies them, and return it.

    With `backward_passes_per_step`, that many calls are added up (or averaged) and make one step. A step's gradients
    always travel together, so the devices and groups change nothing.
    """
    if not optimizer_patches.is_optimizer(optimizer):
        raise ArgumentError(
            f"DistributedOptimizer needs a Keras optimizer, such as keras.optimizers.SGD(0.01), and got {optimizer!r}. "
            "TensorFlow 1 optimizers are not supported; for a torch.optim optimizer, use horovod.torch."
        )
    if op not in (Average, Sum):
        raise ArgumentError(f"A Keras optimizer takes op=hvd.Average or op=hvd.Sum, not {op!r}.")
    reducer = Reducer(
        backend() if optimizer_patches.is_keras_3(optimizer) else backend_named("tensorflow"),
        name or "DistributedOptimizer",
        compression,
        sparse_as_dense,
        op,
        gradient_predivide_factor,
        groups,
        process_set,
        scale_local_gradients,
        backward_passes_per_step,
        average_aggregated_gradients,
    )
    optimizer_patches.distribute(optimizer, reducer)
    return optimizer


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """As DistributedOptimizer, but each rank trains its own `local_layers`.

    Their gradients are divided by the number of ranks, unless `scale_local_gradients` is false.
    """
    local = weights_of(local_layers)
    DistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense, gradient_predivide_factor, op,
        backward_passes_per_step, average_aggregated_gradients, 0, groups, process_set, scale_local_gradients,
    )  # fmt: skip
    for variable in local:
        optimizer.register_local_var(variable)
    return optimizer


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: Any = None,
    compression: Any = Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Load a Keras model, with its optimizer's state, and make that optimizer a distributed one.

    `custom_optimizers` lists optimizer classes that Keras does not know. The file says whether one is legacy.
    """
    known = {kind.__name__: kind for kind in custom_optimizers or ()} | dict(custom_objects or {})
    model = keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is not None:
        DistributedOptimizer(model.optimizer, compression=compression)
    if keras.backend.backend() == "tensorflow":
        from horovod._keras.sync_batch_norm import synchronize_again

        synchronize_again(model)
        model.jit_compile = False  # The file holds whatever "auto" resolved to where it was saved.
    return model
