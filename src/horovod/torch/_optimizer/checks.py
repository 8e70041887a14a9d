"""Attaching the checks for mistakes to a DistributedOptimizer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core import Engine, ProcessSet, engine_if_member, is_initialized, session, uncompiled
from horovod.torch._checks import Advice, NamedWeights, NanDetector, StepChecks, learning_rates_of, plain_optimizers
from horovod.torch._gradients import ExtrasByRank, ParameterState, TrackedOptimizer
from horovod.torch._optimizer import clipping_hooks
from horovod.torch._optimizer.arguments import parameters_of

_WEIGHTS_FIX = (
    "Call hvd.broadcast_parameters(model.state_dict(), 0) and hvd.broadcast_optimizer_state(optimizer, 0) before "
    "training, and after loading a checkpoint. If you do, look for code that changes the weights or "
    "the optimizer on some ranks only, and then for faulty memory."
)
_SETTINGS_FIX = (
    "Step the scheduler on every rank, and give one that follows a metric the same value everywhere, as from "
    "hvd.allreduce(). After loading a checkpoint on one rank, call hvd.broadcast_optimizer_state(optimizer, 0). "
    "After join(), give each rank's scheduler the state_dict() of the rank that join() returns."
)


class OptimizerChecks:
    """`is_local` says that the optimizer steps with this rank's own gradients, as under local SGD and Adasum."""

    def __init__(self, tracked: TrackedOptimizer, process_set: ProcessSet, is_local: bool) -> None:
        self._tracked, self._is_local = tracked, is_local
        find_engine = functools.partial(engine_if_member, process_set)
        self._checks = StepChecks(find_engine, process_set.process_set_id, Advice(_WEIGHTS_FIX, _SETTINGS_FIX))
        self._nan_detector: NanDetector | None = None
        # An optimizer can be unpickled in a process that has not called init().
        if is_initialized() and session.current().settings.detects_nan:
            self._nan_detector = NanDetector((lambda: None) if is_local else find_engine)
        self._watch_reductions()
        plain_optimizers.stop_counting()

    def watch_hooks(self) -> None:
        if not self._is_local and is_initialized() and session.current().settings.has_checks:
            clipping_hooks.watch_next_call(self._tracked)

    def after_zero_grad(self) -> None:
        if not self._checks.steps:  # The script may have added hooks since it wrapped the optimizer.
            self.watch_hooks()

    def guard(self, optimizer: Any, names: dict[Any, str], step: Callable[..., Any]) -> Callable[..., Any]:
        """Return the optimizer's own step, wrapped in any checks that must come just before it."""
        options = self._tracked.options
        if self._nan_detector is not None:
            # The names are looked up now, because amp swaps master weights in for the step.
            labels = [name for name, _ in _named(parameters_of(optimizer), names)]
            step = self._nan_detector.guard(optimizer, labels, step, self._checks.steps + 1)
        if not (options.shard_state or options.averaging_period):
            return step
        weights = self._weights(parameters_of(optimizer), names)

        def compare_and_step(*args: Any, **kwargs: Any) -> Any:
            # A job that resumes local SGD between two averages rightly begins with weights that differ.
            is_mid_period = options.averaging_period and optimizer._stepper.steps_in_period
            self._compare_first_weights((lambda: []) if is_mid_period else weights)
            return step(*args, **kwargs)

        return compare_and_step

    @uncompiled
    def _compare_first_weights(self, weights: NamedWeights) -> None:
        self._checks.compare_first_weights(weights)

    def compare_weights(self) -> None:
        self._checks.compare_weights(self._weights([], {}))

    def learning_rates(self, optimizer: Any) -> tuple[float | None, ...]:
        return learning_rates_of(optimizer) if session.current().settings.has_checks else ()

    def compare_learning_rates(self, engine: Engine, extras: ExtrasByRank) -> None:
        if len({sent.learning_rates for sent in extras.sent}) > 1:
            self._checks.compare_learning_rates({engine.ranks[at]: sent.learning_rates for at, sent in extras.items()})

    @uncompiled
    def after_step(self, optimizer: Any, names: dict[Any, str]) -> None:
        parameters = parameters_of(optimizer) if self._is_local else []
        if self._is_local:
            self._checks.note_local_gradients(parameter.grad for parameter in parameters)
        must_be_alike = not self._tracked.options.averaging_period
        if self._checks.after_step(optimizer, self._weights(parameters, names), must_be_alike, self._is_local):
            self.watch_hooks()
        self._watch_reductions()

    def _weights(self, parameters: list[torch.Tensor], names: dict[Any, str]) -> NamedWeights:
        """A parameter that has never been reduced is frozen or unused, and is free to differ."""
        if self._is_local:
            return functools.partial(_used_weights, parameters, names)
        states = self._tracked.states
        return lambda: [(state.name, state.parameter() if state.reduced_at >= 0 else None) for state in states]

    def _watch_reductions(self) -> None:
        is_needed = self._checks.wants_gradients or self._nan_detector is not None
        callback = functools.partial(_before_reduction, self._checks, self._nan_detector) if is_needed else None
        self._tracked.before_reduction = callback


def _named(parameters: list[torch.Tensor], names: dict[Any, str]) -> list[tuple[str, torch.Tensor]]:
    return [(names.get(parameter, f"parameter {at}"), parameter) for at, parameter in enumerate(parameters)]


def _used_weights(parameters: list[torch.Tensor], names: dict[Any, str]) -> list[tuple[str, torch.Tensor | None]]:
    """Before a closure has run, no weight has a gradient, and so all that are not frozen count as used."""
    has_gradients = any(weight.grad is not None for weight in parameters)
    return [
        (name, weight if (weight.grad is not None if has_gradients else weight.requires_grad) else None)
        for name, weight in sorted(_named(parameters, names), key=lambda pair: pair[0])
    ]


def _before_reduction(
    checks: StepChecks, nan_detector: NanDetector | None, states: Sequence[ParameterState], reduction_count: int
) -> None:
    checks.note_local_gradients(state.gradient() for state in states)
    if nan_detector is not None:
        nan_detector.note_local_gradients({state.name: state.gradient() for state in states}, reduction_count)
