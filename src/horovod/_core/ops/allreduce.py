"""Allreduce: every rank gets the reduction of all ranks' tensors.

One CPU tensor that needs no scaling gets a plan. The plan says whether its bytes go as an inline payload or through the
CPU's transport, and lets the next allreduce of the same form skip its checks. Everything else, such as a group or a
CUDA tensor, goes through `Reduction.allreduce`.

Small sums that are matched in one cycle are fused, if the transport adds in a fixed order. See [Note: Batches]. On one
host an inline payload gives the same bits as shared memory does, so an asynchronous call leaves its payload out there,
and the tensor is copied only once its batch is known.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from ctypes import string_at
from typing import Any, NamedTuple

import torch

from horovod._core.engine import in_rank_order
from horovod._core.ops.base import DTYPES, TensorOperation, form_facts, form_of, usable
from horovod._core.ops.reduction import Reduction, reduction_facts, reduction_of
from horovod._core.transport import CPU, FUSE_BELOW, Communicator, ReduceOp, Transport

_MOST_PLANS = 256


class _AllreducePlan(NamedTuple):
    """What all allreduces of one CPU tensor with the same op, dtype and shape have in common.

    Only a reduction that needs no scaling and no change of dtype has a plan.
    """

    reduction: Reduction
    spec: Hashable
    divisor: int
    inline_bytes: int  # the size of the inline payload, or 0 if the tensor goes through a transport
    batch: str | None
    can_linger: bool


class Allreduce(TensorOperation):
    kind = "allreduce"
    _divisor = 1  # is set if the reduction has a plan
    _is_planned = False  # from_plan() built it without an inline payload
    _is_unchecked = False  # the tensor may be an inference tensor, or lazily negated

    def __init__(
        self, communicator: Communicator, tensors: Sequence[Any], name: str | None, reduction: Reduction, in_place: bool
    ) -> None:
        what = self._set_sources(tensors, name, in_place)
        sources, first = self.sources, self.sources[0]
        self.reduction = reduction
        self._set_targets(in_place, what)
        reduction.check(sources, what)
        self.spec = reduction.spec, tuple(map(form_of, sources))
        if len(sources) == 1 and first.is_cpu and first.dtype in reduction.direct_dtypes and first.numel():
            self.detail = self._payload(communicator)
            plans, key = communicator.allreduce_plans, (reduction.op, first.dtype, first.shape)
            if (plan := plans.get(key)) is None:
                if len(plans) >= _MOST_PLANS:
                    plans.clear()
                plan = plans[key] = self._plan(communicator)
            self._divisor, self.can_linger = plan.divisor, plan.can_linger
            if type(self) is Allreduce:  # A batch would skip the execute() of a subclass.
                self.batch = plan.batch

    def _plan(self, communicator: Communicator) -> _AllreducePlan:
        reduction, source, inline_bytes = self.reduction, self.sources[0], len(self.detail or b"")
        is_small = source.nbytes < FUSE_BELOW
        # A single float is added in double precision when it goes inline, so a transport would give other bits.
        needs_payload = inline_bytes and not (communicator.is_one_host and source.numel() > 1)
        # Min and Max are left out because their vector and scalar kernels may disagree about the sign of a zero.
        is_exact = reduction.fold == ReduceOp.Sum and (communicator.has_fixed_order or not source.is_floating_point())
        batch = f"{reduction.op.name} of {source.dtype}" if is_small and is_exact and not needs_payload else None
        divisor = reduction.divisor(communicator.size)
        return _AllreducePlan(reduction, self.spec, divisor, inline_bytes, batch, is_small)

    @staticmethod
    def from_plan(
        communicator: Communicator, tensor: Any, name: Any, op: Any, in_place: bool, is_async: bool = False
    ) -> Allreduce | None:
        """Build an unscaled allreduce from the plan of an earlier one. Return None if the constructor is needed.

        This second way exists because it skips the constructor's checks. Without it, a 4-byte allreduce between two
        ranks of one host takes about 1.6 times as long.
        """
        if type(tensor) is not torch.Tensor or not (name is None or type(name) is str):
            return None
        try:
            plan = communicator.allreduce_plans.get((op, tensor.dtype, tensor.shape))
            if plan is None or not tensor.is_cpu or not tensor.is_contiguous():
                return None
        except (TypeError, RuntimeError):  # The op is not hashable, or the tensor is sparse or nested.
            return None
        if tensor.requires_grad or not (address := tensor.data_ptr()):
            return None
        self = object.__new__(Allreduce)
        self.reduction, self.spec, self._divisor, inline_bytes, self.batch, self.can_linger = plan
        self.name, self.sources = name or None, [tensor]
        if is_async and self.batch:
            if in_place:
                # The two checks below release the GIL, which would let the progress thread interrupt a burst. A batch
                # can do without them, and execute() makes up for them.
                self.targets, self._is_unchecked = self.sources, True
                return self
            inline_bytes = 0
        if tensor.is_neg() or tensor.is_inference() or (not in_place and torch.is_inference_mode_enabled()):
            return None
        self.targets = self.sources if in_place else [torch.empty_like(tensor)]
        if inline_bytes:
            self.detail = string_at(address, inline_bytes)
        else:
            self._is_planned = True
        return self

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
        source, target = self.sources[0], self.targets[0]
        if self.detail is not None and None not in (payloads := in_rank_order(details)):
            transport: Transport = communicator.inline.holding(payloads)
        elif self._is_planned:
            # The tensors are contiguous, and need neither scaling nor fusion. Going through Reduction.allreduce all
            # the same would make a 64 KiB allreduce on one host about a tenth slower.
            transport = communicator.transport(CPU)
            if source.ndim != 1:
                source, target = source.view(-1), target.view(-1)
        elif self._is_unchecked:
            aliases = [usable(source, self.kind, in_place=True)]
            self.reduction.allreduce(communicator, aliases, aliases)
            return self.targets
        else:
            self.reduction.allreduce(communicator, self.sources, self.targets)
            return self.targets
        transport.allreduce(source, target, self.reduction.fold, self._divisor)
        return self.targets

    def execute_batch(self, communicator: Communicator, operations: Sequence[Allreduce]) -> None:
        transport, fold, divisor = communicator.transport(CPU), self.reduction.fold, self._divisor
        communicator.fuser.move_batch(
            transport,
            lambda source, target: transport.allreduce(source, target, fold, divisor),
            [each.sources[0] for each in operations],
            [each.targets[0] for each in operations],
        )
        for each in operations:
            each.result = each.targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec[1]) | reduction_facts(spec[0])
