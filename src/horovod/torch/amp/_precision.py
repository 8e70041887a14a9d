"""What amp does to one optimizer's gradients and steps.

Gradients are scaled during a backward pass and whenever they travel, and unscaled whenever the script can see them.
A rank that overflows lowers its scale at once. That may set the ranks' scales apart, but only for a step that is
lost anyway: each step() first agrees on the scales, and on whether to skip.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from horovod._core.process_sets import ProcessSet
from horovod._core.transport.arithmetic import ReduceOp
from horovod._errors import ArgumentError
from horovod.torch._allreduce import allreduce_
from horovod.torch._optimizer_options import parameters_of
from horovod.torch._placeholders import drop_placeholders
from horovod.torch.amp._masters import Masters
from horovod.torch.amp._scaling import Scaler, multiply
from horovod.torch.optimizer import _DistributedOptimizer

_precisions: weakref.WeakSet[Precision] = weakref.WeakSet()


class Precision:
    def __init__(self, optimizer: Any, scalers: list[Scaler], master_weights: bool, is_verbose: bool) -> None:
        self.scalers, self.masters, self._is_verbose = scalers, Masters(optimizer, master_weights), is_verbose
        self.is_idle = scalers[0].is_idle and not master_weights
        self._has_masters = master_weights
        self._scaler = scalers[0]  # of the latest pass
        self._used: set[Scaler] = set()  # since the last step
        self._carried: float | None = None  # the scale in the gradients, if they have one
        self._was_finite = True  # before the present pass
        self._must_skip = False

    def attach(self, optimizer: Any) -> None:
        """Call after the model is cast."""
        optimizer._precision = self
        _precisions.add(self)
        if self._has_masters:
            optimizer.register_state_dict_post_hook(self.masters.save)
            optimizer.load_state_dict = functools.partial(self.masters.load, optimizer, optimizer.load_state_dict)
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # casts it to the parameters' new types
        if isinstance(optimizer, _DistributedOptimizer):
            return
        plain_step = optimizer.step

        @functools.wraps(plain_step)
        def step(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(owner, _DistributedOptimizer):  # wrapped since, so this runs inside self.step()
                return plain_step(*args, **kwargs)
            return self.step(owner, plain_step, *args, **kwargs)

        optimizer.step = types.MethodType(step, optimizer)

    def scale(self, optimizer: Any, scaler: Scaler) -> None:
        """Bring the gradients so far to the scale of the pass that is to add to them."""
        self._scaler = scaler
        self._used.add(scaler)
        if self.is_idle or self._carried == scaler.scale:
            return
        _land(optimizer)
        drop_placeholders(optimizer)
        factor, masters = scaler.scale / (self._carried or 1), self.masters.of(optimizer)
        finite = [master.return_gradient(factor) for master in masters.values()]
        finite.append(multiply(_gradients(each for each in parameters_of(optimizer) if each not in masters), factor))
        if self._carried is None:
            self._was_finite = all(finite)
        self._carried = scaler.scale

    def unscale(self, optimizer: Any) -> bool:
        """Returns whether the scale has caused an overflow, which an earlier pass's does not show."""
        if self._carried is None:
            return False
        _land(optimizer)
        factor, self._carried = 1 / self._carried, None
        masters = self.masters.of(optimizer).values()
        for master in masters:
            master.widen_gradient()
        is_finite = multiply(_gradients([*parameters_of(optimizer), *(master.weight for master in masters)]), factor)
        for master in masters:
            master.note_gradients()
        if is_finite or self._scaler.is_idle:
            return False
        self._must_skip = True
        return self._was_finite

    def _unscale_and_back_off(self, optimizer: Any) -> None:
        if self.unscale(optimizer) and not self._scaler.overflowed:
            self._scaler.back_off()

    @contextlib.contextmanager
    def scaled_for_the_trip(self, optimizer: Any) -> Iterator[None]:
        """A peer may still be in a pass, with scaled gradients. And compression would lose small unscaled ones."""
        if self._carried is not None:
            yield
            return
        self.scale(optimizer, self._scaler)
        try:
            yield
        finally:
            self._unscale_and_back_off(optimizer)

    def visible_parameters(self, optimizer: Any) -> list[torch.Tensor]:
        self.masters.follow_model(optimizer)
        masters = self.masters.of(optimizer)
        for master in masters.values():
            master.follow_gradient()
        return [masters[each].weight if each in masters else each for each in parameters_of(optimizer)]

    def step(self, optimizer: Any, step: Callable[..., Any], closure: Any = None, **kwargs: Any) -> Any:
        """`step` is the optimizer's own, and the gradients are reduced unless a closure is to make them."""
        if self.is_idle:
            return step(**kwargs) if closure is None else step(closure, **kwargs)
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ArgumentError("LBFGS cannot skip a step that overflows. Use loss_scale=1 and no master weights.")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._unscale_and_back_off(optimizer)
        drop_placeholders(optimizer)
        self.visible_parameters(optimizer)
        if (ranks := _ranks_of(optimizer)) is not None:
            self._agree(optimizer, ranks)
        must_skip, self._must_skip = self._must_skip, False
        self._used.clear()
        for scaler in self.scalers:
            scaler.overflowed = False
            scaler.grow_if_due()
        result = None
        if not must_skip:
            with self.masters.swapped_in(optimizer):
                result = step(**kwargs)
        elif self._is_verbose and (ranks is None or ranks.rank() == 0):
            print(f"amp: skipped a step whose gradients overflowed. The loss scale is now {self._scaler.scale:g}.")
        for master in self.masters.of(optimizer).values():
            master.publish()
            master.drop_gradient()
        return result if closure is None else loss

    def abandon_step(self, optimizer: Any) -> None:
        """The gradients are about to be dropped, wherever an error has left them."""
        self._carried, self._was_finite, self._must_skip = None, True, False
        self._used.clear()
        for master in self.masters.of(optimizer).values():
            master.drop_gradient()

    def _agree(self, optimizer: Any, ranks: ProcessSet) -> None:
        def highest(values: torch.Tensor, name: str) -> torch.Tensor:
            return allreduce_(values, name=f"amp.{name}", op=ReduceOp.Max, process_set=ranks)

        rows: list[tuple[float, ...]] = [
            (self._must_skip, self.masters.may_differ, self._scaler.scale, -self._scaler.scale)
        ]
        rows += [(each.overflowed, each.unskipped, each.scale, -each.scale) for each in self.scalers]
        own, *others = highest(torch.tensor(rows, dtype=torch.float64, device="cpu"), "scales").tolist()
        self._must_skip = bool(own[0]) or own[2] != -own[3]
        for scaler, (overflowed, unskipped, most, minus_least) in zip(self.scalers, others, strict=True):
            scaler.scale, scaler.unskipped = -minus_least, 0 if overflowed else int(unskipped)
            if most != scaler.scale:  # also after join(), or if one rank alone has loaded a checkpoint
                for precision in _precisions:
                    precision._must_skip |= scaler in precision._used
        if own[1]:
            # Equal half-precision weights can have unequal masters, which would drift apart.
            for master in self.masters.of(optimizer).values():
                master.set_weight(highest(master.weight.detach().clone(), "master_weights"))
                master.follow_model()
        self.masters.may_differ = False


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in dict.fromkeys(parameters) if parameter.grad is not None]


def _land(optimizer: Any) -> None:
    if isinstance(optimizer, _DistributedOptimizer):
        optimizer._stepper.land()


def _ranks_of(optimizer: Any) -> ProcessSet | None:
    if not isinstance(optimizer, _DistributedOptimizer):
        return None
    engine = optimizer.process_set._engine
    return optimizer.process_set if engine is not None and len(engine.ranks) > 1 else None
