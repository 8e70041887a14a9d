"""The part of a step that runs in Python: accumulating passes and reducing."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import torch

from horovod._core import Allgather, Allreduce, Engine, ProcessSet, ReduceOp, Reduction, elastic, engine_of, progress
from horovod._errors import MismatchError
from horovod._keras import checks
from horovod._keras.backends.base import Sampler, Writer
from horovod._keras.trained_variables import TrainedVariables


class Source(NamedTuple):
    """A variable, or whatever else a gradient belongs to."""

    key: int
    label: str
    form: str  # its shape and dtype if its gradient goes into the allreduce, and otherwise empty
    is_present: bool  # If false, the gradient is None, and zeros are sent in its place.


class GradientPart(NamedTuple):
    """One tensor of a step. A sparse gradient has two, and small dense ones may share one."""

    kind: str  # "dense", "values" or "indices"
    is_local: bool


class StepSpec(NamedTuple):
    sources: list[Source]
    parts: list[GradientPart]
    is_traced: bool  # In a traced step, a gradient that is None cannot become a tensor.
    skips_on_overflow: bool
    shared_labels: tuple[str, ...]  # of the variables that are not local
    sample_weights: Sampler  # It selects from those variables.
    write_weight: Writer | None
    refuses_nan: bool  # If true, no two gradients share a part.
    trained: TrainedVariables


class _GradientAllreduce(Allreduce):
    """An allreduce that also compares each gradient's shape and dtype, which a concatenation of gradients hides."""

    def __init__(
        self, engine: Engine, tensors: list[torch.Tensor], name: str, reduction: Reduction, sources: list[Source]
    ) -> None:
        super().__init__(engine.communicator, tensors, name, reduction, in_place=False)
        self._gradients = sources
        spec: Any = self.spec
        self.spec = *spec, tuple([source.form for source in sources])

    def facts(self, spec: Any) -> dict[str, str]:  # type: ignore[override]
        forms = spec[2] if len(spec) > 2 else ()
        named = {f"the variable {gradient.label}": form for gradient, form in zip(self._gradients, forms, strict=False)}
        return {"the number of dense gradients": str(len(forms))} | named | super().facts(spec)


@dataclasses.dataclass
class _Passes:
    totals: list[torch.Tensor]
    present: list[bool]
    count: int = 0


@dataclasses.dataclass
class Exchange:
    name: str
    reduction: Reduction
    process_set: ProcessSet
    is_fp16: bool
    passes_per_step: int
    averages_passes: bool
    scales_local: bool
    waiting: dict[tuple[int, ...], _Passes] = dataclasses.field(default_factory=dict)

    def __call__(self, step: StepSpec, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return a tensor for each part, whether each source has a gradient, and whether the optimizer is to step."""
        tensors, extras = inputs[: len(step.parts)], inputs[len(step.parts) :]
        present = [source.is_present for source in step.sources]
        is_step = True
        if self.passes_per_step > 1:
            tensors, present, is_step = self._accumulate(step, tensors)
        if is_step:
            if step.refuses_nan:
                # The parts of the allreduce come first.
                sources = sorted(step.sources, key=lambda source: not source.form)
                values = [tensor for tensor, part in zip(tensors, step.parts, strict=True) if part.kind != "indices"]
                checks.refuse_nan(zip((source.label for source in sources), values, strict=True))
            if elastic.is_awaiting_sync() or not self.process_set.included() or self.process_set.size() == 1:
                tensors = [tensor.clone() for tensor in tensors]
            else:
                tensors, present = self._reduce(step, tensors, present, extras)
            progress.note_step()
        return [*tensors, torch.tensor(present, device="cpu"), torch.tensor(is_step, device="cpu")]

    def _accumulate(self, step: StepSpec, tensors: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[bool], bool]:
        key = tuple(source.key for source in step.sources)
        if key not in self.waiting:
            zeros = [
                torch.zeros_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)) for tensor in tensors
            ]
            self.waiting[key] = _Passes(zeros, [False] * len(step.sources))
        passes = self.waiting[key]
        passes.count += 1
        for at, tensor in enumerate(tensors):
            passes.totals[at] += tensor
        for at, source in enumerate(step.sources):
            passes.present[at] |= source.is_present
        if passes.count < self.passes_per_step:
            return [torch.empty_like(tensor) for tensor in tensors], passes.present, False
        del self.waiting[key]
        divisor = passes.count if self.averages_passes else 1
        totals = [total.div_(divisor).to(like.dtype) for total, like in zip(passes.totals, tensors, strict=True)]
        return totals, passes.present, True

    def _reduce(
        self, step: StepSpec, tensors: list[torch.Tensor], present: list[bool], extras: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[bool]]:
        engine, parts, results = engine_of(self.process_set), step.parts, list(tensors)
        local = [at for at, part in enumerate(parts) if part.is_local]
        dense = [at for at, part in enumerate(parts) if not part.is_local and part.kind == "dense"]
        sparse = [at for at, part in enumerate(parts) if not part.is_local and part.kind != "dense"]
        shared = {at: source for at, source in enumerate(step.sources) if source.form}

        own, read_weights = [tensors[at] for at in (*dense, *sparse)], functools.partial(step.sample_weights, extras)
        compares_weights = self.reduction.op != ReduceOp.Adasum
        checks.take_samples(
            engine, self.process_set, step.shared_labels, own, read_weights, step.write_weight, compares_weights
        )
        step.trained.count_step(engine)

        # The metadata is reduced like a gradient. It tells each rank which gradients exist on any rank, and whether one
        # has overflowed.
        has_overflow = step.skips_on_overflow and not all(tensors[at].isfinite().all() for at in local)
        facts = [has_overflow, *(present[at] for at in shared)]
        facts += [step.is_traced and not source.is_present for source in shared.values()]
        metadata = torch.tensor(facts, dtype=torch.float32, device="cpu")
        sent = [tensors[at].half() if self.is_fp16 and tensors[at].is_floating_point() else tensors[at] for at in dense]
        reduced, metadata = self._allreduce(engine, sent, metadata, [*shared.values()])
        overflows, *counts = metadata.tolist()

        present = list(present)
        for at, given, refused in zip(shared, counts, counts[len(shared) :], strict=False):
            if given and refused:
                raise MismatchError(
                    f"The gradient of {shared[at].label} is None in some ranks' traced step and not in others'. Make "
                    "the loss depend on it on every rank, or pass unconnected_gradients='zero' to tape.gradient()."
                )
            present[at] = bool(given)
        for at, tensor in zip(dense, reduced, strict=True):
            results[at] = tensor.to(tensors[at].dtype)
        if sparse:
            gathered = self._gather(engine, [tensors[at] for at in sparse])
            for at, tensor in zip(sparse, gathered, strict=True):
                is_values = parts[at].kind == "values"
                results[at] = tensor.div_(self.reduction.divisor(len(engine.ranks))) if is_values else tensor
        for at in local:
            is_scaled = self.scales_local and parts[at].kind != "indices"
            results[at] = tensors[at] / len(engine.ranks) if is_scaled else tensors[at].clone()
        if overflows:  # A local gradient has overflowed. All ranks get NaNs, or only that rank would skip the step.
            for result in filter(torch.is_floating_point, results):
                result.fill_(math.nan)
        return results, present

    def _gather(self, engine: Engine, sparse_parts: list[torch.Tensor]) -> Any:
        try:
            return engine.run(Allgather(engine.communicator, sparse_parts, self.name))
        except MismatchError as error:
            raise MismatchError(
                f"{error} This allgather is of sparse gradients, such as an Embedding's. To do without it, pass "
                "sparse_as_dense=True."
            ) from None

    def _allreduce(
        self, engine: Engine, gradients: list[torch.Tensor], metadata: torch.Tensor, sources: list[Source]
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Reduce the gradients and the metadata, which is a CPU tensor. On the CPU, one allreduce serves both."""
        name, reduction = self.name, self.reduction
        if all(gradient.is_cpu for gradient in gradients):
            operation = _GradientAllreduce(engine, [*gradients, metadata], name, reduction, sources)
            *reduced, metadata = engine.run(operation)
            return reduced, metadata
        # Reading the metadata back from a GPU would make the host wait for the backward pass in every step.
        (metadata,) = engine.run(_GradientAllreduce(engine, [metadata], f"{name}.metadata", reduction, sources))
        return engine.run(Allreduce(engine.communicator, gradients, name, reduction, in_place=False)), metadata
