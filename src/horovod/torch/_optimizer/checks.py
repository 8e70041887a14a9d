"""The samples that a PyTorch optimizer gives to [Note: Checks]."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from horovod._core import (
    Digests,
    ProcessSet,
    ReduceOp,
    SampleSeries,
    elastic,
    engine_if_member,
    is_capturing,
    is_initialized,
    session,
    uncompiled,
)
from horovod.torch._gradients import ParameterState, ReduceOptions, TrackedOptimizer
from horovod.torch._optimizer import plain_optimizers
from horovod.torch._optimizer.arguments import parameters_of
from horovod.torch._optimizer.detect_nan import NanDetector, values_of

_IMPLEMENTATION_KEYS = {"foreach", "fused", "capturable", "differentiable"}
# With local gradients, an optimizer that adapts its own settings ends up with different ones on each rank.
_CHOSEN_KEYS = {"lr", "momentum", "betas", "eps", "weight_decay"}

_WEIGHTS_FIX = (
    "Call hvd.broadcast_parameters(model.state_dict(), 0) and hvd.broadcast_optimizer_state(optimizer, 0) before "
    "training, after loading a checkpoint, and after join(). If you do, look for code that changes the weights or "
    "the optimizer on some ranks only, and then for faulty memory."
)
_SETTINGS_FIX = (
    "Step the scheduler on every rank, and give one that follows a metric the same value everywhere, as from "
    "hvd.allreduce(). After loading a checkpoint on one rank, call hvd.broadcast_optimizer_state(optimizer, 0)."
)


class OptimizerChecks:
    """Belongs to one optimizer. That is passed to each method, so that the two form no reference cycle."""

    def __init__(self, options: ReduceOptions, process_set: ProcessSet) -> None:
        self._options, self._process_set = options, process_set
        self._tracked: TrackedOptimizer | None = None  # It stays None for an optimizer that steps with local gradients.
        self._series: SampleSeries | None = None
        self._steps = 0
        self._gradients: list[Digests] | None = None  # a list during a step whose gradients are sampled
        # An optimizer can be unpickled in a process that has not called init().
        detects_nan = is_initialized() and session.current().settings.detects_nan
        self._nan_detector = NanDetector(process_set) if detects_nan else None
        plain_optimizers.stop_counting()

    def follow(self, tracked: TrackedOptimizer) -> None:
        """Say that the optimizer's gradients are reduced before each step."""
        self._tracked = tracked
        if self._nan_detector is not None:
            self._nan_detector.tracked = tracked
        self._watch_reductions()

    def guard(self, optimizer: Any, names: dict[Any, str], step: Callable[..., Any]) -> Callable[..., Any]:
        """Return the optimizer's own step, wrapped if --detect-nan is on."""
        detector = self._nan_detector
        return step if detector is None else detector.guard(optimizer, names, step, self._steps + 1)

    @uncompiled
    def after_step(self, optimizer: Any, names: dict[Any, str]) -> None:
        self._steps += 1
        engine, series = engine_if_member(self._process_set), self._series
        if engine is None:
            return
        if series is None or not series.is_current(engine):
            sender = session.current().samples
            if sender is None or len(engine.ranks) == 1 or elastic.is_awaiting_sync():
                return
            series = self._series = SampleSeries(sender, engine, self._process_set.process_set_id)
            self._gradients = None
            self._watch_reductions()
        if series.advance():
            self._visit(series, optimizer, names)
        if self._gradients is not None:
            if self._tracked is None:
                self._digest_gradients(each.grad for each in parameters_of(optimizer))
            if self._gradients:
                series.send_gradients(self._gradients, self._steps)
            self._gradients = None
            self._watch_reductions()
        if series.samples_gradients_at(series.step + 1):
            self._gradients = []
            self._watch_reductions()

    def _visit(self, series: SampleSeries, optimizer: Any, names: dict[Any, str]) -> None:
        series.send_settings(_settings_of(optimizer, self._tracked is None), self._steps, _SETTINGS_FIX)
        # A parameter that has never been reduced is frozen or unused, and is free to differ.
        if self._tracked is not None:
            named = [(state.name, state.parameter(), state.reduced_at >= 0) for state in self._tracked.states]
        else:
            listed = enumerate(parameters_of(optimizer))
            named = [(names.get(each, f"parameter {at}"), each, each.grad is not None) for at, each in listed]
        named = sorted((each for each in named if _is_readable(each[1])), key=lambda each: each[0])
        weights = {name: parameter.detach() for name, parameter, is_trained in named[series.share()] if is_trained}
        are_alike = self._tracked is not None or self._options.op == ReduceOp.Adasum
        series.send_weights(weights, self._steps, _WEIGHTS_FIX if are_alike else None)

    def _watch_reductions(self) -> None:
        if self._tracked is not None:
            is_needed = self._nan_detector is not None or self._gradients is not None
            self._tracked.before_reduction = self._before_reduction if is_needed else None

    def _before_reduction(self, states: Sequence[ParameterState], time: int) -> None:
        """This runs inside the operation, on its thread and its stream, while the gradients are still local."""
        if self._gradients is not None:
            self._digest_gradients(state.gradient() for state in states)
        if self._nan_detector is not None:
            self._nan_detector.before_reduction(states, time)

    def _digest_gradients(self, gradients: Iterable[torch.Tensor | None]) -> None:
        if self._gradients is not None and not is_capturing():
            values = [values_of(each) for each in gradients if each is not None]
            self._gradients.append(Digests([each for each in values if _is_readable(each)]))


def _is_readable(tensor: torch.Tensor | None) -> bool:
    """Whether it is an ordinary dense tensor, unlike a lazy or a quantized parameter."""
    if tensor is None:
        return False
    if type(tensor) not in (torch.nn.Parameter, torch.Tensor) and (
        torch.nn.parameter.is_lazy(tensor) or type(tensor.detach()) is not torch.Tensor
    ):
        return False
    return tensor.layout is torch.strided and not tensor.is_meta


def _settings_of(optimizer: Any, has_local_gradients: bool) -> dict[str, str]:
    keys = _CHOSEN_KEYS if has_local_gradients else _CHOSEN_KEYS.union(optimizer.defaults) - _IMPLEMENTATION_KEYS
    return {
        f"{key} in param_groups[{number}]": text
        for number, group in enumerate(optimizer.param_groups)
        for key in sorted(keys.intersection(group), key=str)
        if (text := _describe_setting(group[key])) is not None
    }


def _describe_setting(value: Any) -> str | None:
    """Return None for anything but numbers. A tensor on a GPU is left out too, because reading it would wait."""
    if isinstance(value, torch.Tensor):
        return _describe_setting(value.item()) if value.is_cpu and value.numel() == 1 else None
    if isinstance(value, tuple | list):
        parts = list(map(_describe_setting, value))
        return None if None in parts else f"({', '.join(map(str, parts))})"
    if isinstance(value, bool):
        return str(value)
    return repr(float(value)) if isinstance(value, numbers.Real) else None
