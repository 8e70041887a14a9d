"""The samples that a PyTorch optimizer gives to [Note: Checks], and `--detect-nan`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from horovod._control import name_ranks
from horovod._control.health import mistakes
from horovod._core import (
    SUM,
    Allreduce,
    Digests,
    Engine,
    ProcessSet,
    ReduceOp,
    SampleSeries,
    Steps,
    elastic,
    is_capturing,
    is_initialized,
    session,
    uncompiled,
)
from horovod._torch_private import uncoalesced_values
from horovod.torch._gradients import ParameterState, ReduceOptions, TrackedOptimizer
from horovod.torch._optimizer.arguments import parameters_of

_UNREDUCED_STEPS = 200
_COMBINING_KINDS = ("reduce", "gather", "alltoall")  # A script can average by hand with any of these operations.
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
_UNREDUCED_FIX = "Wrap the optimizer: optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())."


class OptimizerChecks:
    """Belongs to one optimizer. That is passed to each method, so that the two form no reference cycle."""

    def __init__(self, options: ReduceOptions, process_set: ProcessSet) -> None:
        self._options, self._process_set = options, process_set
        self._tracked: TrackedOptimizer | None = None  # It stays None for an optimizer that steps with local gradients.
        self._series: SampleSeries | None = None
        self._steps = 0
        self._gradients: list[Digests] | None = None  # a list during a step whose gradients are sampled
        # The time of the reduction to which this rank first brought a NaN or an infinity, by parameter number.
        self._non_finite_since: dict[int, int] = {}
        # An optimizer can be unpickled in a process that has not called init().
        self.detects_nan = is_initialized() and session.current().settings.detects_nan
        _unwrapped_hook.remove()
        _UnwrappedSteps.is_over = True

    def follow(self, tracked: TrackedOptimizer) -> None:
        """Say that the optimizer's gradients are reduced before each step."""
        self._tracked = tracked
        self._watch_reductions()

    @uncompiled
    def after_step(self, optimizer: Any, names: dict[Any, str]) -> None:
        self._steps += 1
        engine, series = self._process_set._engine, self._series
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
            is_needed = self.detects_nan or self._gradients is not None
            self._tracked.before_reduction = self._before_reduction if is_needed else None

    def _before_reduction(self, states: Sequence[ParameterState], time: int) -> None:
        """This runs inside the operation, on its thread and its stream, while the gradients are still local."""
        if self._gradients is not None:
            self._digest_gradients(state.gradient() for state in states)
        for state in states if self.detects_nan and not is_capturing() else ():
            if _is_finite(state.gradient()):
                self._non_finite_since.pop(state.number, None)
            else:
                self._non_finite_since.setdefault(state.number, time)

    def _digest_gradients(self, gradients: Iterable[torch.Tensor | None]) -> None:
        if self._gradients is not None and not is_capturing():
            values = [_values_of(each) for each in gradients if each is not None]
            self._gradients.append(Digests([each for each in values if _is_readable(each)]))

    def refusing_nan(self, optimizer: Any, names: dict[Any, str], step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the optimizer's own step, which a loss scaler does not call after an overflow."""
        # The names are looked up now, because amp swaps master weights in for the step.
        labels = [names.get(each, f"parameter {at}") for at, each in enumerate(parameters_of(optimizer))]

        def checked(closure: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                loss = closure()
                self._refuse_nan(optimizer, labels)
                return loss

            return run

        def checked_step(*args: Any, **kwargs: Any) -> Any:
            if args and callable(args[0]):
                args = checked(args[0]), *args[1:]
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = checked(kwargs["closure"])
            else:
                self._refuse_nan(optimizer, labels)
            return step(*args, **kwargs)

        return checked_step

    @uncompiled
    def _refuse_nan(self, optimizer: Any, labels: list[str]) -> None:
        culprits, self._non_finite_since = self._non_finite_since, {}
        # GradScaler gives a fused optimizer `found_inf`, and leaves it to skip the step by itself.
        if is_capturing() or getattr(optimizer, "found_inf", None) is not None:
            return
        gradients = zip(labels, (each.grad for each in parameters_of(optimizer)), strict=False)
        if (label := next((label for label, gradient in gradients if not _is_finite(gradient)), None)) is None:
            return
        engine, ranks, cause = self._process_set._engine, [session.current().placement.rank], ""
        if engine is not None and len(engine.ranks) > 1 and self._tracked is not None:
            # The reduced gradients are the same everywhere, so every rank has come here and can say what it sent.
            table = torch.zeros(len(engine.ranks), 2, dtype=torch.int64, device="cpu")
            if culprits:
                time, number = min((time, number) for number, time in culprits.items())
                table[engine.communicator.rank, 0], table[engine.communicator.rank, 1] = time + 1, number
            engine.run(Allreduce(engine.communicator, [table], "optimizer.detect_nan", SUM, in_place=True))
            firsts = {rank: tuple(row) for rank, row in zip(engine.ranks, table.tolist(), strict=True) if row[0]}
            if firsts:
                first = min(firsts.values())
                ranks = [rank for rank, row in firsts.items() if row == first]
                label = next((each.name for each in self._tracked.states if each.number == first[1]), label)
            else:
                ranks = list(engine.ranks)
                cause = " Each rank's own was finite, so look at the compression and at edits after backward()."
        raise FloatingPointError(
            f"--detect-nan: in step {self._steps + 1}, the gradient of {label!r} is NaN or infinite on "
            f"{name_ranks(ranks)}.{cause} Steps count from 1, and this one has not changed the weights. "
            "torch.autograd.set_detect_anomaly(True) names the operation that made a NaN."
        )


def _is_readable(tensor: torch.Tensor | None) -> bool:
    """Whether it is an ordinary dense tensor, unlike a lazy or a quantized parameter."""
    if tensor is None:
        return False
    if type(tensor) not in (torch.nn.Parameter, torch.Tensor) and (
        torch.nn.parameter.is_lazy(tensor) or type(tensor.detach()) is not torch.Tensor
    ):
        return False
    return tensor.layout is torch.strided and not tensor.is_meta


def _values_of(gradient: torch.Tensor) -> torch.Tensor:
    return uncoalesced_values(gradient.detach()) if gradient.is_sparse else gradient.detach()


def _is_finite(gradient: torch.Tensor | None) -> bool:
    return gradient is None or bool(_values_of(gradient).isfinite().all())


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


def has_made_distributed_optimizer() -> bool:
    return _UnwrappedSteps.is_over


def _wraps_another(optimizer: torch.optim.Optimizer) -> bool:
    return any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())


class _UnwrappedSteps:
    """Counts the steps of plain optimizers, until the process makes its first DistributedOptimizer."""

    taken = 0
    is_over = False

    @classmethod
    def count(cls, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # A script on the torch.distributed back end has only plain optimizers. One that wraps another counts once.
        if any(each.groups for each in session.all_sessions()) and not _wraps_another(optimizer):
            Steps.taken += 1
        if not is_initialized():
            return
        cls.taken += 1
        if cls.taken != _UNREDUCED_STEPS or (dist.is_available() and dist.is_initialized()):
            return
        current = session.current()
        has_combined = any(part in kind for kind in Engine.kinds_run.copy() for part in _COMBINING_KINDS)
        if current.samples is not None and not has_combined:
            steps = cls.taken, cls.taken
            current.samples.send(mistakes.UNREDUCED, "", current.placement.size, steps, {}, _UNREDUCED_FIX)


_unwrapped_hook = register_optimizer_step_post_hook(_UnwrappedSteps.count)
