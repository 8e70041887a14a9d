"""What amp does to one optimizer's gradients and steps.

Gradients are scaled during a backward pass and during a reduction, and unscaled whenever the script can see them.
Overflow checks stay on the device until step(), which reads them all at once. The ranks then agree on the loss
scales, and on whether to skip the step.

Clipping through master_params() and accumulating several passes add no read. amp.state_dict() between a pass and its
step makes one, and reports the lowered scale. Casts, scaling and overflow checks are foreach operations, so their
number does not depend on the number of parameters. The exceptions are sparse gradients, which are cast one by one, and
master weights, which are compared with the model in batches of about 2^25 values.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from horovod._core import ProcessSet, ReduceOp, engine_if_member, refuse_capture
from horovod._errors import ArgumentError
from horovod._torch_private import foreach_clone, grouped_for_foreach
from horovod.torch._ops import allreduce_, grouped_allreduce_
from horovod.torch._optimizer import drop_placeholders, parameters_of, unused_gradients
from horovod.torch.amp._masters import (
    Masters,
    copy_gradients_from_model,
    copy_weights_to_model,
    move_gradients_to_model,
    refresh_gradients,
    set_weights,
)
from horovod.torch.amp._scaling import Flags, OverflowCheck, PendingChecks, Scaler, multiply
from horovod.torch.optimizer import _DistributedOptimizer

_precisions: weakref.WeakSet[Precision] = weakref.WeakSet()


class Precision:
    def __init__(
        self, optimizer: Any, scalers: list[Scaler], checks: PendingChecks, master_weights: bool, is_verbose: bool
    ) -> None:
        self.scalers, self.masters, self._is_verbose = scalers, Masters(optimizer, master_weights), is_verbose
        self.is_idle = scalers[0].is_idle and not master_weights
        self._has_masters = master_weights
        self._checks = checks
        self._scaler = scalers[0]  # The scaler of the latest backward pass.
        self._used: set[Scaler] = set()  # The scalers that were used since the last step.
        self._applied_scale: float | None = None  # The factor by which the gradients are scaled, if they are.
        self._overflowed_before: Flags = []  # Whether the gradients had an inf or a NaN when they were scaled.
        self._must_skip = False

    def attach(self, optimizer: Any) -> None:
        """Call this after the model is cast."""
        optimizer._precision = self
        _precisions.add(self)
        if self._has_masters:
            optimizer.register_state_dict_post_hook(self.masters.save)
            optimizer.load_state_dict = functools.partial(self.masters.load, optimizer, optimizer.load_state_dict)
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # This casts the state to the parameters' new dtypes.
        if isinstance(optimizer, _DistributedOptimizer):
            return
        plain_step = optimizer.step

        @functools.wraps(plain_step)
        def step(instance: Any, *args: Any, **kwargs: Any) -> Any:
            # If DistributedOptimizer has wrapped the optimizer since, this call comes from self.step().
            if isinstance(instance, _DistributedOptimizer):
                return plain_step(*args, **kwargs)
            return self.step(instance, plain_step, *args, **kwargs)

        optimizer.step = types.MethodType(step, optimizer)

    def scale(self, optimizer: Any, scaler: Scaler) -> None:
        """Scale the accumulated gradients to match the backward pass that is about to add to them."""
        self._scaler = scaler
        self._used.add(scaler)
        if self.is_idle or self._applied_scale == scaler.scale:
            return
        _wait_for_reductions(optimizer)
        drop_placeholders(optimizer)
        factor, masters = scaler.scale / (self._applied_scale or 1), self.masters.of(optimizer)
        flags = move_gradients_to_model(list(masters.values()), factor)
        flags += multiply(_gradients(each for each in parameters_of(optimizer) if each not in masters), factor)
        if self._applied_scale is None:
            self._overflowed_before = flags
        self._applied_scale = scaler.scale

    def unscale(self, optimizer: Any) -> None:
        """Unscale the gradients, and queue a check for overflow."""
        if self._applied_scale is None:
            return
        _wait_for_reductions(optimizer)
        scale, self._applied_scale = self._applied_scale, None
        masters = self.masters.of(optimizer).values()
        copy_gradients_from_model(masters)
        flags = multiply(_gradients([*parameters_of(optimizer), *(master.weight for master in masters)]), 1 / scale)
        if not self._scaler.is_idle:
            self._checks.add(OverflowCheck(self._scaler, scale, self._overflowed_before, flags, self._skip_next_step))

    def _skip_next_step(self) -> None:
        self._must_skip = True

    @contextlib.contextmanager
    def scaled_for_reduction(self, optimizer: Any) -> Iterator[None]:
        """Keep the gradients scaled during a reduction.

        Another rank may still be in a backward pass, where its gradients are scaled. Compression would also round
        small unscaled gradients to zero.
        """
        if self._applied_scale is not None:
            yield
            return
        self.scale(optimizer, self._scaler)
        try:
            yield
        finally:
            self.unscale(optimizer)

    def visible_parameters(self, optimizer: Any) -> list[torch.Tensor]:
        """Return the optimizer's parameters, with up-to-date masters in place of those that have one."""
        self.masters.follow_model(optimizer)
        masters = self.masters.of(optimizer)
        refresh_gradients(masters.values())
        return [masters[each].weight if each in masters else each for each in parameters_of(optimizer)]

    def step(self, optimizer: Any, step: Callable[..., Any], closure: Any = None, **kwargs: Any) -> Any:
        """Run or skip the optimizer's own `step`. The gradients are already reduced, unless a closure computes them."""
        if self.is_idle:
            return step(**kwargs) if closure is None else step(closure, **kwargs)
        refuse_capture("A step of amp, which the host may skip,", "Use torch.autocast with bfloat16 instead.")
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ArgumentError("LBFGS cannot skip a step that overflows. Use loss_scale=1 and no master weights.")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.unscale(optimizer)
        drop_placeholders(optimizer)
        refresh_gradients(self.masters.of(optimizer).values())
        self.masters.compare_with_model(optimizer, update=False)
        (was_overwritten,) = self._checks.resolve(self.masters.take_overwritten())
        if was_overwritten:
            self.masters.may_differ = True
            self.masters.follow_model(optimizer)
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
        unused_gradients.note_step()
        masters = list(self.masters.of(optimizer).values())
        copy_weights_to_model(masters)
        self.masters.take_overwritten()  # This step has handled every overwritten weight.
        for master in masters:
            master.drop_gradient()
        return result if closure is None else loss

    def abandon_step(self, optimizer: Any) -> None:
        """Forget a step that an error has interrupted. The caller is about to drop the gradients."""
        self._applied_scale, self._overflowed_before, self._must_skip = None, [], False
        self._checks.discard()
        self._used.clear()
        for master in self.masters.of(optimizer).values():
            master.drop_gradient()

    def _agree(self, optimizer: Any, ranks: ProcessSet) -> None:
        """Give all ranks the same loss scales, master weights and decision to skip."""
        # One allreduce of the maximum serves all values, because the maximum of -x gives the minimum of x.
        rows: list[tuple[float, ...]] = [
            (self._must_skip, self.masters.may_differ, self._scaler.scale, -self._scaler.scale)
        ]
        rows += [(scaler.overflowed, scaler.unskipped, scaler.scale, -scaler.scale) for scaler in self.scalers]
        table = torch.tensor(rows, dtype=torch.float64, device="cpu")
        own, *others = allreduce_(table, name="amp.scales", op=ReduceOp.Max, process_set=ranks).tolist()
        self._must_skip = bool(own[0]) or own[2] != -own[3]
        for scaler, (overflowed, unskipped, most, minus_least) in zip(self.scalers, others, strict=True):
            scaler.scale, scaler.unskipped = -minus_least, 0 if overflowed else int(unskipped)
            # Scales differ after an overflow on some ranks, after join(), or if one rank alone loaded a checkpoint.
            if most != scaler.scale:
                for precision in _precisions:
                    precision._must_skip |= scaler in precision._used
        if own[1]:
            # Equal half-precision weights can have unequal masters, which would drift apart.
            masters = list(self.masters.of(optimizer).values())
            weights = foreach_clone([master.weight.detach() for master in masters])
            for (group,) in grouped_for_foreach(weights):
                grouped_allreduce_(group, name="amp.master_weights", op=ReduceOp.Max, process_set=ranks)
            set_weights(masters, weights)
            self.masters.follow_model(optimizer)
        self.masters.may_differ = False


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in dict.fromkeys(parameters) if parameter.grad is not None]


def _wait_for_reductions(optimizer: Any) -> None:
    if isinstance(optimizer, _DistributedOptimizer):
        optimizer._stepper.prepare_to_rescale()


def _ranks_of(optimizer: Any) -> ProcessSet | None:
    if not isinstance(optimizer, _DistributedOptimizer):
        return None
    engine = engine_if_member(optimizer.process_set)
    return optimizer.process_set if engine is not None and len(engine.ranks) > 1 else None
