"""The settings of Keras optimizers and of plain lists of variables, for [Note: Changed settings]."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from horovod._elastic.checkpoints import CLASS, Change, SettingsGroup
from horovod._errors import ArgumentError
from horovod._keras import optimizer_patches, variables

_RATE = "learning_rate"
_NO_SETTINGS = {"self", "name", "inner_optimizer", "jit_compile", "mesh", _RATE}
_LEGACY_OPTIONS = "clipnorm", "clipvalue", "global_clipnorm", "decay"  # Keras 2's legacy optimizers take **kwargs.
# These decide what the optimizer's variables mean, so that saved ones may not fit another value.
_STRUCTURAL = {"gradient_accumulation_steps", "backward_passes_per_step", "amsgrad", "centered", "use_ema", "dynamic"}


def _plain(value: Any) -> Any:
    """A scalar variable becomes the shortest number that has its bits, such as 0.1 in float32."""
    if not hasattr(value, "assign") or len(value.shape):
        return value
    number = variables.copy_of(value)[()]
    return float(str(number)) if number.dtype.kind == "f" else number.item()


def _options_of(value: Any, more_names: Sequence[str] = ()) -> dict[str, Any]:
    """Return the attributes that are named as the constructors' parameters. Not every class has a get_config()."""
    constructors = [vars(base)["__init__"] for base in type(value).__mro__[:-1] if "__init__" in vars(base)]
    names = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    return {name: getattr(value, name) for name in sorted({*names, *more_names} - _NO_SETTINGS) if hasattr(value, name)}


class OptimizerSettings(SettingsGroup):
    """A load sets only variables, such as the learning rate. Every other option stays as the script has set it."""

    def __init__(self, prefix: str, optimizer: Any) -> None:
        self._optimizer, self._inner = optimizer, optimizer_patches.innermost(optimizer)
        live = {_RATE: variables.rate_or_schedule_of(self._inner), "initial_scale": variables.loss_scale_of(optimizer)}
        self._variables = {key: value for key, value in live.items() if hasattr(value, "assign")}
        super().__init__(prefix)

    def read(self) -> dict[str, Any]:
        optimizer, inner = self._optimizer, self._inner
        settings = _options_of(inner, _LEGACY_OPTIONS) | {CLASS: type(inner).__name__}
        if optimizer is not inner:
            settings = _options_of(optimizer) | settings | {CLASS: f"{settings[CLASS]} with loss scaling"}
        rate = settings[_RATE] = variables.rate_or_schedule_of(inner)
        if callable(rate):
            settings[_RATE] = getattr(rate, "__name__", type(rate).__name__)
            if not inspect.isroutine(rate):
                settings |= {f"{_RATE}.{name}": value for name, value in _options_of(rate).items()}
        if reducer := optimizer_patches.reducer_of(optimizer):
            settings["backward_passes_per_step"] = reducer.exchange.passes_per_step
        return {key: _plain(value) for key, value in (settings | self._variables).items()}

    def present_text(self, key: str) -> str | None:
        return super().present_text(key) if key in self._variables else self.recorded[key]

    def is_unambiguous(self, change: Change) -> bool:
        if change.key == _RATE and change.size_ratio:
            return True
        return change.key not in _STRUCTURAL and super().is_unambiguous(change)

    def adopt(self, changes: Sequence[Change]) -> None:
        for change in changes:
            if change.key not in self._variables:
                continue
            variable, value = self._variables[change.key], self.initial[change.key]
            if change.size_ratio and not super().is_unambiguous(change):
                value = _plain(variable) * change.size_ratio
            variable.assign(value)

    def keep_saved(self, change: Change) -> None:
        if change.key not in self._variables:
            raise ArgumentError(
                f"{self.prefix}.{change.key} is not in a checkpoint. Set it to {change.old} in the script."
            )


class ScalarSettings(SettingsGroup):
    """The scalars of a list of variables that are not trainable. One of them may be a learning rate."""

    may_be_computed = True

    def __init__(self, listed: Sequence[Any], adopted: set[int]) -> None:
        """`adopted` gets the index of each variable that is set to the script's new value."""
        self._listed, self._adopted = listed, adopted
        self._indices = {
            f"variables[{index}]": index
            for index, variable in enumerate(listed)
            if not variable.trainable and not len(variable.shape) and variables.copy_of(variable).dtype.kind == "f"
        }
        super().__init__("state")

    def read(self) -> dict[str, Any]:
        return {key: _plain(self._listed[index]) for key, index in self._indices.items()}

    def write(self, key: str, value: Any) -> None:
        self._listed[self._indices[key]].assign(value)
        self._adopted.add(self._indices[key])
