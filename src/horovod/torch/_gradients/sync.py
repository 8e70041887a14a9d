"""The collective half of reducing gradients: what all ranks do at once, inside the operations of operations.py.

[Note: The usual step]
Each request carries a short summary of its rank's gradients: the number of the plan that covers the local ones, and a
digest of the other metadata. When the summaries are all equal, the exchange that matched the requests was the only one
needed, and the plan's buckets are reduced. Anything else takes the general path, where the ranks exchange their
SyncMetadata.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from horovod._control import JOIN
from horovod._core import Engine, PlainTensors, ReduceOp, is_capturing, progress, reduction_of, timer, tracing
from horovod.torch._compressors import ErrorFeedback
from horovod.torch._gradients import checksums, special_cases
from horovod.torch._gradients.checksums import DEFERRED, EditChecks
from horovod.torch._gradients.edits import StepComparison, note_changes_before_shadowing
from horovod.torch._gradients.metadata import PASS, STEP, ExtrasByRank, SyncMetadata, union_of_local
from horovod.torch._gradients.plan import Bucket, BucketLayout, BucketPlan
from horovod.torch._gradients.state import ParameterState, ReduceOptions, TrackedOptimizer, mark_reduced
from horovod.torch._ops import derivatives
from horovod.torch.compression import NoneCompressor

_dim_order_of, _nbytes_of = operator.attrgetter("dim_order"), operator.attrgetter("nbytes")
_UNTRACED = contextlib.nullcontext()


class PlannedSync(NamedTuple):
    """A rank's gradients and metadata when a plan covers its local gradients. See [Note: The usual step]."""

    plan: BucketPlan
    gradients: list[list[torch.Tensor]]  # for each of the plan's buckets
    metadata: SyncMetadata  # the metadata that the plan does not imply: all but the lists of local gradients


class GradientSync:
    """One generation's shared state. It changes only inside operations, so it is the same on every rank."""

    def __init__(
        self,
        engine: Engine,
        states: dict[int, ParameterState],
        layout: BucketLayout,
        arm: Callable[[Sequence[ParameterState]], None],
    ) -> None:
        """`arm` makes sure that scale_to_local_part() is called before autograd adds to these gradients."""
        self._engine, self._communicator, self._states, self._arm = engine, engine.communicator, states, arm
        self.layout, self.edit_checks = layout, EditChecks()
        self.reduction_count = 0  # counts the reductions
        self.sync_count = 0  # counts the passes and steps that the ranks have completed together
        self.reduced_early: set[ParameterState] = set()  # reduced during a pass, since `sync_count` last grew
        self._leaders: dict[int, int] = {}  # for a parameter's number, the rank to copy from; see _choose_leader()

    def reduce_early(self, bucket: Bucket, gradients: list[torch.Tensor] | None, is_joined: bool, joined: int) -> None:
        """`gradients` are those that this rank submitted, and `joined` is the number of ranks in join()."""
        self._reduce(bucket.states, gradients, is_joined, self._communicator.size - joined)
        self.reduced_early.update(bucket.states)

    def can_follow_plan(self, planned: PlannedSync) -> bool:
        has_leaders = self._leaders and not self._leaders.keys().isdisjoint(planned.metadata.kept)
        return not has_leaders and not (planned.metadata.rule == STEP and self.reduced_early)

    def follow_plan(self, planned: PlannedSync) -> None:
        size = self._communicator.size
        if self.reduced_early:
            numbers = tuple([state.number for state in planned.plan.states if state not in self.reduced_early])
            for bucket in self.layout.buckets_for(numbers):
                self._reduce(bucket.states, bucket.planned_gradients(), False, size)
            self.reduced_early = set()
        else:
            for bucket, gradients in zip(planned.plan.buckets, planned.gradients, strict=True):
                self._reduce(bucket.states, gradients, False, size)
        if self._leaders:
            self._forget_leaders(map(operator.attrgetter("number"), planned.plan.states))
        if planned.metadata.edited:
            self._check_gpu_edits([planned.metadata], {}, is_joined=False)

    def reduce_in_general(self, own: SyncMetadata, optimizer: TrackedOptimizer | None) -> bool:
        """Exchange metadata, and reduce whatever is local on any rank.

        Returns False if nothing was reduced because another rank made an extra pass, and this rank must ask again.
        """
        communicator, is_joined = self._communicator, own.rule == JOIN
        own = own._replace(has_new_layout=own.has_new_layout or self.layout.has_changed())
        everyone = [SyncMetadata(*fields) for fields in communicator.allgather_object(tuple(own))]
        active = [peer for peer in everyone if peer.rule != JOIN]
        if any(peer.has_new_layout for peer in everyone):
            self.layout.forget()
        is_extra = any(peer.accumulated_on_stale_grads for peer in active if peer.rule == PASS)
        if is_extra and not all(peer.accumulated_on_stale_grads for peer in active):
            return own.accumulated_on_stale_grads  # see [Note: Discarded passes]
        dense, sparse = union_of_local(active)
        sparse_dims = dict(pair for peer in active for pair in peer.kept_sparse)
        weights: dict[int, float] = {}
        if all(peer.rule == STEP for peer in active):
            comparison = StepComparison(
                communicator, self._engine.ranks, self._states, self._leaders, everyone, {*dense, *sparse}
            )
            comparison.refuse_discards(optimizer)
            if communicator.size > 1:
                comparison.refuse_early_edits()
            comparison.refuse_edited_sums()
            self._check_gpu_edits(active, comparison.diverged, is_joined)
            if comparison.diverged or self._leaders:
                repairs = comparison.repairs()
                weights = repairs.weights
                dense += tuple(number for number in repairs.assigned if number not in sparse_dims)
                sparse |= {number: sparse_dims[number] for number in repairs.assigned if number in sparse_dims}

        self.layout.verify(communicator, dense, [*sparse, *weights])
        for bucket in self.layout.buckets_for(dense):
            self._reduce(bucket.states, None, is_joined, len(active))
        for number, sparse_dim in sparse.items():
            self._reduce([self._states[number]], None, is_joined, len(active), sparse_dim)
        self._blend(weights, sparse_dims, is_joined)
        whole = (*dense, *sorted({state.number for state in self.reduced_early}.difference(dense)))
        if all(len(peer.dense) == len(dense) for peer in everyone) and all(n in self._states for n in whole):
            self.layout.verify(communicator, whole, ())
            self.layout.add_plan(whole)
        self.reduced_early = set()
        self._choose_leader(everyone, (*whole, *sparse))
        return True

    def _reduce(
        self,
        states: Sequence[ParameterState],
        gradients: list[torch.Tensor] | None,
        is_joined: bool,
        active: int,
        sparse_dim: int | None = None,
        options: ReduceOptions | None = None,
    ) -> None:
        """Reduce one bucket in place. `gradients` are given if all are dense, and come from the latest pass."""
        options, size = options or states[0].optimizer.options, self._communicator.size
        graphs = None if gradients is not None or is_joined else _prepare(states)
        if (before_reduction := states[0].optimizer.before_reduction) is not None and not is_joined:
            before_reduction(states, self.reduction_count)
        with torch.no_grad(), _traced(states):
            if sparse_dim is not None and not options.sparse_as_dense:
                own = special_cases.sparse_gradient(states[0], sparse_dim, is_joined)
                gradients = [special_cases.reduce_sparse(self._communicator, own, options.op)]
            else:
                gradients = gradients or [special_cases.writable_gradient(state, is_joined) for state in states]
                self._allreduce(states, gradients, options, is_joined)
                if sparse_dim is not None:
                    gradients = [gradients[0].to_sparse(sparse_dim)]
        self.reduction_count += 1
        if is_joined:
            return
        if graphs is not None:
            gradients = self._attach_graphs(states, gradients, graphs, options)
        if graphs or sparse_dim is not None:
            for state, gradient in zip(states, gradients, strict=True):
                state.parameter().grad = gradient
        local_scale = (size if options.op == ReduceOp.Average else 1) / active
        # A replay of a CUDA graph reduces these tensors again without running this code, so they never count as old.
        mark_reduced(states, gradients, sys.maxsize if is_capturing() else self.reduction_count, local_scale)
        if local_scale != 1:
            self._arm(states)

    def _allreduce(
        self, states: Sequence[ParameterState], gradients: list[torch.Tensor], options: ReduceOptions, is_joined: bool
    ) -> None:
        reduction = reduction_of(options.op, 1 / options.predivide, options.predivide)
        timer.bytes += gradients.nbytes if isinstance(gradients, PlainTensors) else sum(map(_nbytes_of, gradients))
        progress.sends_whole_gradients |= not isinstance(options.compression, ErrorFeedback)
        if options.compression is NoneCompressor:
            if any(map(_dim_order_of, states)):
                gradients = special_cases.in_memory_order(states, gradients)
            reduction.allreduce(self._communicator, gradients, gradients)
        elif isinstance(options.compression, ErrorFeedback):
            options.compression._reduce(self._communicator, reduction, states, gradients, is_joined)
        else:
            special_cases.reduce_compressed(self._communicator, reduction, options, states, gradients)

    def _attach_graphs(
        self, states: Sequence[ParameterState], results: list[torch.Tensor], local: list[Any], options: ReduceOptions
    ) -> list[torch.Tensor]:
        name, reduction = f"second derivative of {states[0].name}", reduction_of(options.op)
        allreduce = functools.partial(derivatives.allreduce, self._engine, name=name, reduction=reduction)
        with torch.enable_grad():
            return list(special_cases.ReducedWithGraph.apply(allreduce, results, *local))

    def _blend(self, weights: dict[int, float], sparse_dims: dict[int, int], is_joined: bool) -> None:
        """Give all ranks a weighted sum of the gradients that they hold."""
        local_scales = {self._states[number]: self._states[number].local_scale for number in weights}
        for state in local_scales:
            state.treat_as_own()
            if not is_joined and (gradient := state.gradient()) is not None:
                weight = weights[state.number]
                if weight:
                    gradient.detach().mul_(weight)
                else:
                    gradient.detach().zero_()  # Multiplying would keep a NaN.
                state.follow(gradient)
        dense = self.layout.buckets_for(tuple(number for number in weights if number not in sparse_dims))
        for states in [*(bucket.states for bucket in dense), *([s] for s in local_scales if s.number in sparse_dims)]:
            exact = dataclasses.replace(
                states[0].optimizer.options, op=ReduceOp.Sum, compression=NoneCompressor, predivide=1
            )
            self._reduce(states, None, is_joined, 1, sparse_dims.get(states[0].number), exact)
        for state, local_scale in local_scales.items():
            state.set_local_scale(local_scale)

    def _choose_leader(self, everyone: list[SyncMetadata], reduced: Iterable[int]) -> None:
        """Record whose final gradients all ranks will copy, if some ranks are in backward() and others in step().

        A rank in step() misses the edits that follow backward(), such as clipping. The leader is the lowest rank that
        is in backward().
        """
        rules = [peer.rule for peer in everyone]
        if PASS in rules and STEP in rules:
            self._leaders.update(dict.fromkeys(reduced, rules.index(PASS)))
        elif self._leaders:
            self._forget_leaders(reduced)

    def _forget_leaders(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._leaders.pop(number, None)

    def _check_gpu_edits(self, active: list[SyncMetadata], diverged: dict[int, bool], is_joined: bool) -> None:
        """See [Note: Edited gradients]."""
        marks = {number: mark for peer in active for number, mark, _ in peer.edited}
        states = [self._states[number] for number in marks]
        if not (on_gpu := [state for state in states if checksums.is_slow_to_read(state.parameter())]):
            return
        if DEFERRED not in marks.values():
            were_alike = not any(state.number in diverged for state in on_gpu)
            numbers = [state.optimizer.number for state in on_gpu]
            self.edit_checks.note_exact_result(numbers, were_alike, on_gpu[0].parameter().device)
            return
        # Gradients that are about to be averaged, or copied from a leader, need no comparison.
        deferred = [state for state in on_gpu if marks[state.number] == DEFERRED]
        unchecked = [state for state in deferred if state.number not in diverged and state.number not in self._leaders]
        if unchecked and self._communicator.size > 1:
            with torch.no_grad():
                gradients = [special_cases.zeros_for(state) if is_joined else state.gradient() for state in unchecked]
                in_order = special_cases.in_memory_order(unchecked, gradients)
                self.edit_checks.compare_on_gpu(self._communicator, in_order, is_joined)

    def hear_extras(self, extras: ExtrasByRank) -> None:
        autotuner = self.layout.autotuner
        if autotuner.is_running and autotuner.observe(max(peer.seconds for peer in extras.sent)):
            self.layout.forget()
        if any(peer.have_edits_differed for peer in extras.sent):
            self.edit_checks.note_difference()
            checksums.refuse_late_difference(self._first_unequal_weight(extras.ranks))

    def _first_unequal_weight(self, ranks: Sequence[int]) -> str | None:
        """Name a parameter whose values differ between these ranks. All ranks call this together."""
        alive = {state: state.parameter() for state in list(self._states.values()) if state.reduced_at >= 0}
        own = {state.name: checksums.checksum(weight) for state, weight in alive.items() if weight is not None}
        everyone = self._communicator.allgather_object(own)
        first, *others = (everyone[rank] for rank in ranks)
        return next((name for name in first if any(other.get(name) != first[name] for other in others)), None)


def _prepare(states: Sequence[ParameterState]) -> list[torch.Tensor | None] | None:
    """Rescale reduced gradients so that a second allreduce counts them once. Returns them if any has a graph."""
    if changed := [state for state in states if state.is_fresh() and not state.is_local() and not state.holds_result()]:
        note_changes_before_shadowing(changed)
    for state in states:
        if state.local_scale != 1:
            state.scale_to_local_part()
    gradients = [state.gradient() for state in states]
    return gradients if any(gradient is not None and gradient.requires_grad for gradient in gradients) else None


def _traced(states: Sequence[ParameterState]) -> contextlib.AbstractContextManager[None]:
    if (recorder := tracing.recorder) is None:
        return _UNTRACED
    return recorder.bucket([state.name for state in states])
