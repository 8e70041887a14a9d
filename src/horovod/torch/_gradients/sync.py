"""The collective half of reducing gradients: the three operations, and what they do on all ranks at once.

[Note: The usual step]
Each request carries a short summary of its rank's gradients: the number of the plan that covers the local ones, and a
hash of the rest. When the summaries are all equal, the exchange that matched the requests was the only one needed,
and the plan's buckets are reduced. Anything else takes the general path, where the ranks exchange their SyncMetadata.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from horovod._control import JOIN
from horovod._core import Communicator, Engine, Key, Operation, ReduceOp, is_capturing, reduction_of, tracing
from horovod._errors import MismatchError
from horovod.torch import _derivatives
from horovod.torch._gradients import checksums, special_cases
from horovod.torch._gradients.checksums import DEFERRED, EditChecks, Norms
from horovod.torch._gradients.edits import StepComparison, note_changes_before_shadowing
from horovod.torch._gradients.metadata import BUCKET, PASS, STEP, SyncMetadata, union_of_local
from horovod.torch._gradients.plan import Bucket, BucketLayout, Plan
from horovod.torch._gradients.state import ParameterState, ReduceOptions, TrackedOptimizer
from horovod.torch.compression import NoneCompressor, PowerSGD

_dim_order_of = operator.attrgetter("dim_order")
_UNTRACED = contextlib.nullcontext()


class StepExtras(NamedTuple):
    """What travels with a step's request, and may differ between ranks even in the usual step."""

    loss: float | None = None  # of a closure
    has_loss_on_gpu: bool = False
    seconds: float = 0.0  # since the last step, while autotuning
    norms: tuple[Norms, ...] = ()  # of earlier steps' edited gradients on a GPU


class ExtrasByRank(Mapping[int, StepExtras]):
    """The StepExtras of each rank that has not joined. If all ranks sent the same, `sent` holds it only once."""

    def __init__(self, ranks: Sequence[int], sent: list[StepExtras]) -> None:
        self.ranks, self.sent = ranks, sent
        self.copies = len(ranks) // len(sent)  # the number of ranks that each item of `sent` stands for

    def __len__(self) -> int:
        return len(self.ranks)

    def __iter__(self) -> Iterator[int]:
        return iter(self.ranks)

    def __getitem__(self, rank: int) -> StepExtras:
        at = bisect.bisect_left(self.ranks, rank)
        if at == len(self.ranks) or self.ranks[at] != rank:
            raise KeyError(rank)
        return self.sent[at // self.copies]


class PlannedSync(NamedTuple):
    """A rank's gradients and metadata when a plan covers its local gradients. See [Note: The usual step]."""

    plan: Plan
    gradients: list[list[torch.Tensor]]  # for each of the plan's buckets
    rest: SyncMetadata  # the metadata that the plan does not imply: all but the lists of local gradients


class GradientSync:
    """One generation's shared state. It changes only inside operations, so it is the same on every rank."""

    def __init__(
        self,
        engine: Engine,
        states: dict[int, ParameterState],
        layout: BucketLayout,
        guard: Callable[[ParameterState], None],
    ) -> None:
        """`guard` makes sure that a state's take_own_share() is called before autograd adds to its gradient."""
        self._engine, self._communicator, self._states, self._guard = engine, engine.communicator, states, guard
        self.layout, self.edit_checks = layout, EditChecks()
        self.time = 0  # counts the reductions
        self.syncs = 0  # counts the passes and steps that the ranks have completed together
        self.reduced_early: set[ParameterState] = set()  # reduced during a pass, since `syncs` last grew
        self._leaders: dict[int, int] = {}  # for a parameter's number, the rank to copy from; see _choose_leader()

    def reduce_early(self, bucket: Bucket, gradients: list[torch.Tensor] | None, is_joined: bool, joined: int) -> None:
        """`gradients` are those that this rank submitted, and `joined` is the number of ranks in join()."""
        self._reduce(bucket.states, gradients, is_joined, self._communicator.size - joined)
        self.reduced_early.update(bucket.states)

    def can_follow_plan(self, usual: PlannedSync) -> bool:
        has_leaders = self._leaders and not self._leaders.keys().isdisjoint(usual.rest.kept)
        return not has_leaders and not (usual.rest.rule == STEP and self.reduced_early)

    def follow_plan(self, usual: PlannedSync) -> None:
        size = self._communicator.size
        if self.reduced_early:
            numbers = tuple([state.number for state in usual.plan.states if state not in self.reduced_early])
            for bucket in self.layout.buckets_for(numbers):
                self._reduce(bucket.states, bucket.usual_gradients(), False, size)
            self.reduced_early = set()
        else:
            for bucket, gradients in zip(usual.plan.buckets, usual.gradients, strict=True):
                self._reduce(bucket.states, gradients, False, size)
        for state in usual.plan.states if self._leaders else ():
            self._leaders.pop(state.number, None)
        if usual.rest.edited:
            self._check_gpu_edits([usual.rest], size, {}, is_joined=False)

    def reduce_in_general(self, own: SyncMetadata, owner: TrackedOptimizer | None) -> bool:
        """Exchange metadata, and reduce whatever is local on any rank.

        Returns False if nothing was reduced because another rank made an extra pass, and this rank must ask again.
        """
        communicator, is_joined = self._communicator, own.rule == JOIN
        own = own._replace(has_new_layout=own.has_new_layout or self.layout.has_changed())
        everyone = [SyncMetadata(*each) for each in communicator.allgather_object(tuple(own))]
        active = [each for each in everyone if each.rule != JOIN]
        if any(each.has_new_layout for each in everyone):
            self.layout.forget()
        is_extra = any(each.is_on_old_results for each in active if each.rule == PASS)
        if is_extra and not all(each.is_on_old_results for each in active):
            return own.is_on_old_results  # see [Note: Discarded passes]
        dense, sparse = union_of_local(active)
        sparse_dims = dict(pair for each in active for pair in each.kept_sparse)
        weights: dict[int, float] = {}
        if all(each.rule == STEP for each in active):
            comparison = StepComparison(
                communicator, self._engine.ranks, self._states, self._leaders, everyone, {*dense, *sparse}
            )
            comparison.refuse_discards(owner)
            self._check_gpu_edits(active, len(active), comparison.diverged, is_joined)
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
        if all(len(each.dense) == len(dense) for each in everyone) and all(n in self._states for n in whole):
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
        options, size = options or states[0].owner.options, self._communicator.size
        graphs = None if gradients is not None or is_joined else _prepare(states)
        if (before_reduction := states[0].owner.before_reduction) is not None and not is_joined:
            before_reduction(states, self.time)
        with torch.no_grad(), _traced(states, options):
            if sparse_dim is not None and not options.sparse_as_dense:
                own = special_cases.sparse_gradient(states[0], sparse_dim, is_joined)
                gradients = [special_cases.reduce_sparse(self._communicator, own, options.op)]
            else:
                gradients = gradients or [special_cases.writable_gradient(state, is_joined) for state in states]
                self._allreduce(states, gradients, options, is_joined)
                if sparse_dim is not None:
                    gradients = [gradients[0].to_sparse(sparse_dim)]
        self.time += 1
        if is_joined:
            return
        if graphs is not None:
            gradients = self._attach_graphs(states, gradients, graphs, options)
        for state, gradient in zip(states, gradients, strict=True) if graphs or sparse_dim is not None else ():
            state.parameter().grad = gradient
        share = (size if options.op == ReduceOp.Average else 1) / active
        # A replay of a CUDA graph reduces these tensors again without running this code, so they never count as old.
        ParameterState.mark_reduced(states, gradients, sys.maxsize if is_capturing() else self.time, share)
        for state in states if share != 1 else ():
            self._guard(state)

    def _allreduce(
        self, states: Sequence[ParameterState], gradients: list[torch.Tensor], options: ReduceOptions, is_joined: bool
    ) -> None:
        reduction = reduction_of(options.op, 1 / options.predivide, options.predivide)
        if options.compression is NoneCompressor:
            if any(map(_dim_order_of, states)):
                gradients = special_cases.in_memory_order(states, gradients)
            reduction.allreduce(self._communicator, gradients, gradients)
        elif isinstance(options.compression, PowerSGD):
            options.compression._reduce(self._communicator, reduction, states, gradients, is_joined)
        else:
            special_cases.reduce_compressed(self._communicator, reduction, options, states, gradients)

    def _attach_graphs(
        self, states: Sequence[ParameterState], results: list[torch.Tensor], local: list[Any], options: ReduceOptions
    ) -> list[torch.Tensor]:
        name, reduction = f"second derivative of {states[0].name}", reduction_of(options.op)
        allreduce = functools.partial(_derivatives.allreduce, self._engine, name=name, reduction=reduction)
        with torch.enable_grad():
            return list(special_cases.ReducedWithGraph.apply(allreduce, results, *local))

    def _blend(self, weights: dict[int, float], sparse_dims: dict[int, int], is_joined: bool) -> None:
        """Give all ranks a weighted sum of the gradients that they hold."""
        shares = {self._states[number]: self._states[number].share for number in weights}
        for state in shares:
            state.treat_as_own()
            if not is_joined and (gradient := state.gradient()) is not None:
                weight = weights[state.number]
                _ = gradient.detach().mul_(weight) if weight else gradient.detach().zero_()
                state.follow(gradient)
        dense = self.layout.buckets_for(tuple(number for number in weights if number not in sparse_dims))
        for states in [*(bucket.states for bucket in dense), *([s] for s in shares if s.number in sparse_dims)]:
            exact = dataclasses.replace(
                states[0].owner.options, op=ReduceOp.Sum, compression=NoneCompressor, predivide=1
            )
            self._reduce(states, None, is_joined, 1, sparse_dims.get(states[0].number), exact)
        for state, share in shares.items():
            state.share = share

    def _choose_leader(self, everyone: list[SyncMetadata], reduced: Iterable[int]) -> None:
        """Record whose final gradients all ranks will copy, if some ranks are in backward() and others in step().

        A rank in step() misses the edits that follow backward(), such as clipping. The leader is the lowest rank that
        is in backward().
        """
        rules = [each.rule for each in everyone]
        if PASS in rules and STEP in rules:
            self._leaders.update(dict.fromkeys(reduced, rules.index(PASS)))
        else:
            for number in reduced if self._leaders else ():
                self._leaders.pop(number, None)

    def _check_gpu_edits(
        self, active: list[SyncMetadata], count: int, diverged: dict[int, bool], is_joined: bool
    ) -> None:
        """See [Note: Edited gradients]. `count` is the number of ranks that `active` stands for."""
        marks = {number: mark for each in active for number, mark, _ in each.edited}
        states = [self._states[number] for number in marks]
        if not (on_gpu := [each for each in states if checksums.is_slow_to_read(each.parameter())]):
            return
        if DEFERRED not in marks.values():
            self.edit_checks.note_exact_result(were_alike=not any(state.number in diverged for state in on_gpu))
            return
        unchecked = [each for each in on_gpu if marks[each.number] == DEFERRED and each.number not in diverged]
        gradients = {each.number: each.parameter().grad for each in unchecked if each.number not in self._leaders}
        self.edit_checks.start({} if is_joined else gradients, count)

    def hear_extras(self, extras: ExtrasByRank) -> None:
        autotuner = self.layout.autotuner
        if autotuner.is_running and autotuner.observe(max(each.seconds for each in extras.sent)):
            self.layout.forget()
        number = self.edit_checks.first_difference(
            [norms for each in extras.sent for norms in each.norms] * extras.copies
        )
        if number is not None:
            raise MismatchError(
                f"In a recent step the ranks changed the gradient of {self._states[number].name!r} in different ways "
                "after it was reduced, so their weights now differ. On a GPU that is noticed too late to average the "
                "changes. Call optimizer.synchronize() after such an edit, and step inside skip_synchronize()."
            )


def _prepare(states: Sequence[ParameterState]) -> list[torch.Tensor | None] | None:
    """Bring earlier results back to this rank's share. Returns the gradients if any has a graph."""
    if changed := [each for each in states if each.is_fresh() and not each.is_local() and not each.holds_result()]:
        note_changes_before_shadowing(changed)
    for state in states:
        if state.share != 1:
            state.take_own_share()
    gradients = [state.gradient() for state in states]
    return gradients if any(each is not None and each.requires_grad for each in gradients) else None


def _traced(states: Sequence[ParameterState], options: ReduceOptions) -> contextlib.AbstractContextManager[None]:
    if (recorder := tracing.recorder) is None:
        return _UNTRACED
    recorder.could_use_powersgd |= not isinstance(options.compression, PowerSGD)
    return recorder.bucket([state.name for state in states])


class BucketReduction(Operation):
    """Some gradients are complete, though the pass goes on. A rank that shadows it has no `gradients` to give."""

    kind = "gradient bucket"
    rule = BUCKET

    def __init__(
        self, sync: GradientSync, number: Any, gradients: list[torch.Tensor] | None, waiting: SyncMetadata | None = None
    ) -> None:
        self._sync, self._gradients, self._waiting = sync, gradients, waiting
        self.name = self._number = number

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> None:
        bucket, gradients, self._gradients = self._sync.layout.overlap_buckets[self._number], self._gradients, None
        waiting, joined = self._waiting, 0
        is_joined = waiting is not None and waiting.rule == JOIN
        if len(details) < communicator.size:
            has_objection = waiting is not None and (
                waiting.has_new_layout or waiting.is_on_old_results or bucket.has_changed()
            )
            answers = communicator.allgather_object((is_joined, has_objection))
            if any(objection for _, objection in answers):  # the general path will reduce them
                return
            joined = sum(is_joined for is_joined, _ in answers)
        self._sync.reduce_early(bucket, gradients, is_joined, joined)

    def describe(self) -> str:
        return "the gradients of backward()"


class SyncOperation(Operation):
    """Reduces what is local at the end of a pass, or at a step. Given only `waiting`, it shadows other ranks."""

    name = 0
    omits_equal_details = True

    def __init__(
        self,
        sync: GradientSync,
        waiting: SyncMetadata,
        describe: Callable[[], SyncMetadata] | None = None,
        usual: PlannedSync | None = None,
        owner: TrackedOptimizer | None = None,
    ) -> None:
        """`describe` is called only for the general path, since shadowing other ranks can change its answer."""
        self._sync, self._waiting, self._describe, self._usual, self._owner = sync, waiting, describe, usual, owner
        self._summary = usual and (sync.syncs, usual.plan.number, hash(usual.rest))
        self.detail = (self._summary,)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> Any:
        sync, usual, summary = self._sync, self._usual, self._summary
        is_current = usual is not None and summary and summary[0] == sync.syncs and sync.can_follow_plan(usual)
        sync.syncs += 1
        self._usual = None  # the watchdog may hold this operation for a while, and must not hold the gradients
        is_shared = (
            self.common_detail(details) or [each[0] for each in details.values()].count(summary) == communicator.size
        )
        if usual and is_current and is_shared:
            sync.follow_plan(usual)
            return True
        return sync.reduce_in_general(self._describe() if self._describe else self._waiting, self._owner)

    def shadow(self, key: Key, spec: Hashable) -> Operation:
        return shadow(self._sync, key, self._waiting)


class BackwardSync(SyncOperation):
    """The reduction at the end of a backward pass. Its result is False if the caller must run a new one."""

    kind = "backward"
    rule = PASS

    def describe(self) -> str:
        return "the gradients of backward()"


class StepSync(SyncOperation):
    """The reduction in step() or synchronize(). Its result has the StepExtras of each rank that has not joined."""

    kind = "step"
    rule = STEP

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> ExtrasByRank:
        super().execute(communicator, details)
        if common := self.common_detail(details):
            extras = ExtrasByRank(range(communicator.size), [StepExtras(*common[1:])])
        else:
            ranks = sorted(details)
            extras = ExtrasByRank(ranks, [StepExtras(*details[rank][1:]) for rank in ranks])
        self._sync.hear_extras(extras)
        return extras

    def describe(self) -> str:
        return "optimizer.step()"

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the optimizer": spec[0], "the number of steps taken": str(spec[1])}


def shadow(sync: GradientSync, key: Key, waiting: SyncMetadata) -> Operation:
    """This rank's part in an operation that it has not asked for, while it waits in another."""
    if key[0] == BucketReduction.kind:
        return BucketReduction(sync, key[1], None, waiting)
    return (StepSync if key[0] == StepSync.kind else BackwardSync)(sync, waiting)
