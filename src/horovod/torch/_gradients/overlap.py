"""Reducing buckets while the backward pass goes on.

A pass is expected to produce its gradients in the order of the last one. So only one parameter for each bucket, its
trigger, has a hook that runs Python: the one that came just after the bucket's last gradient. By then the script's own
hooks on the bucket have run too. A trigger submits whatever is complete, and the end of the pass reduces the rest.
"""

from __future__ import annotations

import collections
import functools
import itertools

import torch

from horovod._control import usable_cores
from horovod._control.health import LINK
from horovod._core import Engine, Operation, StreamOrder, WriterStreams, session
from horovod.torch._gradients import hooks
from horovod.torch._gradients.operations import BucketReduction
from horovod.torch._gradients.passes import PassLog
from horovod.torch._gradients.plan import Bucket
from horovod.torch._gradients.registry import ParameterRegistry
from horovod.torch._gradients.state import ParameterState, end_flight, mark_in_flight, records_among
from horovod.torch._gradients.sync import GradientSync


class Overlap:
    """One generation's buckets that are submitted during a pass."""

    def __init__(
        self, engine: Engine, sync: GradientSync, passes: PassLog, guards: hooks.Guards, registry: ParameterRegistry
    ) -> None:
        self._engine, self._sync, self._passes, self._guards, self._registry = engine, sync, passes, guards, registry
        self._cores = usable_cores()
        self._versions = 0, 0  # of the layout and of the registry's hooks, when the buckets were chosen
        self._buckets: list[Bucket] = []
        self._waiting: list[Bucket] = []  # those that this pass has not submitted
        self._triggers: dict[Bucket, ParameterState] = {}
        self._streams: dict[Bucket, WriterStreams] = {}
        self.in_flight: list[tuple[Operation, Bucket]] = []

    def is_current(self) -> bool:
        return self._versions == (self._sync.layout.version, self._registry.hook_version)

    def detach(self) -> None:
        for bucket, trigger in self._triggers.items():
            hooks.remove(trigger, ("trigger", bucket))
        for bucket in self._streams:
            for state in bucket.states:
                hooks.remove(state, "stream")
        self._buckets, self._waiting, self._triggers, self._streams = [], [], {}, {}

    def prepare(self) -> None:
        """Get ready for the next pass."""
        if not self.is_current():
            self._choose_buckets()
        if not self._buckets:
            return
        touched = self._passes.last_touched
        positions = dict(zip(touched, itertools.count()))
        # A shared weight under reentrant checkpoints accumulates several times. Expect the same again.
        counts = collections.Counter(touched) if len(positions) < len(touched) else None
        for bucket in self._buckets:
            bucket.expected = sum(counts[state] or 1 for state in bucket.states) if counts else len(bucket.states)
            last = max(map(positions.get, bucket.states, itertools.repeat(len(touched))))
            if last + 1 < len(touched) and self._triggers.get(bucket) is not touched[last + 1]:
                self._set_trigger(bucket, touched[last + 1])
        for streams in self._streams.values():
            streams.clear()
        self._waiting = self._buckets.copy()

    def _choose_buckets(self) -> None:
        self.detach()
        self._versions = self._sync.layout.version, self._registry.hook_version
        self._buckets = list(filter(self._pays, self._sync.layout.overlap_buckets))
        for bucket in self._buckets:
            if bucket.device.type != "cpu":
                self._streams[bucket] = streams = WriterStreams(bucket.device)
                for state in bucket.states:
                    hooks.add(state, "stream", streams.add_current)

    def _pays(self, bucket: Bucket) -> bool:
        """Reducing during the pass pays only if something other than this rank's cores does the work."""
        choice = self._sync.layout.autotuner.choice.overlap
        if choice != "auto":
            return choice == "always"
        has_free_core = self._cores >= session.current().placement.local_size * (torch.get_num_threads() + 1)
        return bucket.device.type != "cpu" or has_free_core or self._engine.communicator.path == LINK

    def _set_trigger(self, bucket: Bucket, trigger: ParameterState) -> None:
        if bucket in self._triggers:
            hooks.remove(self._triggers[bucket], ("trigger", bucket))
        self._triggers[bucket] = trigger
        hooks.add(trigger, ("trigger", bucket), hooks.Uncompiled(functools.partial(self._submit_complete, trigger)))

    def _submit_complete(self, trigger: ParameterState, parameter: torch.Tensor) -> None:
        """Autograd has a thread for each device, and each submits its own device's buckets, in their order."""
        if self._registry.has_new_layout or not self.is_current():
            return
        for bucket in self._waiting.copy():
            if bucket.device != parameter.device or trigger in bucket.members:
                continue
            if not bucket.states[0].optimizer.is_due(more_passes=1):
                continue
            if self._passes.mark_if_complete(bucket):
                self._waiting.remove(bucket)
                self._submit(bucket)

    def _submit(self, bucket: Bucket) -> None:
        gradients = None if self._passes.accumulated_on_stale_grads else bucket.planned_gradients()
        if gradients is None:
            return
        work = BucketReduction(self._sync, bucket.number, gradients)
        if bucket in self._streams:
            work.order = StreamOrder(self._streams[bucket], gradients)
        self._guards.arm(bucket.states)
        mark_in_flight(bucket.states, work)
        self.in_flight.append((work, bucket))
        self._engine.submit(work)

    def wait(self) -> None:
        in_flight, self.in_flight = self.in_flight, []
        for work, bucket in in_flight:
            self._engine.wait(work)
            end_flight(bucket.states, work)
            if all(record.local_scale == 1 and record.work is None for record in records_among(bucket.states)):
                self._guards.disarm(bucket.states)
