"""What a distributed optimizer does around its own step."""

from __future__ import annotations

import abc
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from horovod._core import Allreduce, Engine, ProcessSet, Reduction, Steps, engine_of, is_initialized, uncompiled
from horovod.torch._gradients.reducer import reducer_of
from horovod.torch._gradients.slots import Guards, Policy, Slot
from horovod.torch._optimizer_options import parameters_of
from horovod.torch._placeholders import drop_placeholders

Closure = Callable[[], Any]
Step = Callable[[Closure | None], Any]


def precision_of(optimizer: Any) -> Any:
    """What amp.initialize() has attached to an optimizer, or None."""
    return vars(optimizer).get("_precision")


class Stepper(abc.ABC):
    def __init__(self, policy: Policy, process_set: ProcessSet, names: dict[Any, str]) -> None:
        self.policy, self.process_set, self.names = policy, process_set, names

    def _refuse_if_disbanded(self) -> None:
        """After shutdown(), or the removal of the process set, a step would silently be local."""
        if not is_initialized() or self.process_set.process_set_id is None:
            engine_of(self.process_set)  # raises, with the reason

    @abc.abstractmethod
    def adopt(self, optimizer: Any) -> object:
        """Take on any parameters that are new."""

    @abc.abstractmethod
    def step(self, optimizer: Any, step: Step, closure: Closure | None) -> Any: ...

    @abc.abstractmethod
    def synchronize(self, optimizer: Any, asker: str) -> None: ...

    @abc.abstractmethod
    def synchronized_by(self) -> str | None:
        """Who has asked for the present gradients to be completed."""

    @abc.abstractmethod
    def clear(self, optimizer: Any) -> None:
        """The gradients are about to be zeroed."""

    @abc.abstractmethod
    def land(self) -> None:
        """Wait until no gradient is in flight."""

    @abc.abstractmethod
    def abandon(self, optimizer: Any) -> None:
        """The gradients are about to be dropped, wherever an error has left them."""

    @abc.abstractmethod
    def is_accumulating(self) -> bool:
        """Whether gradients are known to be waiting for a step."""

    def average_weights(self, optimizer: Any) -> None:  # noqa: B027
        """Make the replicas alike. Only local SGD lets them differ."""


class GradientStepper(Stepper):
    """Steps with reduced gradients."""

    def __init__(self, policy: Policy, process_set: ProcessSet, names: dict[Any, str]) -> None:
        super().__init__(policy, process_set, names)
        self._reducer = reducer_of(process_set)
        self._guards = Guards()
        policy.guards = weakref.ref(self._guards)
        self._parameters: list[int] = []
        self._slots: list[Slot] = []
        self._handovers = -1
        self._steps = 0
        self._era: tuple[Engine, int] | None = None
        self._synchronized: tuple[str, int] | None = None

    def adopt(self, optimizer: Any) -> list[Slot]:
        parameters, reducer = parameters_of(optimizer), self._reducer
        ids = list(map(id, parameters))
        if ids == self._parameters and reducer.handovers == self._handovers:
            return self._slots
        for position, parameter in enumerate(parameters):
            self.names.setdefault(parameter, f"parameter {position}")
        # By name, since a script may list its parameters in another order on each rank, as from a set.
        for parameter in sorted(parameters, key=self.names.__getitem__):
            reducer.adopt(parameter, self.names[parameter], self.policy)
        self._parameters, self._handovers = ids, reducer.handovers
        self._slots = sorted({reducer.by_id[key] for key in ids}, key=lambda slot: slot.number)
        return self._slots

    def step(self, optimizer: Any, step: Step, closure: Closure | None) -> Any:
        def reduced_closure() -> Any:
            assert closure is not None
            return self._reduce(optimizer, closure())

        if closure is None and not self.synchronized_by():
            self._reduce(optimizer)
        result = step(closure and reduced_closure)
        self._steps += 1
        self._restart()
        return result

    def synchronize(self, optimizer: Any, asker: str) -> None:
        self._reduce(optimizer, is_exact=asker == "user")
        self._synchronized = asker, self._reducer.passes

    def synchronized_by(self) -> str | None:
        asker, passes = self._synchronized or (None, -1)
        return asker if passes == self._reducer.passes else None

    @uncompiled
    def clear(self, optimizer: Any) -> None:
        self.adopt(optimizer)
        self.land()
        self._restart()

    def land(self) -> None:
        self._reducer.land()

    def abandon(self, optimizer: Any) -> None:
        self._reducer.abandon(self.adopt(optimizer))
        self._restart()

    def is_accumulating(self) -> bool:
        # A pass that another optimizer has stepped with, as in a GAN, only strayed into these parameters.
        is_unused = self.policy.passes > 0 and self._reducer.steps_at_last_pass == Steps.taken
        return is_unused and any(slot.gradient() is not None for slot in self._slots)

    def _restart(self) -> None:
        self.policy.passes, self.policy.cleared_at, self._synchronized = 0, self._reducer.clock, None

    @uncompiled
    def _reduce(self, optimizer: Any, loss: Any = None, is_exact: bool = False) -> Any:
        self._refuse_if_disbanded()
        drop_placeholders(optimizer)
        if (engine := self._reducer.engine()) is None:
            self.policy.passes = 0
            return loss
        if self._era != (engine, engine.joins):
            self._era, self._steps = (engine, engine.joins), 0
        is_tensor = isinstance(loss, torch.Tensor) and loss.numel() == 1
        is_on_gpu = is_tensor and not loss.is_cpu
        value = (
            float(loss.item())
            if is_tensor and not is_on_gpu
            else float(loss)
            if isinstance(loss, int | float)
            else None
        )
        precision = precision_of(optimizer)
        with contextlib.nullcontext() if precision is None else precision.scaled_for_the_trip(optimizer):
            reports = self._reducer.synchronize(
                engine, self.adopt(optimizer), self.policy, self._steps, is_exact, loss=value, has_loss_on_gpu=is_on_gpu
            )
        self.policy.passes = 0
        # A line search must take the same turns on every rank, so the loss is reduced too.
        reduction = Reduction(self.policy.op)
        total: Any = None
        if any(report.has_loss_on_gpu for report in reports):
            device = loss.device if all(report.has_loss_on_gpu for report in reports) else "cpu"
            own = loss.detach().reshape(()) if is_on_gpu else torch.tensor(value or 0.0, device="cpu")
            sent = [own.to(device, torch.float64)]
            (total,) = engine.run(Allreduce(engine.communicator, sent, "optimizer.loss", reduction, in_place=False))
        elif value is not None:
            total = sum(report.loss or 0.0 for report in reports) / reduction.divisor(len(engine.ranks))
        if is_tensor:
            return torch.empty_like(loss).fill_(total)
        return loss if value is None else float(total)
