"""The three operations through which gradients travel: a bucket, the end of a pass, and a step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from horovod._control import JOIN
from horovod._core import Communicator, Key, Operation
from horovod.torch._gradients.metadata import BUCKET, PASS, STEP, ExtrasByRank, StepExtras, Summary, SyncMetadata
from horovod.torch._gradients.state import TrackedOptimizer
from horovod.torch._gradients.sync import GradientSync, PlannedSync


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
                waiting.has_new_layout or waiting.accumulated_on_stale_grads or bucket.has_changed()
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
        planned: PlannedSync | None = None,
        optimizer: TrackedOptimizer | None = None,
    ) -> None:
        """`describe` is called only for the general path, since shadowing other ranks can change its answer."""
        self._sync, self._waiting, self._describe = sync, waiting, describe
        self._planned, self._optimizer = planned, optimizer
        self._summary = planned and Summary(sync.sync_count, planned.plan.number, planned.metadata.digest())
        self.detail = (self._summary and tuple(self._summary),)  # A request carries plain values only.

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> Any:
        sync, planned, summary = self._sync, self._planned, self._summary
        is_current = (
            planned is not None and summary and summary.sync_count == sync.sync_count and sync.can_follow_plan(planned)
        )
        sync.sync_count += 1
        self._planned = None  # an error's traceback may hold this operation, and must not hold the gradients
        is_shared = (
            self.common_detail(details)
            or [detail[0] for detail in details.values()].count(summary) == communicator.size
        )
        if planned and is_current and is_shared:
            sync.follow_plan(planned)
            return True
        return sync.reduce_in_general(self._describe() if self._describe else self._waiting, self._optimizer)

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
