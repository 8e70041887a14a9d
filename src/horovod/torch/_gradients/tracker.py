"""This rank's half of reducing gradients: what happens at the end of backward(), in zero_grad() and in step()."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Iterator, Sequence

import torch

from horovod._control import JOIN
from horovod._core import Engine, Key, Operation, ProcessSet, engine_if_member, order_for, progress, session, user_line
from horovod._torch_private import current_graph_task
from horovod.torch._gradients import early_edits
from horovod.torch._gradients.autotune import Autotuner
from horovod.torch._gradients.edits import record_edited_sum
from horovod.torch._gradients.hooks import Guards
from horovod.torch._gradients.metadata import (
    PASS,
    STEP,
    ExtrasByRank,
    StepExtras,
    SyncMetadata,
    describe_step,
    with_local,
)
from horovod.torch._gradients.operations import BackwardSync, StepSync, shadow
from horovod.torch._gradients.overlap import Overlap
from horovod.torch._gradients.passes import PassLog
from horovod.torch._gradients.plan import BucketLayout
from horovod.torch._gradients.registry import ParameterRegistry
from horovod.torch._gradients.state import (
    ParameterState,
    TrackedOptimizer,
    end_flight,
    local_among,
    mark_left_local,
    mark_stepped,
)
from horovod.torch._gradients.sync import GradientSync, PlannedSync

_optimizer_of = operator.attrgetter("optimizer")


class GradientTracker:
    """Follows one process set's gradients through backward(), step() and zero_grad()."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._passes = PassLog(self._pass_started, self._pass_ended)
        self._guards = Guards(self._needs_preparing, self._prepare_for_accumulation)
        self.registry = ParameterRegistry(self._passes.watcher.hook, self._guards.arm)
        self._passes.states_by_id = self.registry.by_id
        self.steps_at_last_pass = -1  # progress.steps, which counts for all optimizers, when the last pass ended
        self._has_added_to_early_results = False  # Autograd added to a gradient after its bucket was reduced.
        self._stepped_at = time.perf_counter()

        self._engine: Engine | None = None
        self._joins = 0
        self._sync: GradientSync  # These two belong to the engine, and exist while there is one.
        self._overlap: Overlap

        self.early_edits = early_edits.EarlyEdits()
        self._first_left_local: ParameterState | None = None  # Its guard looks for early edits as the next pass begins.
        self._compared_in_task = -1  # the graph task in which that guard last did so
        self._no_sync_depth = 0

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
            self._forget_history(self._sync.reduction_count)
        return engine

    def _begin_generation(self, engine: Engine | None) -> None:
        if self._engine is not None:
            self._overlap.detach()
        self._engine, self._joins = engine, 0
        for state in list(self.registry.by_id.values()):
            state.restart()
        self._forget_history(0)
        if engine is not None:
            progress.used_settings.update(("bucket_bytes", "autotune"))
            autotuner = Autotuner(session.current().settings, keeps_log=engine.communicator.rank == 0)
            layout = BucketLayout(self.registry.by_number, engine.ranks, autotuner)
            self._sync = GradientSync(engine, self.registry.by_number, layout, self._guards.arm)
            self._overlap = Overlap(engine, self._sync, self._passes, self._guards, self.registry)

    def _forget_history(self, now: int) -> None:
        self.registry.history_starts_at = now
        for optimizer in self.registry.optimizers.copy():
            optimizer.cleared_at = optimizer.reduced_at = now
            optimizer.discarded.clear()

    # The backward pass.

    def _pass_started(self, added_to: torch.Tensor | None) -> None:
        """A pass that begins with another gradient than the last one did has not met the guard for early edits."""
        self.engine()
        is_unchecked = self._first_left_local is not None and self._compared_in_task != current_graph_task()
        if is_unchecked and not self._passes.touched():
            first = self.registry.by_id.get(id(added_to))
            self.early_edits.compare([first] if first else [])

    def _needs_preparing(self, state: ParameterState) -> bool:
        """An armed guard asks this when autograd has computed a gradient, which it may be about to add to `.grad`."""
        if state is self._first_left_local:
            self._compared_in_task = current_graph_task()
            self.early_edits.compare(self._passes.touched())
        if state.work is None and state.local_scale != 1 and state.gradient() is None:
            state.treat_as_own()
        return state.work is not None or state.local_scale != 1

    def _prepare_for_accumulation(self, state: ParameterState) -> None:
        """Let the gradient's reduction finish, and scale it back to this rank's part."""
        engine, work = self.engine(), state.work
        if engine is not None and work is not None:
            engine.wait(work)
            end_flight([state], work)
        record_edited_sum(state)
        state.scale_to_local_part()

    def _end_pass(self) -> list[ParameterState]:
        """Return a state for each accumulation of the pass."""
        touched, unsubmitted = self._passes.end_pass()
        if self._engine is not None and self._sync.reduced_early:
            self._has_added_to_early_results |= not self._sync.reduced_early.copy().isdisjoint(unsubmitted)
        return touched

    def _pass_ended(self) -> None:
        engine, touched = self.engine(), self._end_pass()
        self.steps_at_last_pass = progress.steps
        optimizers, line = set(map(_optimizer_of, touched)), user_line()
        for optimizer in filter(optimizers.__contains__, self.registry.optimizers.copy()):
            optimizer.passes, optimizer.backward_line = optimizer.passes + 1, line
            if not optimizer.is_numbered:
                self.registry.number(optimizer)
        if engine is None:
            return
        self.early_edits.compare(touched)
        due = {optimizer for optimizer in optimizers if optimizer.options.wait_in_backward and optimizer.is_due()}
        try:
            if due:
                while self._run(engine, self._backward_sync(due)) is False:
                    pass
                self.wait_for_buckets()
        finally:
            self._passes.drop_reduced()
            mark_left_local(self._passes.unreduced, self._passes.accumulated_on_stale_grads)
            self._watch_for_early_edits()
            self._overlap.prepare()

    def _backward_sync(self, optimizers: set[TrackedOptimizer]) -> BackwardSync:
        states = [state for state in self._passes.unreduced if state.optimizer in optimizers]
        is_on_stale = self._passes.accumulated_on_stale_grads
        waiting = SyncMetadata(PASS, self.registry.has_new_layout, accumulated_on_stale_grads=is_on_stale)
        planned = self._planned(states, waiting)
        return BackwardSync(self._sync, waiting, lambda: with_local(waiting, local_among(states)), planned)

    def _planned(self, local: Sequence[ParameterState], metadata: SyncMetadata) -> PlannedSync | None:
        """Return None unless this rank can take the usual path. See [Note: The usual step]."""
        if self.registry.has_new_layout or self._has_added_to_early_results or metadata.refusal:
            return None
        plan = self._sync.layout.plan_for(local)
        gradients = None if plan is None else plan.planned_gradients()
        return None if plan is None or gradients is None else PlannedSync(plan, gradients, metadata)

    def _run(self, engine: Engine, operation: Operation) -> object:
        sync_count = self._sync.sync_count
        operation.order = order_for(self.registry.parameters)
        try:
            return engine.run(operation)
        finally:
            was_withdrawn = self._sync.sync_count == sync_count
            if not was_withdrawn:  # The others now know of the new layout.
                self.registry.has_new_layout = False
            if not self._sync.reduced_early:
                self._has_added_to_early_results = False

    def wait_for_buckets(self) -> None:
        if self._engine is not None and self._overlap.in_flight and self.engine() is not None:
            self._overlap.wait()

    # See [Note: Early edits].

    def _watch_for_early_edits(self, allows_assignment: bool = False) -> None:
        """Edits are harmless in a job of one rank, which may still have an engine because it is elastic."""
        if self._engine is None or len(self._engine.ranks) == 1 or self._no_sync_depth:
            return
        unreduced = self._passes.unreduced
        self.early_edits.record(unreduced, allows_assignment)
        self._first_left_local = next(filter(unreduced.__contains__, self._passes.last_touched), None)
        if self._first_left_local is not None:
            self._guards.arm([self._first_left_local])

    @contextlib.contextmanager
    def allowing_early_edits(self, optimizer: TrackedOptimizer) -> Iterator[None]:
        self.early_edits.compare(self._passes.touched())
        self.early_edits.record(())
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1
            self._watch_for_early_edits(allows_assignment=True)  # Such passes are often not for training.
            early_edits.forget_clipping(set(optimizer.states).difference(self._passes.unreduced))

    # zero_grad() and step().

    def clear(self, optimizer: TrackedOptimizer) -> None:
        """The optimizer is about to zero its gradients."""
        self.wait_for_buckets()
        if self.engine() is not None and optimizer.reduced_at > optimizer.cleared_at:
            for state in filter(ParameterState.is_fresh, optimizer.states):
                state.note_discard()
        self._begin_step(optimizer)

    def stepped(self, optimizer: TrackedOptimizer) -> None:
        mark_stepped(optimizer.states)
        self.registry.forget_freed()
        self._begin_step(optimizer)

    def _begin_step(self, optimizer: TrackedOptimizer) -> None:
        self.early_edits.forget(optimizer)
        optimizer.edited_sums.clear()
        optimizer.passes = 0
        optimizer.cleared_at = 0 if self._engine is None else self._sync.reduction_count

    def abandon(self, optimizer: TrackedOptimizer) -> None:
        """Forget the optimizer's gradients, and any pass that an error has cut short."""
        self.wait_for_buckets()
        self._passes.watcher.forget()
        self._end_pass()
        for state in optimizer.states:
            state.forget()
        self._passes.drop_reduced()
        if self.engine() is not None:
            self._overlap.prepare()
        optimizer.discarded.clear()
        self._begin_step(optimizer)

    def synchronize(
        self, engine: Engine, optimizer: TrackedOptimizer, step: int, is_exact: bool, extras: StepExtras
    ) -> ExtrasByRank:
        """Reduce what is still local, shadowing other ranks' passes until all have come this far."""
        touched = self._end_pass()  # There are some if a pass has raised, or has called step() from a hook.
        for state in touched:
            state.forget_version()
        self.early_edits.compare(touched)
        edited = self.early_edits.forget(optimizer)
        if edited is not None:
            edited.note_early_edit()

        operation = self._step_sync(optimizer, is_exact)
        before, self._stepped_at = self._stepped_at, time.perf_counter()
        seconds = self._stepped_at - before if self._sync.layout.autotuner.is_running else 0.0
        have_edits_differed = self._sync.edit_checks.has_seen_difference()
        operation.detail += tuple(extras._replace(seconds=seconds, have_edits_differed=have_edits_differed))
        first = f" from number {optimizer.states[0].number}, {optimizer.states[0].name!r}" if optimizer.states else ""
        operation.spec = f"one of {len(optimizer.states)} parameters{first}", step
        try:
            return self._run(engine, operation)  # type: ignore[return-value]
        finally:
            optimizer.discarded.clear()
            optimizer.refusal = ""
            self.wait_for_buckets()
            if self._passes.unreduced or not self._overlap.is_current():
                self._passes.drop_reduced()
                self._overlap.prepare()

    def _step_sync(self, optimizer: TrackedOptimizer, is_exact: bool) -> StepSync:
        sync = self._sync
        if optimizer.passes:
            is_on_stale = self._passes.accumulated_on_stale_grads
        else:
            is_on_stale = any(state.holds_stale_result() for state in optimizer.states)
        waiting = SyncMetadata(STEP, self.registry.has_new_layout, accumulated_on_stale_grads=is_on_stale)
        # While buckets are in flight, their states are still changing.
        cached = None if self._overlap.in_flight else describe_step(optimizer, sync.edit_checks, is_exact)
        counts_if_nothing_intervenes = sync.reduction_count, sync.sync_count + 1

        def describe() -> SyncMetadata:
            is_current = counts_if_nothing_intervenes == (sync.reduction_count, sync.sync_count)
            metadata, local = cached if cached and is_current else describe_step(optimizer, sync.edit_checks, is_exact)
            edited = [self.registry.by_number[number] for number, _, _ in metadata.edited]
            clipped = tuple(state.number for state in edited if early_edits.was_clipped_after_an_edit(state))
            metadata = metadata._replace(has_new_layout=waiting.has_new_layout, clipped_after_edit=clipped)
            return with_local(metadata, local)

        planned = cached and self._planned(local=cached[1], metadata=cached[0])
        return StepSync(sync, waiting, describe, planned, optimizer)

    def shadow_while_joined(self, key: Key) -> Operation:
        self.engine()
        self.registry.replace_freed(self._sync.layout.verified)
        return shadow(self._sync, key, SyncMetadata(JOIN))


_trackers: dict[ProcessSet, GradientTracker] = {}


def tracker_of(process_set: ProcessSet) -> GradientTracker:
    if process_set not in _trackers:
        for other, tracker in list(_trackers.items()):
            if other.process_set_id is None and not tracker.registry.optimizers:  # That set has been removed.
                del _trackers[other]
        _trackers[process_set] = GradientTracker(process_set)
    return _trackers[process_set]
