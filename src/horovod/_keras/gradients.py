"""Handing all of a step's gradients to the engine in one call, for tapes and optimizers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from horovod._core import ProcessSet, ReduceOp, check_process_set, gradient_op, reduction_of
from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod._keras import checks, process_sets
from horovod._keras.arrays import with_any_rows
from horovod._keras.backends import Backend
from horovod._keras.compression import Compression
from horovod._keras.exchange import Exchange, GradientPart, Source, StepSpec
from horovod._keras.trained_variables import TrainedVariables

# An elastic state looks here for gradients that have been accumulated and not yet applied.
accumulating: weakref.WeakSet[Reducer] = weakref.WeakSet()


class Reducer:
    def __init__(
        self,
        backend: Backend,
        name: str,
        compression: Any,
        sparse_as_dense: bool,
        op: Any,
        predivide: float,
        groups: Any,
        process_set: ProcessSet,
        scale_local_gradients: bool,
        passes: int = 1,
        average_passes: bool = False,
    ) -> None:
        op, is_fp16 = gradient_op(op, predivide), compression is Compression.fp16
        # The exchange applies fp16 itself, after it has accumulated the passes.
        self._compression = Compression.none if is_fp16 else compression
        if not (groups is None or isinstance(groups, list | tuple) or (isinstance(groups, int) and groups > 0)):
            raise ArgumentError(f"groups must be a positive number or a list of lists of variables, not {groups!r}.")
        passes = whole_count(passes, "backward_passes_per_step")
        if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
            raise ArgumentError(f"compression must be like hvd.Compression.fp16, not {compression!r}.")
        if passes > 1 and self._compression is not Compression.none:
            raise ArgumentError(
                "backward_passes_per_step works with Compression.none and Compression.fp16. With a compressor of "
                "your own, pass gradient_accumulation_steps to the Keras optimizer instead."
            )
        check_process_set(process_set)
        reduction = reduction_of(op, 1 / predivide, predivide)
        self.backend = backend
        self.exchange = Exchange(name, reduction, process_set, is_fp16, passes, average_passes, scale_local_gradients)
        self.local: dict[int, Any] = {}
        self.is_applying = False  # An optimizer's methods call each other, and only the outermost may reduce.
        self._densifies = sparse_as_dense or passes > 1 or op == ReduceOp.Adasum
        if passes > 1:
            accumulating.add(self)

    def add_local(self, variable: Any) -> None:
        self.local[self.backend.key(variable)] = variable

    def is_local(self, variable: Any) -> bool:
        return self.backend.key(variable) in self.local

    def _stays_sparse(self, gradient: Any) -> bool:
        return self.backend.is_sparse(gradient) and not self._densifies

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], skips_on_overflow: bool = False, optimizer: Any = None
    ) -> tuple[list[Any], Any]:
        """Return the gradients to apply, and a tensor that says whether this pass is the last of its step."""
        if len(gradients) != len(variables):
            raise ArgumentError(f"Got {len(gradients)} gradients for {len(variables)} variables. Pass one for each.")
        backend, sources, parts, inputs, shared, contexts = self.backend, [], [], [], [], {}
        for at, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            is_local, form = self.is_local(variable), ""
            if self._stays_sparse(gradient):
                parts += [GradientPart("values", is_local), GradientPart("indices", is_local)]
                inputs += [gradient.values, gradient.indices]
            else:
                tensor = backend.zeros_like(variable) if gradient is None else backend.convert(gradient)
                if is_local:
                    parts.append(GradientPart("dense", is_local))
                    inputs.append(tensor)
                else:
                    tensor, contexts[at] = self._compression.compress(tensor)
                    shared.append(tensor)
                    form = f"{getattr(variable.dtype, 'name', variable.dtype)} of shape {variable.shape}"
            label = getattr(variable, "path", None) or getattr(variable, "name", f"source {at}")
            sources.append(Source(backend.key(variable), label, form, gradient is not None))
        is_adasum = self.exchange.reduction.op == ReduceOp.Adasum  # Adasum's weights are per tensor.
        refuses_nan = checks.detects_nan() and not skips_on_overflow
        bundles, unbundle = (shared, list) if is_adasum or refuses_nan else backend.bundle(shared)
        parts, inputs = [GradientPart("dense", False)] * len(bundles) + parts, bundles + inputs

        replicated = [variable for variable in variables if not self.is_local(variable)]
        (extras, sample), write = backend.sampler(replicated), backend.writer(replicated)
        trained = TrainedVariables.of(replicated, optimizer)
        process_sets.note_step(trained, self.exchange.process_set)
        labels = tuple(source.label for source in sources if source.key not in self.local)
        is_traced = backend.is_tracing(inputs)
        step = StepSpec(sources, parts, is_traced, skips_on_overflow, labels, sample, write, refuses_nan, trained)
        forms = [
            (tensor.dtype, tensor.shape if part.kind == "dense" else with_any_rows(tensor.shape))
            for tensor, part in zip(inputs, parts, strict=True)
        ]
        forms += [("bool", (len(sources),)), ("bool", ())]
        *outputs, present, is_step = backend.run(functools.partial(self.exchange, step), [*inputs, *extras], forms)

        wanted = [source.is_present for source in sources] if step.is_traced else np.asarray(present).tolist()
        unbundled, others, reduced = iter(unbundle(outputs[: len(bundles)])), iter(outputs[len(bundles) :]), []
        for at, gradient in enumerate(gradients):
            if at in contexts:
                output = self._compression.decompress(next(unbundled), contexts[at])
            elif self._stays_sparse(gradient):
                output = type(gradient)(next(others), next(others), gradient.dense_shape)
            else:
                output = next(others)
            reduced.append(output if wanted[at] else None)
        return reduced, is_step


def weights_of(local_layers: Any) -> list[Any]:
    """The trainable weights of None, a layer, or a list of layers."""
    is_single = hasattr(local_layers, "trainable_weights") or not hasattr(local_layers, "__iter__")
    layers = [] if local_layers is None else [local_layers] if is_single else list(local_layers)
    for layer in layers:
        if not hasattr(layer, "trainable_weights"):
            raise ArgumentError(f"local_layers must be a Keras layer or a list of them, and has {layer!r}.")
        if not layer.built:
            raise ArgumentError(f"The local layer {layer.name!r} has no weights yet. Build the model first.")
    return [weight for layer in layers for weight in layer.trainable_weights]
