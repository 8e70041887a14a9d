"""The collective half of reducing gradients: everything here runs on all ranks at once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from horovod._control import JOIN
from horovod._control.health import SHARED_MEMORY
from horovod._core import Communicator, ReduceOp, differences, is_capturing, tracing
from horovod._errors import MismatchError
from horovod.torch._gradients import buckets, checksums, reports
from horovod.torch._gradients.arithmetic import reduce_dense, reduce_sparse
from horovod.torch._gradients.buckets import Bucket
from horovod.torch._gradients.checksums import DEFERRED, EditChecks
from horovod.torch._gradients.reports import PASS, STEP, Report
from horovod.torch._gradients.slots import Policy, Slot, mark_reduced
from horovod.torch._gradients.tuner import Tuner
from horovod.torch.compression import NoneCompressor, PowerSGD


class Ledger:
    """What one generation's ranks have agreed about their parameters. It changes only inside operations."""

    def __init__(
        self,
        slots: dict[int, Slot],
        ranks: Sequence[int],
        tuner: Tuner,
        tick: Callable[[], int],
        guard: Callable[[Slot], None],
    ) -> None:
        self._slots, self._ranks, self.tuner, self._tick, self._guard = slots, ranks, tuner, tick, guard
        self._bucket_bytes = 0  # chosen with the first buckets
        self.buckets: list[Bucket] = []
        self.layout_version = 0
        self._verified: set[int] = set()
        self._reduced_early: list[Slot] = []
        self._has_leaders = False
        self.edit_checks = EditChecks()
        self._batches = functools.lru_cache(maxsize=16)(self._lay_out)

    def reduce_bucket(self, communicator: Communicator, number: int, rule: int, all_asked: bool) -> None:
        slots = self.buckets[number].slots
        joined = 0 if all_asked else communicator.share(rule).count(JOIN)
        self._reduce(communicator, slots, slots[0].policy, rule == JOIN, communicator.size - joined)
        self._reduced_early += slots

    def settle(self, communicator: Communicator, own: Report) -> list[Report]:
        """Reduce whatever is still local on any rank, and return the reports of those that have not joined."""
        everyone = [Report(*report) for report in communicator.share(tuple(own))]
        active = [report for report in everyone if report.rule != JOIN]
        if any(report.rewrapped for report in everyone):
            self._forget_layout()
        self._compare_norms(active)
        dense, sparse = reports.union(active)
        averaged: list[int] = []
        led: dict[int, int] = {}
        if all(report.rule == STEP for report in active):
            dense, averaged, led = self._reconcile(everyone, dense, sparse, own.rule == JOIN)
            if self.tuner.is_running and self.tuner.observe(max(report.seconds for report in active)):
                self._forget_layout()
        self._verify(communicator, dense, [*sparse, *averaged, *led])

        for batch in self._batches(dense):
            self._reduce(communicator, batch, batch[0].policy, own.rule == JOIN, len(active))
        for number, sparse_dim in sparse.items():
            slot = self._slots[number]
            self._reduce(communicator, [slot], slot.policy, own.rule == JOIN, len(active), sparse_dim)
        if averaged or led:
            weights = dict.fromkeys(averaged, 1 / len(active)) | {
                n: float(at == communicator.rank) for n, at in led.items()
            }
            self._blend(communicator, everyone, weights, own.rule == JOIN)
        self._note_leader(everyone, [*dense, *sparse])
        return active

    def _reconcile(
        self, everyone: list[Report], dense: tuple[int, ...], sparse: dict[int, int], is_joined: bool
    ) -> tuple[tuple[int, ...], list[int], dict[int, int]]:
        """Decide about gradients that were reduced and have since been edited. Alike edits need nothing."""
        active = [report for report in everyone if report.rule != JOIN]
        diverged = reports.diverged(active)
        if active[0].edited or diverged:
            self._check_gpu_edits(active, diverged, is_joined)
        if not diverged and not self._has_leaders:
            return dense, [], {}
        local, sparse_dims = {*dense, *sparse}, dict(pair for report in active for pair in report.kept_sparse)
        held, averaged, led = [set(report.kept) for report in everyone], [], {}
        for number in dict.fromkeys(number for report in active for number in report.kept if number not in local):
            slot = self._slots[number]
            leader, slot.leader = slot.leader, None
            if leader is not None and number in held[leader]:
                led[number] = leader
            elif leader is not None and everyone[leader].rule != JOIN:
                if not is_joined:
                    slot.parameter().grad = None
            elif number in diverged:
                self._warn_if_sum(slot)
                if not diverged[number]:
                    averaged.append(number)
                    continue
                slot.share = 1.0  # it was assigned by hand, so it is this rank's own
                if number in sparse_dims:
                    sparse[number] = sparse_dims[number]
                else:
                    dense += (number,)
        self._has_leaders = any(slot.leader is not None for slot in list(self._slots.values()))
        return dense, averaged, led

    def _check_gpu_edits(self, active: list[Report], diverged: dict[int, bool], is_joined: bool) -> None:
        """See [Note: Edited gradients]."""
        marks = {number: mark for report in active for number, mark, _ in report.edited}
        slots = [self._slots[number] for number in marks]
        if not (on_gpu := [each for each in slots if checksums.is_slow_to_read(each.parameter())]):
            return
        if DEFERRED not in marks.values():
            self.edit_checks.note_exact_result(were_alike=not any(slot.number in diverged for slot in on_gpu))
            return
        unchecked = [each for each in on_gpu if marks[each.number] == DEFERRED and each.number not in diverged]
        gradients = {} if is_joined else {each.number: each.gradient() for each in unchecked if each.leader is None}
        self.edit_checks.start(gradients, len(active))  # type: ignore[arg-type]

    def _compare_norms(self, active: list[Report]) -> None:
        number = self.edit_checks.first_difference([norms for report in active for norms in report.norms])
        if number is not None:
            raise MismatchError(
                f"In a recent step the ranks changed the gradient of {self._slots[number].name!r} in different ways "
                "after it was reduced, so their weights now differ. On a GPU that is noticed too late to average the "
                "changes. Call optimizer.synchronize() after such an edit, and step inside skip_synchronize()."
            )

    @staticmethod
    def _warn_if_sum(slot: Slot) -> None:
        if slot.policy.op == ReduceOp.Sum and slot.is_fresh(slot.policy):
            warnings.warn(
                f"The ranks changed the gradient of {slot.name!r} in different ways after it was summed, and their "
                "own parts cannot be told from the sum. Add such terms to the loss, or use op=hvd.Average.",
                stacklevel=2,
            )

    def _blend(
        self, communicator: Communicator, everyone: list[Report], weights: dict[int, float], is_joined: bool
    ) -> None:
        """Give all ranks a weighted sum of what they hold."""
        sparse_dims = dict(pair for report in everyone for pair in report.kept_sparse)
        shares = {}
        for number, weight in weights.items():
            slot = self._slots[number]
            shares[slot], slot.share = slot.share, 1.0
            if not is_joined and (gradient := slot.gradient()) is not None:
                _ = gradient.detach().mul_(weight) if weight else gradient.detach().zero_()
        for batch in buckets.split(list(shares), self._bucket_bytes):
            exact = dataclasses.replace(batch[0].policy, op=ReduceOp.Sum, compression=NoneCompressor, predivide=1.0)
            if dense := [slot for slot in batch if slot.number not in sparse_dims]:
                self._reduce(communicator, dense, exact, is_joined, 1)
            for slot in batch:
                if slot.number in sparse_dims:
                    self._reduce(communicator, [slot], exact, is_joined, 1, sparse_dims[slot.number])
                slot.share = shares[slot]

    def _reduce(
        self,
        communicator: Communicator,
        slots: Sequence[Slot],
        policy: Policy,
        is_joined: bool,
        active: int,
        sparse_dim: int | None = None,
    ) -> None:
        for slot in slots:
            if slot.share != 1 and not is_joined:
                slot.take_own_share()
        with torch.no_grad(), _traced(slots, policy):
            if sparse_dim is None:
                gradients = reduce_dense(communicator, slots, policy, is_joined)
            else:
                gradients = [reduce_sparse(communicator, slots[0], policy, sparse_dim, is_joined)]
        if is_joined:
            return
        if sparse_dim is not None:
            slots[0].parameter().grad = gradients[0]
        share = (communicator.size if policy.op == ReduceOp.Average else 1) / active
        # A replay of a CUDA graph reduces these tensors again without a word, so they never count as old.
        mark_reduced(slots, gradients, sys.maxsize if is_capturing() else self._tick(), share)
        for slot in slots if share != 1 else ():
            self._guard(slot)

    def _note_leader(self, everyone: list[Report], numbers: Iterable[int]) -> None:
        """A rank that got a gradient inside step() has missed whatever the others then do to theirs."""
        rules = [report.rule for report in everyone]
        leader = rules.index(PASS) if PASS in rules and STEP in rules else None
        early, self._reduced_early = self._reduced_early, []
        if leader is not None or self._has_leaders:
            self._has_leaders = True
            for slot in (*early, *(self._slots[number] for number in numbers)):
                slot.leader = leader

    def _verify(self, communicator: Communicator, dense: Sequence[int], others: Sequence[int]) -> None:
        """Check that parameters seen for the first time are alike on all ranks, and put them into buckets."""
        if self._verified.issuperset(dense) and self._verified.issuperset(others):
            return
        new = [number for number in (*dense, *others) if number not in self._verified]
        descriptions = communicator.share([_describe(self._slots.get(number), self.tuner) for number in new])
        faults = []
        for _, versions in sorted(zip(new, zip(*descriptions, strict=True), strict=True)):
            if versions.count(versions[0]) != len(versions):
                name = next(version["the name"] for version in versions if version)
                sides = [(version, [rank]) for rank, version in zip(self._ranks, versions, strict=True)]
                faults.append(f"At {name!r}, {differences(sides, most=2)}.")
        if faults:
            raise MismatchError(
                f"The ranks' models differ in {len(faults)} parameters. {' '.join(faults[:4])} Every rank must build "
                "the same model, and wrap the same optimizers in the same order with the same options."
            )
        orders = communicator.share([_dim_order(self._slots[number].parameter()) for number in new])
        for number, versions in zip(new, zip(*orders, strict=True), strict=True):
            self._slots[number].dim_order = versions[0] if len(set(versions)) == 1 else ()
        unplaced = [self._slots[number] for number in dense if number not in self._verified]
        self._verified.update(new)
        if not self.buckets:
            chosen = self.tuner.choice.bucket_bytes
            suitable = buckets.suitable_bytes(unplaced, shares_memory=communicator.path == SHARED_MEMORY)
            self._bucket_bytes = suitable if chosen is None else chosen
        for slots in buckets.split(unplaced, self._bucket_bytes):
            self.buckets.append(Bucket(len(self.buckets), slots))
        self.layout_version += 1

    def _forget_layout(self) -> None:
        self._verified.clear()
        self.buckets = []
        self._batches.cache_clear()
        self.layout_version += 1

    def _lay_out(self, numbers: tuple[int, ...]) -> list[list[Slot]]:
        return list(buckets.split([self._slots[number] for number in numbers], self._bucket_bytes))


def _traced(slots: Sequence[Slot], policy: Policy) -> contextlib.AbstractContextManager[None]:
    if (recorder := tracing.recorder) is None:
        return contextlib.nullcontext()
    recorder.could_use_powersgd |= not isinstance(policy.compression, PowerSGD)
    return recorder.bucket([slot.name for slot in slots])


def _dim_order(parameter: torch.Tensor) -> tuple[int, ...]:
    if parameter.layout is not torch.strided or parameter.is_contiguous():
        return ()
    return tuple(sorted(range(parameter.ndim), key=lambda dim: -parameter.stride()[dim]))


def _describe(slot: Slot | None, tuner: Tuner) -> dict[str, Any]:
    if slot is None or (parameter := slot.parameter()) is None:
        return {}
    policy, compression = slot.policy, slot.policy.compression
    return {
        "the name": slot.name,
        "the shape": str(list(parameter.shape)),
        "the dtype": str(parameter.dtype),
        "the device": parameter.device.type,
        "the op": policy.op.name,
        "the compression": repr(compression)
        if isinstance(compression, PowerSGD)
        else getattr(compression, "__name__", type(compression).__name__),
        "gradient_predivide_factor": str(policy.predivide),
        "sparse_as_dense": str(policy.sparse_as_dense),
        "the fusion threshold": str(tuner.choice.bucket_bytes),
        "autotuning": "on" if tuner.is_running else "off",
        "the grouping": str((policy.group_count, policy.group_of.get(id(parameter)))),
    }
