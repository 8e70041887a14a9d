"""The checks that follow an optimizer's steps: its replicas, its settings and its gradients. See [Note: Checks]."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from horovod._core import (
    Digests,
    Engine,
    Replica,
    SampleSeries,
    elastic,
    is_capturing,
    is_readable,
    session,
    values_of,
    vote,
)
from horovod._watch import settings as optimizer_settings

# It returns every parameter with its name. None stands for one that is free to differ, such as a frozen one.
NamedWeights = Callable[[], Iterable[tuple[str, torch.Tensor | None]]]

_FIRST_ELASTIC_CHECK = 9  # A script may take warm-up steps before hvd.elastic.run has synced its state.


class Advice(NamedTuple):
    """What to do about each mistake, in the words of the script's library."""

    weights: str
    settings: str


class StepChecks:
    """One optimizer's checks, over the ranks of the engine that `find_engine` gives. All make the same calls."""

    def __init__(self, find_engine: Callable[[], Engine | None], group_id: int | None, advice: Advice) -> None:
        self._find_engine, self._group_id, self._advice = find_engine, group_id, advice
        self._series: SampleSeries | None = None
        self._gradients: list[Digests] | None = None  # It is a list during a step whose gradients are sampled.
        self.steps = 0

    @property
    def wants_gradients(self) -> bool:
        """Whether note_local_gradients() must get this step's gradients, before they are reduced."""
        return self._gradients is not None

    def note_local_gradients(self, gradients: Iterable[torch.Tensor | None]) -> None:
        if self._gradients is not None and not is_capturing():
            present = [values_of(gradient) for gradient in gradients if gradient is not None]
            self._gradients.append(Digests([values for values in present if is_readable(values)]))

    def compare_first_weights(self, weights: NamedWeights) -> None:
        """Call this before a step that overwrites weights with other ranks', which would hide that they began apart."""
        engine, series = self._current()
        if engine is None or series is None or series.step or elastic.is_elastic() or is_capturing():
            return
        is_first_step = not self.steps
        if not vote(engine, is_first_step) and is_first_step:  # After join(), it may be the first on some ranks only.
            series.compare_exactly(engine, self._replica(weights), 1)

    def compare_weights(self, weights: NamedWeights) -> None:
        """Compare all the weights before the next step, outside the schedule. All ranks call this together."""
        engine, series = self._current()
        if engine is not None and series is not None and not is_capturing():
            series.compare_exactly(engine, self._replica(weights), self.steps + 1)

    def compare_learning_rates(self, rates_by_rank: Mapping[int, Sequence[float | None]]) -> None:
        _, series = self._current()
        settings = {
            rank: {
                optimizer_settings.label_of("lr", number): rate for number, rate in enumerate(rates) if rate is not None
            }
            for rank, rates in rates_by_rank.items()
        }
        if series is not None:
            series.refuse_unequal_settings(settings, self.steps + 1, self._advice.settings)

    def after_step(self, optimizer: Any, weights: NamedWeights, must_be_alike: bool, has_local_state: bool) -> bool:
        """Count a step, and return whether it was one of the few at which the replicas are checked.

        Replicas that `must_be_alike` raise if they differ. Others are checked for NaN, with no exchange.
        """
        self.steps += 1
        engine, series = self._current()
        if engine is None or series is None:
            return False
        is_due = series.advance()
        if is_due:
            settings = optimizer_settings.settings_of(optimizer, has_local_state)
            if must_be_alike:
                series.refuse_unequal_settings(vote(engine, settings), self.steps, self._advice.settings)
            else:
                series.send_settings(settings, self.steps, self._advice.settings)
            series.check_weights(engine, self._replica(weights), self.steps, must_be_alike)
        if self._gradients:
            series.send_gradients(self._gradients, self.steps)
        self._gradients = [] if series.samples_gradients_at(series.step + 1) else None
        return is_due

    def _current(self) -> tuple[Engine | None, SampleSeries | None]:
        """The series is None where nothing is checked."""
        engine = self._find_engine()
        if engine is None or (self._series is not None and self._series.is_current(engine)):
            return engine, self._series
        sender = session.current().samples
        if sender is None or len(engine.ranks) == 1 or elastic.is_awaiting_sync():
            return engine, None
        first_check = _FIRST_ELASTIC_CHECK if elastic.is_elastic() else 1
        self._series, self._gradients = SampleSeries(sender, engine, self._group_id, first_check), None
        return engine, self._series

    def _replica(self, weights: NamedWeights) -> Replica:
        seen: dict[str, torch.Tensor] = {}

        def read(part: slice) -> dict[str, torch.Tensor]:
            named = sorted(weights(), key=lambda pair: pair[0])[part]
            chosen = {name: weight.detach() for name, weight in named if weight is not None and is_readable(weight)}
            seen.update(chosen)
            return chosen

        return Replica(read, lambda name, values: seen[name].copy_(values), self._advice.weights)


def learning_rates_of(optimizer: Any) -> tuple[float | None, ...]:
    """Return the rates that can be read at no cost, so that the ranks can compare them at every step."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return tuple([float(rate) if isinstance(rate, float) else None for rate in rates])
