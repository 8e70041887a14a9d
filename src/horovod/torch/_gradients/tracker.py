"""This rank's half of reducing gradients: the hooks on parameters, and the waits in backward() and step()."""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Callable, Sequence

import torch

from horovod._control import JOIN, usable_cores
from horovod._control.health import LINK
from horovod._core import (
    Engine,
    Key,
    Operation,
    ProcessSet,
    Steps,
    StreamOrder,
    WriterStreams,
    engine_if_member,
    order_for,
    session,
    user_line,
)
from horovod.torch._gradients import hooks, sync
from horovod.torch._gradients.autotune import Autotuner
from horovod.torch._gradients.metadata import PASS, STEP, SyncMetadata, describe_step, warn_of_early_edits, with_local
from horovod.torch._gradients.plan import Bucket, BucketLayout
from horovod.torch._gradients.registry import ParameterRegistry
from horovod.torch._gradients.state import ParameterState, TrackedOptimizer
from horovod.torch._gradients.sync import (
    BackwardSync,
    BucketReduction,
    ExtrasByRank,
    GradientSync,
    PlannedSync,
    StepExtras,
    StepSync,
)
from horovod.torch.compression import PowerSGD


class GradientTracker:
    """Follows one process set's gradients through backward(), step() and zero_grad()."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self.steps_at_last_pass = -1  # Steps.taken, which counts for all optimizers, when the last pass ended
        self._watcher = hooks.PassWatcher(self.engine, self._pass_ended)
        self._touched: list[ParameterState] = []  # the hooks of this pass append a state for each accumulation
        self._full: list[Bucket] = []  # buckets that have all their gradients, and are not yet submitted
        self.registry = ParameterRegistry(functools.cache(self._make_hook), self._guard)
        self._noted = 0  # how many of the touched states have been marked local
        self._note_lock = threading.Lock()
        self._unreduced: dict[ParameterState, None] = {}  # touched since the ranks last reduced together
        self._is_on_old_results = False  # the pass added to gradients of the last step, which were not cleared
        self._has_added_to_early_results = False  # autograd added to a gradient after its bucket was reduced
        self._in_flight: list[tuple[Operation, Bucket]] = []

        self._engine: Engine | None = None
        self._cores = usable_cores()
        self._sync: GradientSync
        self._joins = 0
        self._overlapped: tuple[int, list[Bucket]] = (0, [])  # a version of the layout, and its buckets that overlap
        self._stepped_at = time.perf_counter()

    # Generations.

    def engine(self) -> Engine | None:
        """Return the engine to reduce with, or None if this rank is alone or outside the process set.

        It also resets this tracker's state if the engine has changed, or a join() has ended, since the last call.
        """
        engine = engine_if_member(self._process_set)
        if engine is not None and engine.communicator.is_alone:
            engine = None
        if engine is not self._engine:
            self._begin_generation(engine)
        if engine is not None and engine.joins != self._joins:  # ranks that joined early have missed some reductions
            self._joins = engine.joins
            self._forget_history(self._sync.time)
        return engine

    def _begin_generation(self, engine: Engine | None) -> None:
        self._engine, self._joins, self._overlapped, self._in_flight = engine, 0, (0, []), []
        self._full.clear()
        for state in list(self.registry.by_id.values()):
            state.restart()
            state.bucket = None
        self._forget_history(0)
        if engine is not None:
            autotuner = Autotuner(session.current().settings, keeps_log=engine.communicator.rank == 0)
            layout = BucketLayout(self.registry.by_number, engine.ranks, autotuner)
            self._sync = GradientSync(engine, self.registry.by_number, layout, self._guard)

    def _forget_history(self, now: int) -> None:
        self.registry.history_starts_at = now
        for owner in self.registry.owners.copy():
            owner.cleared_at = owner.reduced_at = now
            owner.discarded.clear()

    # The backward pass.

    def _make_hook(self) -> Callable[..., None]:
        """One function serves all parameters, since a closure for each would cost cache misses in every pass."""
        watcher, touched, full = self._watcher, self._touched, self._full
        # Compiled autograd traces hooks, and compiles whatever they call.
        is_compiling = torch.compiler.is_dynamo_compiling
        watch, submit_buckets = map(torch.compiler.disable, (watcher.watch, self._submit_buckets))

        def accumulated(state: ParameterState, parameter: torch.Tensor) -> None:
            if is_compiling():
                return untraced(state, parameter)
            if watcher.queued is None:
                watch()
            if full:  # a bucket is submitted one hook late, so that the script's own hooks on it have run
                submit_buckets(state, parameter.device)
            touched.append(state)
            if (bucket := state.bucket) is not None:
                if bucket.streams is not None:
                    bucket.streams.add_current()
                bucket.missing -= 1
                if not bucket.missing:
                    full.append(bucket)
            return None

        untraced = torch.compiler.disable(accumulated)
        return accumulated

    def _guard(self, state: ParameterState) -> None:
        """Before autograd adds to this gradient, let its reduction finish, and bring it back to this rank's share."""

        def is_needed() -> bool:
            if state.work is None and state.gradient() is None:
                state.treat_as_own()
            return state.work is not None or state.share != 1

        def prepare() -> None:
            if (engine := self.engine()) is not None and state.work is not None:
                engine.wait(state.work)
                state.end_flight()
            state.take_own_share()

        if "after" in state.hooks and "before" not in state.hooks:
            state.hooks["before"] = hooks.before_accumulating(state.parameter(), is_needed, prepare)

    def _note_touched(self) -> None:
        """Bring the states up to date with the hooks that have run."""
        with self._note_lock:
            if not (new := self._touched[self._noted :]):
                return
            if not self._noted:
                self._is_on_old_results = new[0].holds_old_result(new.count(new[0]))
            self._noted += len(new)
            if self._engine is not None and self._sync.reduced_early:
                self._has_added_to_early_results |= not self._sync.reduced_early.copy().isdisjoint(new)
            ParameterState.mark_local(new)
            self._unreduced.update(dict.fromkeys(new))

    def _take_touched(self) -> list[ParameterState]:
        self._note_touched()
        touched, self._noted = self._touched.copy(), 0
        self._touched.clear()
        self._full.clear()
        return touched

    def _submit_buckets(self, just_touched: ParameterState, device: torch.device) -> None:
        """Autograd has a thread for each device, and each submits its own device's buckets."""
        engine = self.engine()
        for bucket in [each for each in self._full if each.device == device]:
            self._full.remove(bucket)
            self._note_touched()
            if (
                engine is None
                or self.registry.has_new_layout
                or self._is_on_old_results
                or self._overlapped[0] != self._sync.layout.version
                or not bucket.states[0].owner.is_due(more_passes=1)
                or just_touched.bucket is bucket
                or (gradients := bucket.usual_gradients()) is None
            ):
                continue
            work = BucketReduction(self._sync, bucket.number, gradients)
            if bucket.streams is not None:
                work.order = StreamOrder(bucket.streams, gradients)
            for state in bucket.states:
                if "before" not in state.hooks:
                    self._guard(state)
            ParameterState.mark_in_flight(bucket.states, work)
            self._in_flight.append((work, bucket))
            engine.submit(work)

    def _pass_ended(self) -> None:
        engine, touched = self.engine(), self._take_touched()
        self.steps_at_last_pass = Steps.taken
        owners, line = {state.owner for state in touched}, user_line()
        for owner in [each for each in self.registry.owners.copy() if each in owners]:
            owner.passes, owner.backward_line = owner.passes + 1, line
            if not owner.is_numbered:
                self.registry.number(owner)
        if engine is None:
            return
        try:
            if due := {each for each in owners if each.options.wait_in_backward and each.is_due()}:
                while self._run(engine, self._backward_sync(due)) is False:
                    pass
                self.wait_for_buckets()
        finally:
            self._unreduced = {state: None for state in self._unreduced if state.is_local()}
            ParameterState.mark_left_local(self._unreduced, self._is_on_old_results)
            self._prepare_buckets_for_next_pass(touched)

    def _backward_sync(self, owners: set[TrackedOptimizer]) -> BackwardSync:
        states = [state for state in self._unreduced if state.owner in owners]
        waiting = SyncMetadata(PASS, self.registry.has_new_layout, is_on_old_results=self._is_on_old_results)

        def describe() -> SyncMetadata:
            return with_local(waiting, [state for state in states if state.is_local()])

        return BackwardSync(self._sync, waiting, describe, self._usual(states, waiting))

    def _usual(self, local: Sequence[ParameterState], rest: SyncMetadata) -> PlannedSync | None:
        if self.registry.has_new_layout or self._has_added_to_early_results:
            return None
        plan = self._sync.layout.plan_for(local)
        gradients = None if plan is None else plan.usual_gradients()
        return None if plan is None or gradients is None else PlannedSync(plan, gradients, rest)

    def _run(self, engine: Engine, operation: Operation) -> object:
        syncs = self._sync.syncs
        operation.order = order_for(state.parameter() for state in list(self.registry.by_number.values()))
        try:
            return engine.run(operation)
        finally:
            if self._sync.syncs != syncs:  # the request was not withdrawn, so the others know of the new layout
                self.registry.has_new_layout = False
            if not self._sync.reduced_early:
                self._has_added_to_early_results = False

    def _prepare_buckets_for_next_pass(self, touched: Sequence[ParameterState] = ()) -> None:
        """Choose the buckets to reduce during the next pass, and set how many accumulations each must wait for."""
        layout = self._sync.layout
        if self._overlapped[0] != layout.version:
            self._overlapped = layout.version, [each for each in layout.overlap_buckets if self._overlaps(each)]
            buckets = {state: bucket for bucket in self._overlapped[1] for state in bucket.states}
            for state in list(self.registry.by_id.values()):
                state.bucket = buckets.get(state)
        # A shared weight under reentrant checkpoints accumulates several times. Expect the same again.
        counts = collections.Counter(touched) if self._overlapped[1] and len(set(touched)) < len(touched) else None
        for bucket in self._overlapped[1]:
            bucket.missing = sum(counts[state] or 1 for state in bucket.states) if counts else len(bucket.states)
            bucket.streams = WriterStreams(bucket.device) if bucket.device.type == "cuda" else None

    def _overlaps(self, bucket: Bucket) -> bool:
        """Reducing during the pass pays only if something other than this rank's cores does the work."""
        overlap = self._sync.layout.autotuner.choice.overlap
        if isinstance(bucket.states[0].owner.options.compression, PowerSGD):
            return False
        if overlap != "auto":
            return overlap == "always"
        has_free_core = self._cores >= session.current().placement.local_size * (torch.get_num_threads() + 1)
        has_link = self._engine is not None and self._engine.communicator.path == LINK
        return bucket.device.type != "cpu" or has_free_core or has_link

    def wait_for_buckets(self) -> None:
        if self._in_flight and (engine := self.engine()) is not None:
            in_flight, self._in_flight = self._in_flight, []
            for work, bucket in in_flight:
                engine.wait(work)
                for state in bucket.states:
                    if state.work is work:
                        state.end_flight()

    # zero_grad() and step().

    def clear(self, owner: TrackedOptimizer) -> None:
        """The optimizer is about to zero its gradients."""
        self.wait_for_buckets()
        if self.engine() is not None and owner.reduced_at > owner.cleared_at:
            for state in owner.states:
                if state.is_fresh():
                    state.note_discard()
        self._restart(owner)

    def stepped(self, owner: TrackedOptimizer) -> None:
        ParameterState.mark_stepped(owner.states)
        self.registry.forget_freed()
        self._restart(owner)

    def _restart(self, owner: TrackedOptimizer) -> None:
        owner.passes, owner.cleared_at = 0, self._sync.time if self._engine is not None else 0

    def abandon(self, owner: TrackedOptimizer) -> None:
        """Forget the optimizer's gradients, and any pass that an error has cut short."""
        self.wait_for_buckets()
        self._watcher.forget()
        self._take_touched()
        for state in owner.states:
            state.forget()
            self._unreduced.pop(state, None)
        if self.engine() is not None:
            self._prepare_buckets_for_next_pass()
        owner.discarded.clear()
        self._restart(owner)

    def synchronize(
        self, engine: Engine, owner: TrackedOptimizer, step: int, is_exact: bool, extras: StepExtras
    ) -> ExtrasByRank:
        """Reduce what is still local, shadowing other ranks' passes until all have come this far."""
        gradient_sync, before, self._stepped_at = self._sync, self._stepped_at, time.perf_counter()
        for state in self._take_touched():  # a pass has raised, or has called step() from a hook
            state.version = -1
        if self._unreduced:
            warn_of_early_edits(owner.states)
        waiting, described_at = (
            SyncMetadata(STEP, self.registry.has_new_layout),
            (gradient_sync.time, gradient_sync.syncs + 1),
        )
        if self._is_on_old_results if owner.passes else any(state.holds_old_result() for state in owner.states):
            waiting = waiting._replace(is_on_old_results=True)
        # While buckets are in flight, their states are still changing.
        first_look = None if self._in_flight else describe_step(owner, gradient_sync.edit_checks, is_exact)

        def describe() -> SyncMetadata:
            is_current = first_look and described_at == (gradient_sync.time, gradient_sync.syncs)
            rest, local = (
                first_look if first_look and is_current else describe_step(owner, gradient_sync.edit_checks, is_exact)
            )
            return with_local(rest._replace(has_new_layout=waiting.has_new_layout), local)

        usual = self._usual(first_look[1], first_look[0]) if first_look else None
        operation = StepSync(gradient_sync, waiting, describe, usual, owner)
        seconds = self._stepped_at - before if gradient_sync.layout.autotuner.is_running else 0.0
        operation.detail += tuple(extras._replace(seconds=seconds, norms=gradient_sync.edit_checks.arrived()))
        first = f" from number {owner.states[0].number}, {owner.states[0].name!r}" if owner.states else ""
        operation.spec = f"one of {len(owner.states)} parameters{first}", step
        try:
            return self._run(engine, operation)  # type: ignore[return-value]
        finally:
            owner.discarded.clear()
            self.wait_for_buckets()
            if self._unreduced or self._overlapped[0] != gradient_sync.layout.version:
                self._unreduced = {state: None for state in self._unreduced if state.is_local()}
                self._prepare_buckets_for_next_pass()

    def shadow_while_joined(self, key: Key) -> Operation:
        self.engine()
        self.registry.replace_freed(self._sync.layout.verified)
        return sync.shadow(self._sync, key, SyncMetadata(JOIN))


_trackers: dict[ProcessSet, GradientTracker] = {}


def tracker_of(process_set: ProcessSet) -> GradientTracker:
    if process_set not in _trackers:
        for removed in [
            each for each, tracker in _trackers.items() if each.process_set_id is None and not tracker.registry.owners
        ]:
            del _trackers[removed]
        _trackers[process_set] = GradientTracker(process_set)
    return _trackers[process_set]
