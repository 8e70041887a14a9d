"""DistributedOptimizer."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import gc
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch

from horovod._core import Engine, ProcessSet, ReduceOp, engine_of, global_process_set, gradient_op, progress, session
from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod._torch_private import STEP_IS_HOOKED
from horovod.torch import compression as compressions
from horovod.torch._compressors import ErrorFeedback
from horovod.torch._gradients import ReduceOptions
from horovod.torch._ops import Handle, allreduce_async_
from horovod.torch._optimizer import (
    AdasumStepper,
    GradientStepper,
    LocalSgdStepper,
    Stepper,
    arguments,
    grad_scalers,
    precision_of,
    scaler_of,
)
from horovod.torch._sharding import ShardedStepper, is_known, nature_of, shards_of
from horovod.torch.compression import Compression

__all__ = ["DistributedOptimizer"]

_PICKLE_FORMAT = 2

wrap_listeners: list[Callable[[], None]] = []  # They run at each wrap, and when a wrapped optimizer is unpickled.
# Each gets the optimizer and its process set, and raises if the job is set up in a way that the two would make wrong.
checks_before_wrapping: list[Callable[[torch.optim.Optimizer, ProcessSet], None]] = []
_living: weakref.WeakValueDictionary[int, _DistributedOptimizer] = weakref.WeakValueDictionary()  # by id()


def distributed_optimizers() -> list[_DistributedOptimizer]:
    """All that exist in this process, with the one that was wrapped last at the end."""
    return list(_living.values())


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = ReduceOp.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[torch.Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    wait_in_backward: bool = True,
    average_weights_every: int | None = None,
    shard_state: bool | Literal["elementwise", "per_tensor"] = False,
) -> _DistributedOptimizer:
    """Make `optimizer` step with the gradients of all ranks, and return it. Its state and schedulers are kept.

    Gradients are already reduced when backward() returns, so clipping and GradScaler work as in plain PyTorch.

    Args:
        named_parameters: names for matching across ranks and for errors, usually `model.named_parameters()`.
        compression: how to shrink gradients before they are sent.
        backward_passes_per_step: gradients stay local until this many passes have added to them. After fewer,
            step() reduces them; call synchronize() first to edit them.
        op: Average, Sum or Adasum.
        gradient_predivide_factor: divide by this before the sum, and by the rest of the size after it.
        num_groups: the older name for a number of `groups`.
        groups: how many buckets to make, or lists of parameters that travel together.
        sparse_as_dense: send sparse gradients as dense ones. They are sparse again afterwards.
        process_set: the ranks to reduce over. On other ranks the optimizer stays local.
        wait_in_backward: if false, gradients are complete only after synchronize() or step(), as in Horovod.
        average_weights_every: use local SGD: step with this rank's own gradients, and average the weights once in
            this many steps. Call average_weights() before you validate or save.
        shard_state: keep and step only this rank's share of the optimizer's state. The weights are the same, bit for
            bit. Call consolidate_state_dict() on every rank before state_dict(). True takes PyTorch's own optimizers.
            For any other, state how it works: "elementwise", or "per_tensor" if it needs each tensor whole.

    Raises:
        ValueError: for a bad argument, at once. Models that differ between ranks raise a MismatchError on
            every rank, in the first backward() or step().
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ArgumentError(f"DistributedOptimizer needs a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    session.current()
    if not isinstance(process_set, ProcessSet) or process_set.process_set_id is None:
        engine_of(process_set)  # raises, with the reason
    if not isinstance(compression, ErrorFeedback) or op == ReduceOp.Adasum:
        compressions._check(compression)
    else:
        _refuse_shared_compressor(optimizer, compression)
    arguments.refuse_dtensors(arguments.parameters_of(optimizer))
    names = arguments.name_parameters(optimizer, named_parameters)
    options = ReduceOptions(
        gradient_op(op, gradient_predivide_factor),
        compression,
        float(gradient_predivide_factor),
        bool(sparse_as_dense),
        whole_count(backward_passes_per_step, "backward_passes_per_step"),
        bool(wait_in_backward),
        *arguments.read_groups(num_groups if groups is None else groups),
    )
    if average_weights_every is not None:
        options.averaging_period = whole_count(average_weights_every, "average_weights_every")
        if options.op != ReduceOp.Average or compression is not Compression.none:
            raise ArgumentError("average_weights_every sends weights and no gradients. Leave op and compression out.")
    if shard_state:
        if options.op == ReduceOp.Adasum or options.averaging_period:
            raise ArgumentError(
                "Adasum and average_weights_every step every parameter on every rank. Leave shard_state out."
            )
        nature_of(optimizer, shard_state)  # This raises if it cannot be sharded.
        options.shard_state = shard_state if isinstance(shard_state, str) else True
    for check in checks_before_wrapping:
        check(optimizer, process_set)
    if (shards := shards_of(optimizer)) is not None:
        shards.unshard()
    Engine.training_thread = threading.get_ident()
    distributed = _distribute(optimizer, names, options, process_set)
    distributed._stepper.adopt(distributed)
    return distributed


def _refuse_shared_compressor(optimizer: Any, compressor: ErrorFeedback) -> None:
    """A new optimizer for the same parameters may take the compressor over."""
    own = set(map(id, arguments.parameters_of(optimizer)))

    def is_in_use() -> bool:
        users = [other for other in distributed_optimizers() if other._stepper.options.compression is compressor]
        return any(own.isdisjoint(map(id, arguments.parameters_of(other))) for other in users)

    if is_in_use():
        gc.collect()  # An optimizer that the script has dropped may be in a cycle, on some ranks only.
        if is_in_use():
            raise ArgumentError(
                f"This Compression.{compressor!r} keeps the remainders of another optimizer. Make one for each."
            )


def _distribute(
    optimizer: Any, names: dict[Any, str], options: ReduceOptions, process_set: ProcessSet
) -> _DistributedOptimizer:
    if not isinstance(optimizer, _DistributedOptimizer):
        base: type = type(optimizer)
        optimizer.__class__ = _distributed_class(base)
        # A scheduler or amp may have set `step` on the instance. That calls the old class's method, so wrap it too.
        if (patched := vars(optimizer).get("step")) is not None:
            step = functools.wraps(patched)(
                lambda instance, *args, **kwargs: instance._step_with(patched, args, kwargs)
            )
            optimizer.step = types.MethodType(step, weakref.proxy(optimizer))  # a later scheduler needs a method
    stepper: type[Stepper] = LocalSgdStepper if options.averaging_period else GradientStepper
    stepper = AdasumStepper if options.op == ReduceOp.Adasum else stepper
    stepper = ShardedStepper if options.shard_state else stepper
    for listener in wrap_listeners:
        listener()
    optimizer._stepper = stepper(options, process_set, names)
    _living.pop(id(optimizer), None)
    _living[id(optimizer)] = optimizer
    return optimizer


@functools.cache
def _distributed_class(base: type) -> type:
    return type(base.__name__, (_DistributedOptimizer, base), {"__module__": __name__, "_undistributed": base})


class _DistributedOptimizer(torch.optim.Optimizer):
    """What DistributedOptimizer mixes into an optimizer's class."""

    _stepper: Stepper
    _undistributed: type
    _is_skipping = False

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Reduce whatever is still local, and step. A closure's loss is reduced as its gradients are."""
        return self._step_with(super().step, args, kwargs)

    setattr(step, STEP_IS_HOOKED, True)

    def _step_with(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        Engine.training_thread = threading.get_ident()
        if self._stepper.synchronized_by() == "user" and not self._is_skipping:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after optimizer.synchronize(). "
                "Roundel does not reduce twice, but Horovod would. Wrap step() in skip_synchronize() to silence this.",
                stacklevel=3,
            )
        if self._stepper.skips_step():
            return None
        checks = self._stepper.checks
        step = checks.guard(self, self._stepper.names, step)
        if (precision := precision_of(self)) is not None:
            step = functools.partial(precision.step, self, step)
        if (closure := args[0] if args else kwargs.get("closure")) is None or not callable(closure):
            result = self._stepper.step(self, lambda _: step(*args, **kwargs), None)
        elif args:
            result = self._stepper.step(self, lambda wrapped: step(wrapped, *args[1:], **kwargs), closure)
        else:
            result = self._stepper.step(self, lambda wrapped: step(**{**kwargs, "closure": wrapped}), closure)
        progress.note_step()
        checks.after_step(self, self._stepper.names)
        return result

    def synchronize(self) -> None:
        """Reduce the gradients that are still local. Every rank must call it.

        Call it before editing gradients that backward() has not reduced, as after fewer passes than
        `backward_passes_per_step`. docs/migration.md lists the cases.
        """
        self._stepper.synchronize(self, "user")

    def _before_scaler_step(self, scaler: torch.amp.GradScaler) -> None:
        """Reduce the gradients that are still local, so that every rank's scaler sees the same overflow."""
        if self._stepper.synchronized_by() != "user":
            self._stepper.synchronize(self, "scaler")
        self._stepper.awaits_step = False  # The scaler may skip the step.
        if scaler_of(self) is None:
            grad_scalers[self] = weakref.ref(scaler)

    def _before_unscaling(self) -> None:
        self._stepper.note_unscaling(self)

    def average_weights(self) -> None:
        """With `average_weights_every`, make the replicas alike now. Every rank must call it."""
        self._stepper.average_weights(self)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Horovod's way to say that step() follows synchronize(). A gradient that is still local is still reduced."""
        was_skipping, self._is_skipping = self._is_skipping, True
        try:
            yield
        finally:
            self._is_skipping = was_skipping

    def consolidate_state_dict(self) -> None:
        """With `shard_state`, gather the state on the first rank's CPU, for its state_dict(). Every rank must call it.

        The result lasts until the next step. Without `shard_state`, this does nothing.
        """
        if (shards := shards_of(self)) is not None:
            self._stepper.adopt(self)
            shards.consolidate()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A context whose backward passes do not communicate, as under DDP. One rank alone may use it.

        Their gradients stay local. They are reduced with the next pass outside it, or by step(), unless they are
        cleared first.
        """
        return self._stepper.no_sync(self)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._stepper.clear(self)
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._stepper.adopt(self)

    def _allreduce_grad_async(self, parameter: torch.Tensor) -> tuple[Handle, Any]:
        """Start reducing one dense gradient, and return the handle and the compressor's context.

        Roundel never calls it. Other libraries, such as Ignite's tests, recognize Horovod's optimizer by this method.
        """
        options, name = self._stepper.options, self._stepper.names[parameter]
        compressions._check(options.compression)
        packed, context = options.compression.compress(parameter.grad)
        scales = 1 / options.predivide, options.predivide
        return allreduce_async_(packed, None, name, options.op, *scales, self.process_set), context

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._stepper.options.passes_per_step = whole_count(passes, "backward_passes_per_step")

    backward_passes_per_step = property(
        lambda self: self._stepper.options.passes_per_step, set_backward_passes_per_step
    )
    op = property(lambda self: self._stepper.options.op)
    gradient_predivide_factor = property(lambda self: self._stepper.options.predivide)
    sparse_as_dense = property(lambda self: self._stepper.options.sparse_as_dense)
    shard_state = property(lambda self: self._stepper.options.shard_state)
    process_set = property(lambda self: self._stepper.process_set)
    _parameter_names = property(lambda self: self._stepper.names)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        stepper = self._stepper
        options = vars(stepper.options) | {"op": int(stepper.options.op), "group_of": {}}
        state = {key: value for key, value in self.__getstate__().items() if key not in ("_stepper", "step")}
        if stepper.options.shard_state:  # state_dict() raises unless this rank has all of it
            whole, parameters = self.state_dict()["state"], dict(enumerate(arguments.parameters_of(self)))
            entries = {parameters.get(key, key): entry for key, entry in whole.items()}
            state["state"] = collections.defaultdict(dict, entries)
        return _restore, (self._undistributed, state, stepper.names, options, self.process_set, _PICKLE_FORMAT)


def _restore(
    base: Any, state: dict[str, Any], names: dict[Any, str], saved: Any, process_set: ProcessSet, version: int = 1
) -> _DistributedOptimizer:
    """Pickles name this function. In format 1, `saved` is an object with the options among its attributes."""
    if version > _PICKLE_FORMAT:
        raise ArgumentError(f"This optimizer was pickled in format {version}, by a later Roundel. Upgrade to load it.")
    saved = vars(saved) if version == 1 else saved
    known = {field.name: saved[field.name] for field in dataclasses.fields(ReduceOptions) if field.name in saved}
    known["op"] = ReduceOp(known["op"])
    if known.get("shard_state") is True and not is_known(base):
        known["shard_state"] = False  # Nobody has stated how it works. The pickle has its whole state.
    optimizer = base.__new__(base)
    optimizer.__setstate__(state)
    distributed = _distribute(optimizer, names, ReduceOptions(**known), process_set)
    distributed._stepper.adopt(distributed, is_copy=True)
    return distributed
