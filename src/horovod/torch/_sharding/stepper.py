"""Stepping with sharded state.

[Note: Sharded state]
Gradients are reduced as usual, so clipping and loss scaling see them whole. For the length of the optimizer's own step,
its groups list only this rank's parameters, or views of the rows that this rank owns. Afterwards each owner broadcasts
what it has stepped. `optimizer.state` has entries for those rows alone.

The state is partitioned at the first step, and again whenever the parameters or the ranks that take part change. A
rank that calls join() thus hands its share to the others, and gets one back after all have joined.

The broadcast keeps the replicas alike whatever a script does, so the usual checks would miss a checkpoint that one rank
alone has loaded. Each rank therefore tells the others, with its gradients, whether anything but the optimizer has
written to its weights or loaded its state. If they disagree, the weights are compared, and the load is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from horovod._core import Engine, engine_of, hash_repr, uncompiled
from horovod._torch_private import run_post_hook_first, version_of
from horovod.torch._gradients import ExtrasByRank, StepExtras
from horovod.torch._optimizer import Closure, GradientStepper, StepFunction, parameters_of
from horovod.torch._sharding.assignment import Rows
from horovod.torch._sharding.blocks import in_blocks
from horovod.torch._sharding.operations import WeightBroadcast
from horovod.torch._sharding.state import ShardedState, all_rows, partial_load_error


def shards_of(optimizer: Any) -> ShardedState | None:
    stepper = vars(optimizer).get("_stepper")
    return stepper.shards if isinstance(stepper, ShardedStepper) else None


class ShardedStepper(GradientStepper):
    """See [Note: Sharded state]."""

    shards: ShardedState
    _described: list[torch.Tensor] | None = None
    _writes_at_last_step: int | None = None

    def adopt(self, optimizer: Any, is_copy: bool = False) -> None:
        super().adopt(optimizer, is_copy)
        if self._described is None:
            self.shards = ShardedState(optimizer, self.process_set, self.options.shard_state)
        if self._described is not self._parameters:
            self._described = self._parameters
            groups = [
                {self.names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups
            ]
            self.shards.set_parameters(groups, self.tracked.number)

    def step(self, optimizer: Any, step: StepFunction, closure: Closure | None) -> Any:
        def sharded_step(reduced_closure: Closure | None) -> Any:
            with torch.enable_grad():  # the closure must see every parameter, so it runs before the swap
                loss = reduced_closure() if reduced_closure else None
            self.shards.begin_step(list(self.active_ranks) if self._tracker.engine() else [0])
            with self._stepping_own_share(optimizer):
                result = step(None)
            if self.shards.awaits_check:
                self.shards.check_claim()
            return loss if reduced_closure else result

        is_alone = self._tracker.engine() is None and self.shards.is_untouched()
        return super().step(optimizer, step if is_alone else torch.compiler.disable(sharded_step), closure)

    def _count_writes(self) -> int:
        return sum(map(version_of, self._parameters))

    @uncompiled
    def _end_step(self) -> None:
        super()._end_step()
        self._writes_at_last_step = self._count_writes()

    def _own_extras(self, engine: Engine, optimizer: Any, loss: Any) -> StepExtras:
        has_written = self._writes_at_last_step not in (None, self._count_writes())
        extras = super()._own_extras(engine, optimizer, loss)
        return extras._replace(has_written_weights=has_written, has_loaded_state=self.shards.is_newly_loaded)

    def _compare_extras(self, engine: Engine, extras: ExtrasByRank) -> None:
        if len({sent.has_loaded_state for sent in extras.sent}) > 1:
            raise partial_load_error([engine.ranks[at] for at, sent in extras.items() if sent.has_loaded_state])
        super()._compare_extras(engine, extras)
        if len({sent.has_written_weights for sent in extras.sent}) > 1:
            self.checks.compare_weights()

    @contextlib.contextmanager
    def _stepping_own_share(self, optimizer: Any) -> Iterator[None]:
        """The swap happens in step hooks, so that it follows amp's own, and the script's hooks see all the weights."""
        names = [self.names[parameter] for parameter in parameters_of(optimizer)]
        swap, depth = contextlib.ExitStack(), 0
        stepped: dict[torch.Tensor, str] = {}  # under amp, these are the master weights

        def before(*_: Any) -> None:
            nonlocal depth
            depth += 1  # a subclass's step() may run the hooks again, in its parent's
            if depth == 1:
                stepped.update(zip(parameters_of(optimizer), names, strict=True))
                held = {parameter: self.shards.held[name] for parameter, name in stepped.items()}
                swap.enter_context(_own_rows_only(optimizer, held))
                swap.enter_context(in_blocks(optimizer))

        def after(*_: Any) -> None:
            nonlocal depth
            depth -= 1
            if depth == 0:
                swap.close()
                self._broadcast_weights(stepped)

        with swap, optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after) as handle:
            run_post_hook_first(optimizer, handle)
            yield

    def _broadcast_weights(self, names: dict[torch.Tensor, str]) -> None:
        trained = {
            name: parameter
            for parameter, name in names.items()
            if parameter.requires_grad or parameter.grad is not None
        }
        parts: dict[tuple[int, torch.device], list[torch.Tensor]] = {}
        for name in (in_order := sorted(trained)):
            weight, owners = trained[name].detach(), self.shards.assignment[name]
            for owner_rank, rows in owners.items():
                parts.setdefault((owner_rank, weight.device), []).append(
                    weight[slice(*rows)] if len(owners) > 1 else weight
                )
        digest = 0 if len(trained) == len(names) else hash_repr(in_order)
        engine_of(self.process_set).run(
            WeightBroadcast([(owner_rank, part) for (owner_rank, _), part in parts.items()], digest)
        )


@contextlib.contextmanager
def _own_rows_only(optimizer: Any, held: dict[torch.Tensor, Rows | None]) -> Iterator[None]:
    lists, views = [group["params"] for group in optimizer.param_groups], {}

    def own_part(parameter: torch.Tensor, rows: Rows) -> torch.Tensor:
        if rows == all_rows(parameter):
            return parameter
        views[parameter] = view = parameter.detach()[slice(*rows)].requires_grad_(parameter.requires_grad)
        if (gradient := parameter.grad) is not None:
            view.grad = gradient.narrow_copy(0, rows[0], len(view)) if gradient.is_sparse else gradient[slice(*rows)]
        if parameter in optimizer.state:
            optimizer.state[view] = optimizer.state.pop(parameter)
        return view

    try:
        for group in optimizer.param_groups:
            group["params"] = [own_part(parameter, rows) for parameter in group["params"] if (rows := held[parameter])]
        yield
    finally:
        for group, parameters in zip(optimizer.param_groups, lists, strict=True):
            group["params"] = parameters
        for parameter, view in views.items():
            if view in optimizer.state:
                optimizer.state[parameter] = optimizer.state.pop(view)
