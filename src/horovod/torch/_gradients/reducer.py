"""This rank's half of reducing gradients: hooks on parameters, and the waits in backward() and step()."""

from __future__ import annotations

import collections
import itertools
import os
import time
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._control import JOIN
from horovod._control.health import LINK
from horovod._core import (
    Engine,
    Key,
    Operation,
    ProcessSet,
    Steps,
    StreamOrder,
    WriterStreams,
    order_for,
    session,
    uncompiled,
)
from horovod._torch_private import version_of
from horovod.torch._gradients import operations, reports
from horovod.torch._gradients.buckets import Bucket
from horovod.torch._gradients.ledger import Ledger
from horovod.torch._gradients.passes import PassWatcher
from horovod.torch._gradients.reports import PASS, STEP, Report
from horovod.torch._gradients.slots import Policy, Slot, dense_gradients, thawed
from horovod.torch._gradients.tuner import Tuner
from horovod.torch.compression import PowerSGD


class Reducer:
    """Owns each parameter of a process set once, however many optimizers hold it.

    Parameters are numbered in the order of their first wrap, since names collide between models.
    """

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self.by_id: dict[int, Slot] = {}
        self._by_number: dict[int, Slot] = {}
        self._numbers = itertools.count()
        self.clock = 0  # counts reductions
        self.passes = 0
        self.steps_at_last_pass = -1  # of all optimizers
        self.handovers = 0  # of parameters from one optimizer to another
        self._watcher = PassWatcher(self._pass_ended)
        self._touched: list[Slot] = []  # in this pass
        self._unreduced: dict[Slot, None] = {}  # touched in earlier ones
        self._full: list[Bucket] = []
        self._flights: list[tuple[Operation, Bucket]] = []
        self._rewrapped = False
        self._synchronized_at = time.perf_counter()
        self._engine: Engine | None = None
        self._ledger: Ledger
        self._armed: tuple[int, list[Bucket]] = (0, [])
        self._hook = self._make_hook()

    def adopt(self, parameter: torch.Tensor, name: str, policy: Policy) -> Slot:
        """Never communicates."""
        if (slot := self.by_id.get(key := id(parameter))) is None:
            number = next(self._numbers)

            def forget(_: object) -> None:
                del self.by_id[key], self._by_number[number]

            slot = self.by_id[key] = self._by_number[number] = Slot(
                number, name, weakref.ref(parameter, forget), policy
            )
            if parameter.is_floating_point() or parameter.is_complex():
                with thawed(parameter):
                    parameter.register_post_accumulate_grad_hook(types.MethodType(self._hook, slot))
        elif slot.policy is not policy:
            slot.policy, self._rewrapped = policy, True
            self.handovers += 1
        return slot

    def _make_hook(self) -> Callable[[Slot, torch.Tensor], None]:
        """One for all parameters, since a closure for each would cost it several cache misses in every pass."""
        watcher, touch, full = self._watcher, self._touched.append, self._full

        def accumulated(slot: Slot, parameter: torch.Tensor) -> None:
            if watcher.queued is None:
                watcher.watch()
            slot.is_local = True
            touch(slot)
            if full:  # one hook late, so that the user's own hooks on a bucket's last parameter have run
                self._launch(slot, parameter.device)
            if (bucket := slot.bucket) is not None:
                if bucket.streams is not None:
                    bucket.streams.add_current()
                bucket.missing -= 1
                if not bucket.missing:
                    full.append(bucket)

        return accumulated

    def engine(self) -> Engine | None:
        """The engine to reduce with, or None where gradients are complete as they are."""
        engine = self._process_set._engine
        if engine is not None and engine.communicator.is_alone:
            engine = None
        if engine is not self._engine:
            self._begin_generation(engine)
        return engine

    def _begin_generation(self, engine: Engine | None) -> None:
        self._engine, self._armed = engine, (0, [])
        self._flights.clear()
        self._full.clear()
        for slot in list(self._by_number.values()):
            slot.bucket = slot.flight = slot.leader = None
        if engine is None:
            return
        self._ledger = Ledger(
            self._by_number,
            engine.ranks,
            Tuner(session.current().settings, keeps_log=engine.communicator.rank == 0),
            self._tick,
            lambda slot: slot.guard(self._before_accumulating),
        )

    def _tick(self) -> int:
        self.clock += 1
        return self.clock

    def _launch(self, just_touched: Slot, device: torch.device) -> None:
        """Autograd has a thread for each device, and each launches its own device's buckets."""
        engine = self.engine()
        for bucket in [each for each in self._full if each.device == device]:
            self._full.remove(bucket)
            policy, gradients = bucket.slots[0].policy, dense_gradients(bucket.slots)
            if (
                engine is None
                or self._rewrapped
                or self._armed[0] != self._ledger.layout_version
                or policy.passes + 1 < policy.passes_per_step
                or just_touched.bucket is bucket
                or gradients is None
            ):
                continue
            flight = operations.BucketReady(self._ledger, bucket.number)
            if bucket.streams is not None:
                flight.order = StreamOrder(bucket.streams, gradients)
            for slot in bucket.slots:
                slot.guard(self._before_accumulating)
            engine.submit(flight)
            for slot in bucket.slots:
                slot.flight = flight
            self._flights.append((flight, bucket))

    def _before_accumulating(self, slot: Slot) -> None:
        if slot.flight is not None and (engine := self.engine()) is not None:
            flight, slot.flight = slot.flight, None
            if flight is not None:  # unless it went with an earlier generation
                engine.wait(flight)
        if slot.share != 1:
            slot.take_own_share()

    @uncompiled
    def _pass_ended(self) -> None:
        touched = self._collect_touched()
        self.passes, self.steps_at_last_pass = self.passes + 1, Steps.taken
        policies = {slot.policy for slot in touched}
        for policy in policies:
            policy.passes += 1
        if (engine := self.engine()) is None:
            return
        due = {policy for policy in policies if policy.wait_in_backward and policy.passes >= policy.passes_per_step}
        try:
            if due:
                self._settle(engine, operations.PassEnded(self._ledger, lambda: self._report_pass(due)))
                self.land()
        finally:
            self._unreduced = {slot: None for slot in self._unreduced if slot.is_local}
            for slot in self._unreduced:
                gradient = slot.gradient()
                slot.version = -1 if gradient is None or slot.flight else version_of(gradient)
            self._arm(touched)

    def _settle(self, engine: Engine, operation: Operation) -> list[Report]:
        operation.order = order_for(slot.parameter() for slot in list(self._by_number.values()))
        return engine.run(operation)

    def _collect_touched(self) -> list[Slot]:
        touched = self._touched.copy()
        self._touched.clear()
        self._full.clear()
        self._unreduced.update(dict.fromkeys(touched))
        return touched

    def _report_pass(self, due: set[Policy]) -> Report:
        local = [slot for slot in self._unreduced if slot.is_local and slot.policy in due]
        return self._report(PASS, reports.local_gradients(local))

    def _report(self, rule: int, fields: dict[str, Any]) -> Report:
        rewrapped, self._rewrapped = self._rewrapped, False
        return Report(rule, rewrapped, **fields)

    def _arm(self, touched: Sequence[Slot] = ()) -> None:
        """Let buckets count their gradients in the next pass."""
        if self._armed[0] != self._ledger.layout_version:
            for slot in list(self._by_number.values()):
                slot.bucket = None
            self._armed = self._ledger.layout_version, [each for each in self._ledger.buckets if self._overlaps(each)]
            for bucket in self._armed[1]:
                for slot in bucket.slots:
                    slot.bucket = bucket
        # A shared weight under reentrant checkpoints accumulates several times. Expect the same again.
        counts = collections.Counter(touched) if self._armed[1] else {}
        for bucket in self._armed[1]:
            bucket.missing = sum(counts.get(slot, 1) for slot in bucket.slots)
            bucket.device = device = getattr(bucket.slots[0].parameter(), "device", None)
            bucket.streams = WriterStreams(device) if device is not None and device.type == "cuda" else None

    def _overlaps(self, bucket: Bucket) -> bool:
        """Reducing during the pass pays only if something other than this rank's cores does the work."""
        parameter, overlap = bucket.slots[0].parameter(), self._ledger.tuner.choice.overlap
        if parameter is None or isinstance(bucket.slots[0].policy.compression, PowerSGD):
            return False
        if overlap != "auto":
            return overlap == "always"
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        has_free_core = cores >= session.current().placement.local_size * (torch.get_num_threads() + 1)
        return (
            parameter.is_cuda or has_free_core or (self._engine is not None and self._engine.communicator.path == LINK)
        )

    def land(self) -> None:
        """Wait for the buckets in flight."""
        if self._flights and (engine := self.engine()) is not None:
            flights, self._flights = self._flights, []
            for flight, bucket in flights:
                engine.wait(flight)
                for slot in bucket.slots:
                    slot.flight = None

    def abandon(self, slots: Sequence[Slot]) -> None:
        """Forget these gradients, and any pass that an error has cut short."""
        self.land()
        self._watcher.forget()
        self._collect_touched()
        for slot in slots:
            slot.is_local, slot.share, slot.flight = False, 1.0, None
            self._unreduced.pop(slot, None)
        if self.engine() is not None:
            self._arm()

    def synchronize(
        self, engine: Engine, slots: Sequence[Slot], policy: Policy, step: int, is_exact: bool, **loss: Any
    ) -> list[Report]:
        """Reduce what is still local, serving other ranks' passes until all have come this far."""

        def report() -> Report:
            gradients = reports.gradients_at_step(slots, policy, self._ledger.edit_checks, is_exact)
            return self._report(STEP, gradients | loss | {"seconds": seconds})

        before, self._synchronized_at = self._synchronized_at, time.perf_counter()
        seconds = self._synchronized_at - before if self._ledger.tuner.is_running else 0.0

        if self._touched:  # a pass has raised, or has called step() from a hook
            for slot in self._collect_touched():
                slot.version = -1
        if self._unreduced:
            reports.warn_of_early_edits(slots)
        first = slots[0] if slots else None
        identity = f"one of {len(slots)} parameters" + (f" from number {first.number}, {first.name!r}" if first else "")
        try:
            active = self._settle(engine, operations.StepReached(self._ledger, report, identity, step))
        finally:
            self.land()
        if self._unreduced or self._armed[0] != self._ledger.layout_version:
            self._unreduced = {slot: None for slot in self._unreduced if slot.is_local}
            self._arm()
        return active

    def shadow_while_joined(self, key: Key) -> Operation:
        self.engine()
        return operations.shadow(self._ledger, key, JOIN)


_reducers: dict[ProcessSet, Reducer] = {}


def reducer_of(process_set: ProcessSet) -> Reducer:
    if process_set not in _reducers:
        _reducers[process_set] = Reducer(process_set)
    return _reducers[process_set]
