"""Allreduce: every rank gets the reduction of all ranks' tensors.

It runs through `Reduction.allreduce`, as gradients do, unless the tensor is so small that it came with the requests.

Small sums that are matched in one cycle are fused, if the transport adds in a fixed order. See [Note: Batches]. On one
host an inline payload gives the same bits as shared memory does, so an asynchronous call leaves its payload out there,
and the tensor is copied only once its batch is known.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from horovod._core.engine import in_rank_order
from horovod._core.ops.base import DTYPES, TensorOperation, form_facts, form_of, is_usable_as_it_is, targets_for
from horovod._core.ops.reduction import Reduction, reduction_facts, reduction_of
from horovod._core.transport import CPU, FUSE_BELOW, Communicator, ReduceOp

_MOST_CACHED = 256


class CachedAllreduce(NamedTuple):
    """What follows from an allreduce's reduction and from the forms of its tensors."""

    spec: Hashable
    is_inline: bool = False
    batch: str | None = None
    can_linger: bool = False
    needs_payload: bool = False  # A transport could give other bits than the inline payloads do.


class Allreduce(TensorOperation):
    kind = "allreduce"
    _needs_payload: bool

    def __init__(
        self,
        communicator: Communicator,
        tensors: Sequence[Any],
        name: str | None,
        reduction: Reduction,
        in_place: bool,
        is_async: bool = False,
    ) -> None:
        if len(tensors) == 1 and is_usable_as_it_is(tensors[0]) and (name is None or type(name) is str):
            self.name, self.sources = name or None, [tensors[0]]  # This saves a third of a small call's time.
            self.targets = self.sources if in_place else targets_for(self.sources, False, self.kind)
        else:
            self._set_targets(in_place, self._set_sources(tensors, name, in_place))
        self.reduction, first = reduction, self.sources[0]
        key = (reduction.spec, first.dtype, first.shape) if len(self.sources) == 1 and self.order is None else None
        cached = communicator.cached_allreduces.get(key) or self._examine(communicator, key)
        self.spec, is_inline, batch, self.can_linger, self._needs_payload = cached
        if type(self) is Allreduce:  # A batch would skip the execute() of a subclass.
            self.batch = batch
        if is_inline and not (is_async and self.batch):
            self.detail = communicator.inline.payload_of(first)

    def _examine(self, communicator: Communicator, key: Hashable) -> CachedAllreduce:
        """Only one CPU tensor has a `key`, and only one that needs no scaling can go inline or join a batch."""
        reduction, source = self.reduction, self.sources[0]
        reduction.check(self.sources, self._words_for_errors())
        spec = reduction.spec, tuple(map(form_of, self.sources))
        if key is None or source.dtype not in reduction.direct_dtypes or not source.numel():
            return CachedAllreduce(spec)
        is_inline, is_small = self._fits_inline(communicator, source.nbytes), source.nbytes < FUSE_BELOW
        # A single float is added in double precision when it goes inline, so a transport would give other bits.
        needs_payload = is_inline and not (communicator.is_one_host and source.numel() > 1)
        # Min and Max are left out because their vector and scalar kernels may disagree about the sign of a zero.
        is_exact = reduction.fold == ReduceOp.Sum and (communicator.has_fixed_order or not source.is_floating_point())
        batch = f"{reduction.op.name} of {source.dtype}" if is_small and is_exact and not needs_payload else None
        if len(communicator.cached_allreduces) >= _MOST_CACHED:
            communicator.cached_allreduces.clear()
        cached = CachedAllreduce(spec, is_inline, batch, is_small, needs_payload and communicator.size > 2)
        return communicator.cached_allreduces.setdefault(key, cached)

    @classmethod
    def neutral(cls, communicator: Communicator, spec: Any, device_for: Callable[[str], torch.device]) -> Allreduce:
        """Build the allreduce of a rank that only shadows. Its tensors leave the result unchanged."""
        reduction = reduction_of(*spec[0])
        tensors = [
            torch.full(shape, reduction.neutral(DTYPES[dtype]), dtype=DTYPES[dtype], device=device_for(device))
            for dtype, device, shape in spec[1]
        ]
        return cls(communicator, tensors, None, reduction, in_place=True)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        reduction, payloads = self.reduction, [] if self.detail is None else in_rank_order(details)
        if self._needs_payload and (not payloads or None in payloads):  # Some rank's tensor was not ready to be read.
            payloads = communicator.allgather_object(communicator.inline.payload_of(self.sources[0]))
        if not payloads or None in payloads:
            reduction.allreduce(communicator, self.sources, self.targets)
        else:
            divisor = reduction.divisor(communicator.size)
            communicator.inline.holding(payloads).allreduce(self.sources[0], self.targets[0], reduction.fold, divisor)
        return self.targets

    def execute_batch(self, communicator: Communicator, operations: Sequence[Allreduce]) -> None:
        transport = communicator.transport(CPU)
        fold, divisor = self.reduction.fold, self.reduction.divisor(communicator.size)
        communicator.fuser.move_batch(
            transport,
            lambda source, target: transport.allreduce(source, target, fold, divisor),
            [operation.sources[0] for operation in operations],
            [operation.targets[0] for operation in operations],
        )
        for operation in operations:
            operation.result = operation.targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec[1]) | reduction_facts(spec[0])
