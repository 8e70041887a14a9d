"""A rank's part of [Note: Checks], for any framework: when to take samples, and where they go."""

from __future__ import annotations

import collections
import contextlib
import marshal
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import xxhash

from horovod._control.health import mistakes
from horovod._control.rpc import Client
from horovod._core.diagnostics import replicas
from horovod._core.diagnostics.digests import Digests
from horovod._core.diagnostics.replicas import Replica, Weights
from horovod._core.engine import Engine
from horovod._core.transport import is_capturing
from horovod._errors import MismatchError

_CHECK_PERIOD = 47
_FEWEST_SLICES, _MOST_SLICES = 2, 20
_SLICE_BYTES = 2**27
_SMALL_MODEL_BYTES = 2**20  # A model of this size is hashed whole.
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


def is_check_due(step: int, period: int) -> bool:
    """Weights are checked in steps 1, 2, 4 and so on, and then once in each period.

    That should be prime, so that it does not keep meeting the same phase of a script's own cycle.
    """
    return step % period == 0 or (step < period and step.bit_count() == 1)


class SampleSender:
    """Sends one generation's samples, each once its digests have reached the host."""

    def __init__(self, client: Client, generation: str, rank: int) -> None:
        self._client, self._generation, self.rank = client, generation, rank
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
        sample = mistakes.Sample(topic, f"{self._generation}/{series}", size, self.rank, *steps, values, fix)
        with contextlib.suppress(OSError):  # The client's own thread reports a lost coordinator.
            self._client.tell("sample", sample=sample)

    def when_arrived(self, digests: Sequence[Digests], send: Callable[[], None]) -> None:
        self.waiting.append((digests, send))
        self.send_arrived()

    def send_gradients(
        self, parts: Sequence[Digests], series: str, size: int, steps: tuple[int, int], fix: str
    ) -> None:
        """`parts` are of this step's gradients, as they were before their reduction."""

        def send() -> None:
            if all(part.are_finite() for part in parts):  # An overflow can look the same whatever the data.
                digest = sum(sum(part.digests) for part in parts) % 2**64
                self.send(mistakes.GRADIENTS, series, size, steps, {"all": digest}, fix)

        self.when_arrived(parts, send)

    def send_settings(self, settings: dict[str, Any], series: str, size: int, steps: tuple[int, int], fix: str) -> None:
        self.send(mistakes.SETTINGS, series, size, steps, {name: repr(value) for name, value in settings.items()}, fix)

    def report_non_finite(
        self, norms: dict[str, float], infinite_at_first: set[str], is_first: bool, steps: tuple[int, int]
    ) -> bool:
        """Report the first weight that is not finite, and return whether there is one.

        Some models begin with -inf in a parameter, as a mask. The first check adds those to `infinite_at_first`.
        """
        if is_first:
            infinite_at_first.update(name for name, norm in norms.items() if math.isinf(norm))
        for name, norm in norms.items():
            if math.isnan(norm) or (math.isinf(norm) and name not in infinite_at_first):
                text = f"{name!r} has such a value on rank {self.rank}, which need not be where it began. {_NAN_FIX}"
                self.send(mistakes.NON_FINITE, "", 1, steps, {}, text)  # It is compared with no other rank's sample.
                return True
        return False

    def send_arrived(self) -> None:
        with self._lock:
            while self.waiting and not is_capturing() and all(digests.have_arrived() for digests in self.waiting[0][0]):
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

    def __init__(self, sender: SampleSender, engine: Engine, process_set_id: int | None, first_check: int = 1) -> None:
        self._sender, self._name = sender, sender.name_series(engine, process_set_id)
        self._engine, self._joins, self._size = weakref.ref(engine), engine.joins, len(engine.ranks)
        self._first_check = first_check
        self._infinite_at_first: set[str] = set()
        self._checks, self._slices = 0, 1
        self._earlier_digests: Digests | None = None  # from a GPU, at the last check
        self.step = 0

    def is_current(self, engine: Engine) -> bool:
        return engine is self._engine() and engine.joins == self._joins

    def advance(self) -> bool:
        """Count a step, and return whether it is one at which to check the weights and the settings."""
        self.step = step = self.step + 1
        if self._sender.waiting:
            self._sender.send_arrived()
        is_due = is_check_due(step, _CHECK_PERIOD)
        return (step == self._first_check or (is_due and step > self._first_check)) and not is_capturing()

    @staticmethod
    def samples_gradients_at(step: int) -> bool:
        return step in _GRADIENT_STEPS

    def check_weights(self, engine: Engine, replica: Replica, total_steps: int, must_be_alike: bool) -> None:
        """Check a slice of the weights for NaN. If they must be alike, all ranks call this, and may raise, together."""
        weights, is_first = replica.read(slice(self._checks % self._slices, None, self._slices)), not self._checks
        self._checks += 1
        if is_first and (model_bytes := sum(weight.nbytes for weight in weights.values())) > _SMALL_MODEL_BYTES:
            self._slices = min(max(math.ceil(model_bytes / _SLICE_BYTES), _FEWEST_SLICES), _MOST_SLICES)
        digests = Digests(list(weights.values()))
        self._report_non_finite(list(weights), digests, total_steps, is_first)
        if must_be_alike and self._have_digests_differed(engine, weights, digests, is_first):
            self.compare_exactly(engine, replica, total_steps)

    def _have_digests_differed(self, engine: Engine, weights: Weights, digests: Digests, is_first: bool) -> bool:
        """Only the first check waits for a GPU. Each later one compares the digests of the one before it."""
        compared: Digests | None = digests
        if is_first or all(weight.is_cpu for weight in weights.values()):
            replicas.wait_for(engine, digests)
        else:
            compared, self._earlier_digests = self._earlier_digests, digests
        is_ready = compared is not None and compared.have_arrived()
        summary = xxhash.xxh3_64_intdigest(marshal.dumps(compared.digests, 2)) if compared and is_ready else None
        return len(set(replicas.vote(engine, summary).values()) - {None}) > 1

    def compare_exactly(self, engine: Engine, replica: Replica, total_steps: int) -> None:
        """See [Note: Replicas]."""
        unchecked_steps = min(self.step, 2 * _CHECK_PERIOD * self._slices) if replica.write else self.step
        if (difference := replicas.examine(engine, replica, unchecked_steps)) is None:
            return
        if not difference.is_rounding:
            self._refuse(total_steps, "the replicas differ", f"{difference.text} {replica.fix}")
        self._sender.send(mistakes.ROUNDING, self._name, self._size, (self.step, total_steps), {}, difference.text)

    def _refuse(self, total_steps: int, title: str, text: str) -> NoReturn:
        self._sender.send(mistakes.RAISED, self._name, self._size, (self.step, total_steps), {}, text)
        raise MismatchError(f"In step {total_steps:,}, {title}: {text} {mistakes.HOW_TO_TURN_OFF}")

    def _report_non_finite(self, names: list[str], digests: Digests, total_steps: int, is_first: bool) -> None:
        steps = self.step, total_steps

        def send() -> None:
            if not digests.are_finite():
                norms = dict(zip(names, digests.norms, strict=True))
                self._sender.report_non_finite(norms, self._infinite_at_first, is_first, steps)

        self._sender.when_arrived([digests], send)

    def refuse_unequal_settings(self, settings: dict[int, dict[str, Any]], total_steps: int, fix: str) -> None:
        """`settings` has each rank's, by its hvd.rank()."""
        if text := replicas.describe_unequal_settings(settings):
            self._refuse(total_steps, "the optimizer's settings differ between ranks", f"{text} {fix}")

    def send_settings(self, settings: dict[str, Any], total_steps: int, fix: str) -> None:
        """Have the coordinator compare them, for ranks that do not meet at each step."""
        self._sender.send_settings(settings, self._name, self._size, (self.step, total_steps), fix)

    def send_gradients(self, parts: Sequence[Digests], total_steps: int) -> None:
        self._sender.send_gradients(parts, self._name, self._size, (self.step, total_steps), _SAMPLER_FIX)
