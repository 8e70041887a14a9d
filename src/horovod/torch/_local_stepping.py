"""Optimizers that step with local gradients, and combine the weights afterwards."""

from __future__ import annotations

import abc
import dataclasses
import math
import sys
from typing import Any

import torch

from horovod._core.collectives import Allreduce
from horovod._core.engine import Engine
from horovod._core.reduction import AVERAGE, Reduction
from horovod._core.transport.arithmetic import ReduceOp
from horovod.torch._gradients.reducer import reducer_of
from horovod.torch._optimizer_options import parameters_of
from horovod.torch._stepping import Closure, Step, Stepper
from horovod.torch.compression import _while_compressed


class _LocalStepper(Stepper):
    _must_skip = False

    def adopt(self, optimizer: Any) -> None:
        """Stop the reduction that an earlier wrap has hooked onto these parameters."""
        reducer = reducer_of(self.process_set)
        never_due = dataclasses.replace(self.policy, wait_in_backward=False, passes_per_step=sys.maxsize)
        for parameter in parameters_of(optimizer):
            if slot := reducer.by_id.get(id(parameter)):
                reducer.adopt(parameter, slot.name, never_due)

    def step(self, optimizer: Any, step: Step, closure: Closure | None) -> Any:
        must_skip, self._must_skip = self._must_skip, False
        if must_skip:  # a GradScaler that had unscaled already, and so has not seen a peer's overflow
            return None
        return step(closure) if (engine := self._engine()) is None else self._step(engine, optimizer, step, closure)

    @abc.abstractmethod
    def _step(self, engine: Engine, optimizer: Any, step: Step, closure: Closure | None) -> Any: ...

    def synchronize(self, optimizer: Any, asker: str) -> None:
        """Gradients stay local, but a loss scaler must see any rank's overflow on every rank."""
        if (engine := self._engine()) is None:
            return
        gradients = [parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None]
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        overflowed = torch.tensor(not all(bool(each.isfinite().all()) for each in values), device="cpu")
        engine.run(Allreduce(engine.channels, [overflowed], "optimizer.overflow", Reduction(ReduceOp.Max), True))
        self._must_skip = bool(overflowed) and asker == "scaler"
        if overflowed and gradients:
            gradients[0].detach().mul_(math.inf)

    def synchronized_by(self) -> str | None:
        """Always nobody: without hooks, there is no telling whether the gradients have changed since."""
        return None

    def clear(self, optimizer: Any) -> None:
        self._must_skip = False

    def land(self) -> None:
        """Nothing is in flight."""

    abandon = clear

    def is_accumulating(self) -> bool:
        """Without hooks, there is no telling."""
        return False

    def _engine(self) -> Engine | None:
        self._refuse_if_disbanded()
        engine = self.process_set._engine
        return engine if engine is not None and len(engine.ranks) > 1 else None


class AdasumStepper(_LocalStepper):
    """Combines the changes in the weights at every step."""

    def _step(self, engine: Engine, optimizer: Any, step: Step, closure: Closure | None) -> Any:
        weights = [parameter.detach() for parameter in parameters_of(optimizer) if parameter.requires_grad]
        starts = [weight.clone() for weight in weights]
        result = step(closure)
        for device in dict.fromkeys(weight.device for weight in weights):
            pairs = [(weight, start) for weight, start in zip(weights, starts, strict=True) if weight.device == device]
            changes = self._allreduce(engine, [weight - start for weight, start in pairs], "optimizer.step")
            for (weight, start), change in zip(pairs, changes, strict=True):
                torch.add(start, change, out=weight)
        return result

    def _allreduce(self, engine: Engine, tensors: list[torch.Tensor], name: str) -> list[torch.Tensor]:
        def collective(packed: Any) -> Any:
            return engine.run(Allreduce(engine.channels, packed, name, Reduction(ReduceOp.Adasum), in_place=True))

        return _while_compressed(self.policy.compression, tensors, collective)


class LocalSgdStepper(_LocalStepper):
    """Averages the weights once in a period of steps."""

    _steps = 0
    _era: tuple[Engine, int] | None = None

    def _step(self, engine: Engine, optimizer: Any, step: Step, closure: Closure | None) -> Any:
        result = step(closure)
        if self._era != (engine, engine.joins):  # so that a newcomer and a joined rank count as the others do
            self._era, self._steps = (engine, engine.joins), 0
        self._steps += 1
        if self._steps >= (self.policy.averaging_period or 1):
            self.average_weights(optimizer)
        return result

    def average_weights(self, optimizer: Any) -> None:
        if (engine := self._engine()) is None:
            return
        self._steps = 0
        weights = [parameter.detach() for parameter in parameters_of(optimizer) if parameter.requires_grad]
        for device in dict.fromkeys(weight.device for weight in weights):
            # A joined rank adds zeros, which must not count.
            *here, presence = sent = [
                *(each for each in weights if each.device == device),
                torch.ones(1, device=device),
            ]
            engine.run(Allreduce(engine.channels, sent, "optimizer.weights", AVERAGE, in_place=True))
            active = round(presence.item() * len(engine.ranks))
            for weight in here if active < len(engine.ranks) else ():
                weight.mul_(len(engine.ranks) / active)
