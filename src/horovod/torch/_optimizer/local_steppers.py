"""Optimizers that step with local gradients, and combine the weights afterwards."""

from __future__ import annotations

import abc
import math
from typing import Any

import torch

from horovod._core import (
    AVERAGE,
    Allreduce,
    Engine,
    ProcessSet,
    ReduceOp,
    Reduction,
    engine_if_member,
    refuse_capture,
    uncompiled,
)
from horovod._torch_private import foreach_add, foreach_clone, foreach_copy, foreach_multiply, foreach_non_finite
from horovod.torch._gradients import ReduceOptions, TrackedOptimizer, count_step, stop_tracking
from horovod.torch._optimizer.arguments import parameters_of
from horovod.torch._optimizer.checks import OptimizerChecks
from horovod.torch._optimizer.stepper import Closure, StepFunction, Stepper
from horovod.torch.compression import _while_compressed


def has_local_state(optimizer: Any) -> bool:
    """Whether the optimizer steps with this rank's own gradients, so that its state differs between ranks."""
    return isinstance(vars(optimizer).get("_stepper"), _LocalStepper)


class _LocalStepper(Stepper):
    _must_skip = False

    def __init__(self, options: ReduceOptions, process_set: ProcessSet, names: dict[Any, str]) -> None:
        super().__init__(options, process_set, names)
        self.tracked = TrackedOptimizer(options, cleared_at=0)
        self.checks = OptimizerChecks(self.tracked, process_set, is_local=True)

    def adopt(self, optimizer: Any, is_copy: bool = False) -> None:
        """Remove any gradient hooks that an earlier DistributedOptimizer has put on these parameters."""
        stop_tracking(parameters := parameters_of(optimizer))
        self._tracker.registry.adopt_without_hooks(self.tracked, self._name_parameters(parameters), is_copy)

    def skips_step(self) -> bool:
        """A GradScaler that had already unscaled the gradients has not seen another rank's overflow."""
        must_skip, self._must_skip = self._must_skip, False
        return must_skip

    def step(self, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any:
        if (engine := self._engine()) is None:
            return step(closure)
        self._count_step()
        return self._step(engine, optimizer, step, closure)

    @uncompiled
    def _count_step(self) -> None:
        """Every step counts for join(), since this rank cannot tell whether another has joined."""
        self._tracker.engine()  # A new generation starts the counts again.
        if not self.tracked.is_numbered:
            self._tracker.registry.number(self.tracked)
        count_step([state for state in self.tracked.states if state.is_trained()])

    @abc.abstractmethod
    def _step(self, engine: Engine, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any: ...

    def synchronize(self, optimizer: Any, asker: str) -> None:
        """Gradients stay local, but a loss scaler must see any rank's overflow on every rank."""
        if (engine := self._engine()) is None:
            return
        gradients = [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]
        flags = foreach_non_finite(
            [gradient.coalesce().values() if gradient.is_sparse else gradient.detach() for gradient in gradients]
        )
        by_device = [[flag for flag in flags if flag.device == device] for device in {flag.device for flag in flags}]
        overflowed = torch.tensor(any(bool(torch.stack(flags).any()) for flags in by_device), device="cpu")
        engine.run(Allreduce(engine.communicator, [overflowed], "optimizer.overflow", Reduction(ReduceOp.Max), True))
        self._must_skip = bool(overflowed) and asker == "scaler"
        if overflowed and gradients:
            gradients[0].detach().mul_(math.inf)

    def clear(self, optimizer: Any) -> None:
        self._must_skip = False

    abandon = clear

    def _in_order_of_names(self, optimizer: Any) -> list[torch.Tensor]:
        return [parameter for _, parameter in self._name_parameters(parameters_of(optimizer))]

    def _engine(self) -> Engine | None:
        self._refuse_without_process_set()
        engine = engine_if_member(self.process_set)
        return engine if engine is not None and len(engine.ranks) > 1 else None


class AdasumStepper(_LocalStepper):
    """Combines the changes in the weights at every step."""

    def _step(self, engine: Engine, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any:
        def combine(packed: Any) -> Any:
            adasum = Reduction(ReduceOp.Adasum)
            return engine.run(Allreduce(engine.communicator, packed, "optimizer.step", adasum, in_place=True))

        weights = [parameter.detach() for parameter in self._in_order_of_names(optimizer) if parameter.requires_grad]
        starts = foreach_clone(weights)
        result = step(closure)
        for device in dict.fromkeys(weight.device for weight in weights):
            here = [weight for weight in weights if weight.device == device]
            starts_here = [start for start in starts if start.device == device]
            changes = foreach_clone(here)
            foreach_add(changes, starts_here, alpha=-1)
            foreach_add(starts_here, _while_compressed(self.options.compression, changes, combine))
            foreach_copy(here, starts_here)
        return result


class LocalSgdStepper(_LocalStepper):
    """Averages the weights once in a period of steps."""

    steps_in_period = 0
    _trained: frozenset[int] = frozenset()  # the ids of the parameters that were not frozen at some step of this period
    _counted_since: tuple[Engine, int] | None = None

    def _step(self, engine: Engine, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any:
        refuse_capture("Local SGD, which counts its steps on the host,", "Leave average_weights_every out.")
        result = step(closure)
        # The count restarts after an elastic reset or a join(), so that all ranks average at the same step.
        if self._counted_since != (engine, engine.joins):
            self._counted_since, self.steps_in_period = (engine, engine.joins), 0
        self.steps_in_period += 1
        self._trained |= {id(parameter) for parameter in parameters_of(optimizer) if parameter.requires_grad}
        if self.steps_in_period >= (self.options.averaging_period or 1):
            self.average_weights(optimizer)
        return result

    def resume_period(self, steps: int) -> None:
        """All ranks have resumed a checkpoint that was written this many steps after an average."""
        if (engine := self._engine()) is not None:
            self._counted_since, self.steps_in_period = (engine, engine.joins), steps

    def average_weights(self, optimizer: Any) -> None:
        if (engine := self._engine()) is None:
            return
        trained, self._trained, self.steps_in_period = self._trained, frozenset(), 0
        weights = [
            parameter.detach()
            for parameter in self._in_order_of_names(optimizer)
            if parameter.requires_grad or id(parameter) in trained
        ]
        # A joined rank contributes zeros, which must not count in the average. The fraction of ranks that are active
        # is averaged on the CPU, so that reading it does not wait for a GPU.
        active_fraction = torch.ones(1, dtype=torch.float32, device="cpu")
        tensors = [active_fraction, *weights]
        for device in dict.fromkeys(tensor.device for tensor in tensors):
            here = [tensor for tensor in tensors if tensor.device == device]
            engine.run(Allreduce(engine.communicator, here, "optimizer.weights", AVERAGE, in_place=True))
        if (active := round(active_fraction.item() * len(engine.ranks))) < len(engine.ranks):
            foreach_multiply(weights, len(engine.ranks) / active)
