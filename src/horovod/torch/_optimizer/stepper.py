"""Stepper, which implements DistributedOptimizer's methods, and its default subclass, which reduces gradients."""

from __future__ import annotations

import abc
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from horovod._core import Allreduce, Engine, ProcessSet, Reduction, engine_of, is_initialized, progress, uncompiled
from horovod.torch._gradients import (
    ExtrasByRank,
    ReduceOptions,
    StepExtras,
    TrackedOptimizer,
    count_step,
    record_unscaling,
    tracker_of,
)
from horovod.torch._optimizer.arguments import parameters_of, refuse_dtensors
from horovod.torch._optimizer.checks import OptimizerChecks
from horovod.torch._optimizer.placeholders import drop_placeholders

Closure = Callable[[], Any]
StepFunction = Callable[[Closure | None], Any]
# The GradScaler that steps each optimizer, so that its scale can be copied with the optimizer's state.
grad_scalers: weakref.WeakKeyDictionary[Any, weakref.ref[torch.amp.GradScaler]] = weakref.WeakKeyDictionary()


def scaler_of(optimizer: Any) -> torch.amp.GradScaler | None:
    reference = grad_scalers.get(optimizer)
    return None if reference is None else reference()


def precision_of(optimizer: Any) -> Any:
    """What amp.initialize() has attached to an optimizer, or None."""
    return vars(optimizer).get("_precision")


class Stepper(abc.ABC):
    """Implements one optimizer's steps. Each method is passed the optimizer, to avoid a reference cycle."""

    awaits_step = False  # synchronize() has reduced gradients on which no step and no GradScaler has acted yet.

    tracked: TrackedOptimizer
    checks: OptimizerChecks

    def __init__(self, options: ReduceOptions, process_set: ProcessSet, names: dict[Any, str]) -> None:
        self.options, self.process_set, self.names = options, process_set, names
        self._tracker = tracker_of(process_set)

    def _refuse_without_process_set(self) -> None:
        """After shutdown(), or the removal of the process set, a step would silently be local."""
        if not is_initialized() or self.process_set.process_set_id is None:
            engine_of(self.process_set)  # raises, with the reason

    def _name_parameters(self, parameters: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        """Name those that have no name. The result is sorted, since each rank may list them in another order."""
        taken = set(self.names.values())
        for position, parameter in enumerate(parameters):
            name = f"parameter {position}"
            while name in taken and parameter not in self.names:
                name += "'"
            self.names.setdefault(parameter, name)
        return sorted(((self.names[parameter], parameter) for parameter in parameters), key=lambda pair: pair[0])

    def skips_step(self) -> bool:
        """Whether a call of step() must do nothing, and not count, because other ranks do not make it."""
        return False

    @abc.abstractmethod
    def adopt(self, optimizer: Any, is_copy: bool = False) -> None:
        """Track the optimizer's current parameters, which may have changed since the last call."""

    @abc.abstractmethod
    def step(self, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any: ...

    @abc.abstractmethod
    def synchronize(self, optimizer: Any, asker: str) -> None:
        """Complete the gradients now. `asker` is "user" or "scaler"."""

    @abc.abstractmethod
    def clear(self, optimizer: Any) -> None:
        """The gradients are about to be zeroed."""

    @abc.abstractmethod
    def abandon(self, optimizer: Any) -> None:
        """The gradients are about to be dropped, wherever an error has left them."""

    # These defaults are for a stepper without hooks, which sees no backward pass and reduces nothing in the background.

    def synchronized_by(self) -> str | None:
        """The `asker` of the last synchronize(), or None if a pass, a step or zero_grad() may have followed it."""
        return None

    def prepare_to_rescale(self) -> None:  # noqa: B027
        """amp is about to multiply the gradients, so none may be in flight, and that must not count as an edit."""

    def note_unscaling(self, optimizer: Any) -> None:  # noqa: B027
        """A GradScaler is about to unscale the gradients, and to look for an overflow in them."""

    def no_sync(self, optimizer: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def average_weights(self, optimizer: Any) -> None:  # noqa: B027
        """Make the replicas alike. Only local SGD lets them differ."""


class GradientStepper(Stepper):
    """Steps with reduced gradients."""

    def __init__(self, options: ReduceOptions, process_set: ProcessSet, names: dict[Any, str]) -> None:
        super().__init__(options, process_set, names)
        self.tracked = self._tracker.registry.add_optimizer(options, lifetime=self)
        self.checks = OptimizerChecks(self.tracked, process_set, is_local=False)
        self._parameters: list[torch.Tensor] = []
        self._handovers = -1
        self._steps = 0
        self.active_ranks: Sequence[int] = []  # those not in join() at the last reduction, by their place in the set
        self._counted_since: tuple[Engine, int] | None = None
        self._synchronized: str | None = None

    def adopt(self, optimizer: Any, is_copy: bool = False) -> None:
        parameters = parameters_of(optimizer)
        if (
            len(parameters) == len(self._parameters)
            and all(map(operator.is_, parameters, self._parameters))
            and self._handovers == self._tracker.registry.handovers
            and self.tracked.is_numbered
        ):
            return
        refuse_dtensors(parameters)
        removed = set(map(id, self._parameters)).difference(map(id, parameters))
        self.names = {parameter: name for parameter, name in self.names.items() if id(parameter) not in removed}
        self._tracker.registry.adopt(self.tracked, self._name_parameters(parameters), is_copy)
        self._parameters, self._handovers = parameters, self._tracker.registry.handovers
        self.checks.watch_hooks()

    def step(self, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any:
        def reduced_closure() -> Any:
            assert closure is not None
            return self._reduce(optimizer, closure())

        if not self.synchronized_by() and (closure is None or self._may_read_local_gradients()):
            self._reduce(optimizer)
        result = step(closure and reduced_closure)
        self._end_step()
        return result

    def _may_read_local_gradients(self) -> bool:
        """An optimizer may read the gradients before it calls its closure. All ranks must give the same answer."""
        return self.options.passes_per_step > 1 or not self.options.wait_in_backward

    @uncompiled
    def _end_step(self) -> None:
        self._steps, self._synchronized = self._steps + 1, None
        self._tracker.stepped(self.tracked)

    def synchronize(self, optimizer: Any, asker: str) -> None:
        self.awaits_step = self.is_accumulating()
        self._reduce(optimizer, is_exact=asker == "user")
        self._synchronized = asker

    def synchronized_by(self) -> str | None:
        return None if self.tracked.passes else self._synchronized

    @uncompiled
    def clear(self, optimizer: Any) -> None:
        self.adopt(optimizer)
        self._tracker.clear(self.tracked)
        self.checks.after_zero_grad()
        self._synchronized = None

    def prepare_to_rescale(self) -> None:
        self._tracker.wait_for_buckets()
        self._tracker.early_edits.forget_checksums()

    @uncompiled
    def note_unscaling(self, optimizer: Any) -> None:
        if not self.synchronized_by():
            self.adopt(optimizer)
            record_unscaling(self.tracked.states)

    def abandon(self, optimizer: Any) -> None:
        self.adopt(optimizer)
        self._tracker.abandon(self.tracked)
        self._synchronized = None

    def is_accumulating(self) -> bool:
        """Whether gradients are waiting for a step."""
        # If another optimizer has stepped since the last pass, as in a GAN, that pass was made for the other one.
        is_waiting = self.tracked.passes > 0 or (self.awaits_step and self._synchronized is not None)
        is_unused = is_waiting and self._tracker.steps_at_last_pass == progress.steps
        return is_unused and any(state.gradient() is not None for state in self.tracked.states)

    @contextlib.contextmanager
    def no_sync(self, optimizer: Any) -> Iterator[None]:
        self.adopt(optimizer, is_copy=not self.tracked.is_numbered)
        was_syncing, self.tracked.is_syncing = self.tracked.is_syncing, False
        try:
            with self._tracker.allowing_early_edits(self.tracked):
                yield
        finally:
            self.tracked.is_syncing = was_syncing

    @uncompiled
    def _reduce(self, optimizer: Any, loss: Any = None, is_exact: bool = False) -> Any:
        """Complete the gradients, and return the reduction of a closure's `loss`."""
        self._refuse_without_process_set()
        drop_placeholders(optimizer)
        self.adopt(optimizer)
        if (engine := self._tracker.engine()) is None:
            self.tracked.passes = 0
            return loss
        if self._counted_since != (engine, engine.joins):
            self._counted_since, self._steps = (engine, engine.joins), 0
        precision = precision_of(optimizer)
        own = self._own_extras(engine, optimizer, loss)
        with contextlib.nullcontext() if precision is None else precision.scaled_for_reduction(optimizer):
            extras = self._tracker.synchronize(engine, self.tracked, self._steps, is_exact, own)
        self.tracked.passes = 0
        self.active_ranks = extras.ranks
        if len(extras.ranks) < len(engine.ranks):
            count_step([state for state in self.tracked.states if state.gradient() is not None])
        if len(extras.sent) > 1:
            self._compare_extras(engine, extras)
        return _reduce_loss(engine, Reduction(self.options.op), loss, extras)

    def _own_extras(self, engine: Engine, optimizer: Any, loss: Any) -> StepExtras:
        return StepExtras(*_describe_loss(engine, loss), learning_rates=self.checks.learning_rates(optimizer))

    def _compare_extras(self, engine: Engine, extras: ExtrasByRank) -> None:
        self.checks.compare_learning_rates(engine, extras)


def _is_scalar(loss: Any) -> bool:
    return isinstance(loss, torch.Tensor) and loss.numel() == 1


def _sends_loss_inline(engine: Engine) -> bool:
    """In a large job the loss is reduced by itself, because requests that differ cost work for each rank."""
    return engine.communicator.is_one_host or engine.communicator.control.payload_bytes >= torch.float64.itemsize


def _describe_loss(engine: Engine, loss: Any) -> tuple[float | None, bool]:
    """Return the loss to send with a step's request, and whether it is on a GPU."""
    if _is_scalar(loss):
        if not loss.is_cpu:
            return None, True
        loss = loss.item()
    if not isinstance(loss, int | float):
        return None, False
    return float(loss) if _sends_loss_inline(engine) else 0.0, False


def _reduce_loss(engine: Engine, reduction: Reduction, loss: Any, extras: ExtrasByRank) -> Any:
    """Reduce a closure's loss, so that a line search takes the same branches on every rank.

    A loss on a GPU is reduced there, so that the host does not wait for it.
    """
    is_number = _is_scalar(loss) or isinstance(loss, int | float)
    total: Any
    is_inline = _sends_loss_inline(engine)
    if any(peer.has_loss_on_gpu or not (is_inline or peer.loss is None) for peer in extras.sent):
        device = loss.device if all(peer.has_loss_on_gpu for peer in extras.sent) else "cpu"
        own = torch.as_tensor(loss if is_number else 0.0, dtype=torch.float64, device=device).detach().reshape(())
        (total,) = engine.run(Allreduce(engine.communicator, [own], "optimizer.loss", reduction, in_place=False))
    elif is_number:
        total = sum(peer.loss or 0.0 for peer in extras.sent) * extras.copies / reduction.divisor(len(engine.ranks))
    if not is_number:
        return loss
    return torch.empty_like(loss).fill_(total) if _is_scalar(loss) else float(total)
