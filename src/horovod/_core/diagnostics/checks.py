"""A rank's part of [Note: Checks], for any framework: when to take samples, and sending them to the coordinator."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._control.health import mistakes
from horovod._control.rpc import Client
from horovod._core.diagnostics.digests import Digests
from horovod._core.engine import Engine
from horovod._core.transport import is_capturing

# A visit reads one share of the weights. Two shares take 94 steps and twenty take 940, which leaves a GPU some steps
# to deliver the digests. The period is prime, so that it does not keep meeting the same phase of a script's own cycle.
_VISIT_PERIOD = 47
_FEWEST_SHARES, _MOST_SHARES = 2, 20
_SHARE_BYTES = 2**27
_GRADIENT_STEPS = frozenset((4, 12, 20, 50))  # One more than the coordinator needs, since a step may overflow.
_LAST_DIGESTS_SECONDS = 1.0
_NAN_FIX = (
    "Run the job again with `horovodrun --detect-nan`, or with ROUNDEL_DETECT_NAN=1, which ends it at the first such "
    "gradient and names the rank, the parameter and the step."
)
_SAMPLER_FIX = (
    "Give each rank its own part of the data, with a sampler such as DistributedSampler(dataset, hvd.size(), "
    "hvd.rank()), a shard of the dataset, or a seed of its own."
)


class SampleSender:
    """Sends one generation's samples, each once its digests have reached the host."""

    def __init__(self, client: Client, generation: str, rank: int) -> None:
        self._client, self._generation, self._rank = client, generation, rank
        self._serials: weakref.WeakKeyDictionary[Engine, collections.Counter[int]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self.waiting: collections.deque[tuple[Sequence[Digests], Callable[[], None]]] = collections.deque()

    def name_series(self, engine: Engine, process_set_id: int | None) -> str:
        """Ranks take the first steps of their optimizers in the same order, so that order can name them."""
        serials = self._serials.setdefault(engine, collections.Counter())
        serials[engine.joins] += 1
        return f"{process_set_id}/{engine.joins}/{serials[engine.joins]}"

    def send(
        self, topic: str, series: str, size: int, steps: tuple[int, int], values: dict[str, Any], fix: str
    ) -> None:
        sample = mistakes.Sample(topic, f"{self._generation}/{series}", size, self._rank, *steps, values, fix)
        with contextlib.suppress(OSError):  # The client's own thread reports a lost coordinator.
            self._client.tell("sample", sample=sample)

    def when_arrived(self, digests: Sequence[Digests], send: Callable[[], None]) -> None:
        self.waiting.append((digests, send))
        self.send_arrived()

    def send_arrived(self) -> None:
        with self._lock:
            while self.waiting and not is_capturing() and all(each.have_arrived() for each in self.waiting[0][0]):
                self.waiting.popleft()[1]()

    def finish(self) -> None:
        """Send what a GPU still owes, so that a job of a single step is checked too."""
        deadline = time.monotonic() + _LAST_DIGESTS_SECONDS
        with contextlib.suppress(RuntimeError):  # The script has met this CUDA error already, or never will.
            while self.waiting and time.monotonic() < deadline:
                time.sleep(0.001)
                self.send_arrived()


class SampleSeries:
    """The samples of one optimizer, from the start of a generation or the end of a join() to the next of those.

    In that time every rank that has not joined counts the same steps.
    """

    def __init__(self, sender: SampleSender, engine: Engine, process_set_id: int | None, first_visit: int = 1) -> None:
        self._sender, self._name = sender, sender.name_series(engine, process_set_id)
        self._engine, self._joins, self._size = weakref.ref(engine), engine.joins, len(engine.ranks)
        self._first_visit = first_visit
        self._infinite_at_first: set[str] = set()
        self._model_bytes = 0
        self.step = 0

    def is_current(self, engine: Engine) -> bool:
        return engine is self._engine() and engine.joins == self._joins

    def advance(self) -> bool:
        """Count a step, and return whether it is one at which to sample the weights and the settings."""
        self.step += 1
        if self._sender.waiting:
            self._sender.send_arrived()
        return (self.step % _VISIT_PERIOD == 0 or self.step == self._first_visit) and not is_capturing()

    @staticmethod
    def samples_gradients_at(step: int) -> bool:
        return step in _GRADIENT_STEPS

    def share(self) -> slice:
        """Which of the weights this visit reads. The first reads them all, which shows the size of the model."""
        if self.step == self._first_visit:
            return slice(None)
        shares = min(max(math.ceil(self._model_bytes / _SHARE_BYTES), _FEWEST_SHARES), _MOST_SHARES)
        return slice(self.step // _VISIT_PERIOD % shares, None, shares)

    def send_weights(self, weights: dict[str, torch.Tensor], total_steps: int, fix: str | None) -> None:
        """Have the weights checked for NaN. With a `fix`, also have them compared with the other ranks'."""
        if self.step == self._first_visit:
            self._model_bytes = sum(each.nbytes for each in weights.values())
        names, digests, steps = list(weights), Digests(list(weights.values())), (self.step, total_steps)
        # A CPU and a GPU have different digests, so ranks that place their weights differently are not compared.
        series = f"{self._name}/{sum(each.is_cpu for each in weights.values())}"

        def send() -> None:
            norms = dict(zip(names, digests.norms, strict=True))
            if steps[0] == self._first_visit:  # Some models begin with -inf in a parameter, as a mask.
                self._infinite_at_first = {name for name, norm in norms.items() if math.isinf(norm)}
            values = dict(zip(names, digests.digests, strict=True))
            for name, norm in norms.items() if not digests.are_finite() else ():
                if math.isnan(norm) or (math.isinf(norm) and name not in self._infinite_at_first):
                    self._sender.send(mistakes.NON_FINITE, series, self._size, steps, {name: None}, _NAN_FIX)
                    return
            if fix is not None:
                self._sender.send(mistakes.WEIGHTS, series, self._size, steps, values, fix)

        self._sender.when_arrived([digests], send)

    def send_settings(self, settings: dict[str, str], total_steps: int, fix: str) -> None:
        self._sender.send(mistakes.SETTINGS, self._name, self._size, (self.step, total_steps), settings, fix)

    def send_gradients(self, parts: Sequence[Digests], total_steps: int) -> None:
        """`parts` cover every gradient of this step, as it was before its reduction."""
        steps = self.step, total_steps

        def send() -> None:
            if all(part.are_finite() for part in parts):  # An overflow can look the same whatever the data.
                digest = sum(sum(part.digests) for part in parts) % 2**64
                self._sender.send(mistakes.GRADIENTS, self._name, self._size, steps, {"all": digest}, _SAMPLER_FIX)

        self._sender.when_arrived(parts, send)
