"""Which gradients the backward passes have added to, and which of those are still to be reduced."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping

import torch

from horovod.torch._gradients.hooks import PassWatcher
from horovod.torch._gradients.plan import Bucket
from horovod.torch._gradients.state import ParameterState, local_among, mark_local


class PassLog:
    """The hooks only list parameters. This turns that list into marks on their states, many at a time."""

    def __init__(self, on_start: Callable[[torch.Tensor | None], None], on_end: Callable[[], None]) -> None:
        self.watcher = PassWatcher(on_start, on_end)
        self.states_by_id: Mapping[int, ParameterState] = {}
        self.unreduced: dict[ParameterState, None] = {}  # marked local since the ranks last reduced together
        self.accumulated_on_stale_grads = False  # The pass added to the last step's gradients, which were not cleared.
        self.last_touched: list[ParameterState] = []  # in the last pass that ended
        self._touched: list[ParameterState] = []  # in this pass, once for each accumulation
        self._unmarked: list[ParameterState] = []
        self._lock = threading.Lock()  # Autograd runs the hooks of each device on a thread of its own.

    def touched(self) -> list[ParameterState]:
        """The gradients that this pass has added to so far, in order."""
        with self._lock:
            return self._collect()

    def _collect(self) -> list[ParameterState]:
        parameters = self.watcher.take_parameters()
        new = list(filter(None, map(self.states_by_id.get, map(id, parameters))))
        if new and not self._touched:
            self.accumulated_on_stale_grads = new[0].holds_stale_result(new.count(new[0]))
        self._touched += new
        self._unmarked += new
        return self._touched

    def mark_if_complete(self, bucket: Bucket) -> bool:
        """If the pass has given the bucket all that it expects, mark its gradients local, and say so."""
        with self._lock:
            self._collect()
            own = list(filter(bucket.members.__contains__, self._unmarked))
            if len(own) < bucket.expected or not bucket.members.issubset(own):
                return False
            self._unmarked = list(itertools.filterfalse(bucket.members.__contains__, self._unmarked))
            self._mark(own)
            return True

    def end_pass(self) -> tuple[list[ParameterState], list[ParameterState]]:
        """Mark the rest. Return every accumulation of the pass, and those that no bucket had taken."""
        with self._lock:
            touched, rest = self._collect(), self._unmarked
            self._touched, self._unmarked = [], []
            if touched:
                self._mark(rest)
                self.last_touched = touched
            return touched, rest

    def _mark(self, states: list[ParameterState]) -> None:
        mark_local(states)
        self.unreduced.update(dict.fromkeys(states))

    def drop_reduced(self) -> None:
        self.unreduced = dict.fromkeys(local_among(self.unreduced))
