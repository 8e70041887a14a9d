"""Finding ordinary mistakes in a training script, by comparing what its ranks say about the same step.

[Note: Checks]
At steps that all ranks agree on, each rank sends a Sample to the coordinator and goes on without waiting. The
coordinator compares the samples of one step when all have arrived. A rank in join() sends none, so an incomplete step
is compared once later steps have displaced it, or when the job ends. Each kind of mistake is reported once in a job.
Replicas that differ must end a Horovod script, so its ranks compare those among themselves. See [Note: Replicas].
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from horovod._control import name_ranks
from horovod._control.health.events import Event, Notice

# The topics of samples.
SETTINGS, GRADIENTS, UNREDUCED, REPLICAS = "settings", "gradients", "unreduced", "replicas"
# The topics of what a rank has found by itself, and has put into words.
NON_FINITE, ROUNDING, RAISED = "non-finite", "rounding", "raised"

_OPEN_STEPS = 3  # in one series
_MOST_SERIES = 256
_ALIKE_STEPS = 3  # with equal gradients on all ranks, before that counts as a mistake
_MOST_VALUES = 4  # in one message
HOW_TO_TURN_OFF = "If this is intended, --no-checks or ROUNDEL_CHECKS=0 turns the checks off."
_TITLES = {
    ROUNDING: "the replicas differ by rounding, as on unlike processors",
    RAISED: "the ranks differ, which raised MismatchError",
    REPLICAS: "the replicas differ",
    SETTINGS: "the optimizer's settings differ between ranks",
    GRADIENTS: "every rank computes the same gradients",
    UNREDUCED: "the ranks never reduce anything",
    NON_FINITE: "the weights are NaN or infinite",
}


class Sample(NamedTuple):
    """What one rank says about one step of one optimizer."""

    topic: str
    series: str  # names the generation, the process set and the optimizer, in the same way on every rank
    size: int  # of the process set
    rank: int
    step: int  # counted since the series began, so it is the same on every rank
    total_steps: int  # of this rank's optimizer, for messages
    values: dict[str, Any]  # a digest or a setting for each name
    fix: str  # what the user should do, in the words of the script's framework


@dataclasses.dataclass
class _StepSamples:
    """The samples of one step. Ranks that agree share one copy of their values."""

    first: Sample
    total_steps: int = 0
    workers: set[int] = dataclasses.field(default_factory=set)
    ranks_by_values: dict[tuple[tuple[str, Any], ...], list[int]] = dataclasses.field(default_factory=dict)

    def add(self, worker: int, sample: Sample) -> None:
        self.workers.add(worker)
        self.total_steps = max(self.total_steps, sample.total_steps)  # A newcomer has taken fewer.
        self.ranks_by_values.setdefault(tuple(sample.values.items()), []).append(sample.rank)

    @property
    def is_complete(self) -> bool:
        return len(self.workers) == self.first.size

    def differences(self) -> dict[str, dict[Any, list[int]]]:
        """Return the ranks that hold each value, for each name that has more than one."""
        holders: dict[str, dict[Any, list[int]]] = {}
        if len(self.ranks_by_values) > 1:
            for values, ranks in self.ranks_by_values.items():
                for name, value in values:
                    holders.setdefault(name, {}).setdefault(value, []).extend(ranks)
        return {name: by_value for name, by_value in holders.items() if len(by_value) > 1}


@dataclasses.dataclass
class _Series:
    open_steps: dict[int, _StepSamples] = dataclasses.field(default_factory=dict)
    shared_gradients: set[object] = dataclasses.field(default_factory=set)  # digests that every rank has sent
    have_gradients_differed: bool = False


class MistakeFinder:
    """The coordinator's part of [Note: Checks]."""

    def __init__(self, publish: Callable[[Event], None]) -> None:
        self._publish = publish
        self._series: dict[tuple[str, str], _Series] = {}  # the least recently used comes first
        self._found: dict[str, tuple[int, str]] = {}  # the step and the warning, by topic
        self._has_samples = False

    def add(self, worker: int, sample: Sample) -> None:
        self._has_samples = True
        if sample.topic in self._found:
            return
        if sample.topic in (NON_FINITE, ROUNDING, RAISED):
            self._warn(sample.topic, sample.total_steps, sample.fix)
            return
        key = sample.topic, sample.series
        series = self._series[key] = self._series.pop(key, _Series())
        step = series.open_steps.setdefault(sample.step, _StepSamples(sample))
        step.add(worker, sample)
        if step.is_complete:
            self._compare(series, sample.step)
        elif len(series.open_steps) > _OPEN_STEPS:
            self._compare(series, min(series.open_steps))
        if len(self._series) > _MOST_SERIES:
            self._close(self._series.pop(next(iter(self._series))))

    def could_await(self, worker: int) -> bool:
        """Whether some step lacks a sample that this worker might still send."""
        return any(worker not in step.workers for each in self._series.values() for step in each.open_steps.values())

    def finish(self) -> list[str]:
        """Compare the incomplete steps, and return every warning of the job."""
        for series in self._series.values():
            self._close(series)
        return [warning for topic, (_, warning) in self._found.items() if topic != RAISED]

    def describe(self) -> str:
        """Return the part of `horovodrun --report` that lists the findings. It is empty if nothing was checked."""
        lines = [f"  after step {step:,}: {_TITLES[topic]}" for topic, (step, _) in self._found.items()]
        if lines:
            return "\n".join(["The checks found these mistakes, which the messages above explain:", *lines])
        return "The checks found no mistake." if self._has_samples else ""

    def _close(self, series: _Series) -> None:
        for number in sorted(series.open_steps):
            self._compare(series, number)

    def _compare(self, series: _Series, number: int) -> None:
        step = series.open_steps.pop(number)
        topic, differences = step.first.topic, step.differences()
        if topic == GRADIENTS:
            # Gradients that are constant, or zero, are equal whatever the data. The set counts them once.
            series.have_gradients_differed |= bool(differences)
            series.shared_gradients.update(step.ranks_by_values if step.is_complete else ())
            if series.have_gradients_differed or len(series.shared_gradients) < _ALIKE_STEPS:
                return
            text = "They seem to read the same rows, so more ranks add nothing."
        elif topic == UNREDUCED and step.is_complete:
            text = "Each of them trains a model of its own."
        elif topic == REPLICAS and differences:
            name, holders = next(iter(differences.items()))
            *others, most = sorted(holders.values(), key=lambda ranks: (len(ranks), -min(ranks)))
            odd = name_ranks(rank for ranks in others for rank in ranks)
            text = f"{name!r} on {odd} is not what {name_ranks(most)} hold{'s' * (len(most) == 1)}."
        elif differences:
            text = describe_settings(differences)
        else:
            return
        self._warn(topic, step.total_steps, f"{text} {step.first.fix} {HOW_TO_TURN_OFF}")

    def _warn(self, topic: str, step: int, text: str) -> None:
        if topic not in self._found:
            self._found[topic] = step, f"After step {step:,}, {_TITLES[topic]}: {text[0].lower()}{text[1:]}"
            if topic != RAISED:  # The script has the error already.
                self._publish(Notice(self._found[topic][1]))


def describe_settings(differences: Mapping[str, Mapping[Any, list[int]]]) -> str:
    """`differences` has, for each setting, the ranks that hold each of its values."""
    sentences = []
    for name, holders in list(differences.items())[:_MOST_VALUES]:
        values = [
            f"{value} on {name_ranks(ranks)}" for value, ranks in sorted(holders.items(), key=lambda at: min(at[1]))
        ]
        rest = ", and has other values elsewhere" * (len(values) > _MOST_VALUES)
        sentences.append(f"{name} is {' and '.join(values[:_MOST_VALUES])}{rest}")
    return f"{'; '.join(sentences)}."
