"""Apex's entry points."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from horovod._core import ProcessSet
from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod.torch._batch_norms import synchronize_batch_norms
from horovod.torch._optimizer import parameters_of, precision_of
from horovod.torch.amp._casts import cast_model
from horovod.torch.amp._levels import choose_level, float_type, positive_scale
from horovod.torch.amp._precision import Precision
from horovod.torch.amp._scaling import FIRST_SCALE, PendingChecks, Scaler

_SMALLEST_SCALE = 2.0**-100  # Its inverse must fit in float32.


@dataclasses.dataclass
class _Latest:
    """The state of the latest initialize(), to which Apex's global functions refer."""

    scalers: list[Scaler] | None = None
    checks: PendingChecks = dataclasses.field(default_factory=PendingChecks)
    is_disabled: bool = False

    def checked_scalers(self, caller: str) -> list[Scaler]:
        """Return the scalers, after applying any overflow that no step has read yet."""
        if self.scalers is None:
            raise ArgumentError(f"Call amp.initialize() before amp.{caller}().")
        self.checks.resolve()
        return self.scalers


_latest = _Latest()


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set up models and optimizers for mixed precision, in place, before or after DistributedOptimizer.

    Each of the two is one object or a list. Returns `models, optimizers`, or just `models` if there are no
    optimizers. A bad argument raises a ValueError before anything has changed.
    """
    given = models if optimizers is None else (models, optimizers)
    if not enabled:
        _latest.scalers, _latest.is_disabled = [], True
        return given
    level = choose_level(
        opt_level,
        cast_model_type,
        loss_scale,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
    )
    outputs = None if cast_model_outputs is None else float_type(cast_model_outputs, "cast_model_outputs")
    lowest = _SMALLEST_SCALE if min_loss_scale is None else positive_scale(min_loss_scale, "min_loss_scale")
    if lowest > (highest := positive_scale(max_loss_scale, "max_loss_scale")):
        raise ArgumentError(f"min_loss_scale, {lowest}, is above max_loss_scale, {highest}.")
    first = level.loss_scale or min(max(FIRST_SCALE, lowest), highest)
    count = whole_count(num_losses, "num_losses")
    scalers = [Scaler(first, level.loss_scale is None, lowest, highest) for _ in range(count)]
    models = _listed(models, torch.nn.Module, "models")
    optimizers = [] if optimizers is None else _listed(optimizers, torch.optim.Optimizer, "optimizers")
    if any(map(precision_of, optimizers)):
        raise ArgumentError("An optimizer can go through amp.initialize() only once. Pass all of them in one list.")

    checks = PendingChecks()
    precisions = [
        Precision(optimizer, scalers, checks, level.master_weights, bool(verbosity)) for optimizer in optimizers
    ]
    for model in models:
        cast_model(model, level, outputs)
    for precision, optimizer in zip(precisions, optimizers, strict=True):
        precision.attach(optimizer)
    _latest.scalers, _latest.checks, _latest.is_disabled = scalers, checks, False
    return given


def _listed(given: Any, kind: type, name: str) -> list[Any]:
    items = given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise ArgumentError(f"{name} must be one {kind.__name__} or a list of them; got a {type(item).__name__}.")
    return list(dict.fromkeys(items))


@contextlib.contextmanager
def scale_loss(
    loss: torch.Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[torch.Tensor]:
    """Yield the scaled loss, to call backward() on. On leaving, the gradients of `optimizers` are unscaled.

    If they have overflowed on any rank, the next step() of those optimizers is skipped on all. `delay_unscale`
    leaves them scaled until a later scale_loss() or step(). `model` and `delay_overflow_check` have no effect.
    """
    optimizers = _listed(optimizers, torch.optim.Optimizer, "optimizers")
    precisions = [precision_of(optimizer) for optimizer in optimizers]
    if _latest.is_disabled and not any(precisions):
        yield loss
        return
    if not precisions or not all(precision and precision.scalers is precisions[0].scalers for precision in precisions):
        raise ArgumentError("amp.scale_loss() needs optimizers that have gone through one amp.initialize() together.")
    scalers = precisions[0].scalers
    if not isinstance(loss_id, int) or not 0 <= loss_id < len(scalers):
        raise ArgumentError(f"loss_id is {loss_id!r}, but amp.initialize() was given num_losses={len(scalers)}.")
    scaler, pairs = scalers[loss_id], list(zip(precisions, optimizers, strict=True))
    if len(pairs) > 1 and not precisions[0].is_idle:
        held = [id(parameter) for optimizer in optimizers for parameter in set(parameters_of(optimizer))]
        if len(set(held)) < len(held):
            raise ArgumentError("These optimizers share a parameter, which amp.scale_loss() would unscale twice.")
    for precision, optimizer in pairs:
        precision.scale(optimizer, scaler)
    try:
        yield loss.to(torch.promote_types(loss.dtype, torch.float32)) * scaler.scale
    finally:
        if not delay_unscale:
            scaler.unskipped += 1
            for precision, optimizer in pairs:
                precision.unscale(optimizer)


def master_params(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    """The tensors that `optimizer` updates, with their unscaled gradients. Clip these."""
    precision = precision_of(optimizer)
    return iter(parameters_of(optimizer) if precision is None else precision.visible_parameters(optimizer))


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The loss scales, in Apex's format."""
    destination = {} if destination is None else destination
    for number, scaler in enumerate(_latest.checked_scalers("state_dict")):
        destination[f"loss_scaler{number}"] = {"loss_scale": scaler.scale, "unskipped": scaler.unskipped}
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore what state_dict() or Apex has saved. Call it after initialize()."""
    scalers = _latest.checked_scalers("load_state_dict")
    if _latest.is_disabled:
        return
    names = [f"loss_scaler{number}" for number in range(len(scalers))]
    try:
        saved = [(state_dict[name]["loss_scale"], int(state_dict[name]["unskipped"])) for name in names]
    except (KeyError, TypeError) as error:
        raise ArgumentError(
            f"amp.load_state_dict() needs a loss_scale and unskipped for each of {names}, as amp.state_dict() gives."
        ) from error
    saved = [(positive_scale(scale, "A saved loss_scale"), unskipped) for scale, unskipped in saved]
    for scaler, (scale, unskipped) in zip(scalers, saved, strict=True):
        if not scaler.is_idle:
            scaler.scale, scaler.unskipped = scale, unskipped


def convert_syncbn_model(
    module: torch.nn.Module, process_group: ProcessSet | None = None, channel_last: bool = False
) -> torch.nn.Module:
    """Make each batch norm in `module` use all ranks' rows, and return it. A subclass keeps its own forward()."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"convert_syncbn_model needs a torch.nn.Module, not a {type(module).__name__}.")
    if not isinstance(process_group, ProcessSet | None):
        raise ArgumentError(f"process_group must be a hvd.ProcessSet or None, not a {type(process_group).__name__}.")
    if channel_last:
        raise ArgumentError("channel_last=True is not supported. Use memory_format=torch.channels_last instead.")
    lazy_kinds = torch.nn.LazyBatchNorm1d, torch.nn.LazyBatchNorm2d, torch.nn.LazyBatchNorm3d
    if any(isinstance(layer, lazy_kinds) for layer in module.modules()):
        raise ArgumentError("A lazy batch norm has no size yet. Run the model once before convert_syncbn_model.")
    synchronize_batch_norms(module, process_group)
    return module
