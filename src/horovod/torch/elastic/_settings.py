"""The settings of optimizers, schedulers and samplers, for [Note: Changed settings]."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau, SequentialLR

from horovod._elastic.checkpoints import CLASS, Change, SettingsGroup
from horovod._errors import ArgumentError
from horovod._torch_private import is_stepped_once_per_epoch
from horovod.torch._optimizer import complete_state_dict, load_exactly
from horovod.torch.elastic import _handlers
from horovod.torch.elastic._snapshots import snapshot
from horovod.torch.elastic.sampler import ElasticSampler

# These say where a scheduler is, or follow from the optimizer's groups. A script that loads its own checkpoint sets
# them.
_PROGRESS = {
    "last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs",
    "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step", "_growth_tracker",
}  # fmt: skip
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
_SCHEDULED = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}  # Schedulers add these to a group.
_RATES = {"lr", "initial_lr", "max_lr", "min_lr"}
# Turned on, these options need state that the optimizer makes only in its first step.
_NEEDS_STATE = {
    "amsgrad": (torch.optim.Adam, torch.optim.AdamW),
    "centered": (torch.optim.RMSprop,),
    "momentum": (torch.optim.RMSprop,),
}
_GROUP_KEY = re.compile(r"param_groups\[(\d+)\]\.(.+)")


def settings_groups(handlers: Mapping[str, Any]) -> list[SettingsGroup]:
    objects = dict(_objects({f"state.{name}": handler for name, handler in handlers.items()}))
    schedulers = [value for value in objects.values() if isinstance(value, LRScheduler)]
    groups: list[SettingsGroup] = []
    attached: set[int] = set()
    for name, value in objects.items():
        if isinstance(value, torch.optim.Optimizer):
            own = [scheduler for scheduler in schedulers if scheduler.optimizer is value]
            by_step = [scheduler for scheduler in own if not isinstance(scheduler, ReduceLROnPlateau)]
            groups.append(OptimizerSettings(name, value, by_step, follows_a_metric=len(by_step) < len(own)))
            attached.update(map(id, by_step))
    for name, value in objects.items():
        if isinstance(value, ElasticSampler):
            groups.append(SamplerSettings(name, value))
        elif id(value) not in attached and not isinstance(value, torch.optim.Optimizer):
            groups.append(StateDictSettings(name, value))
    return groups


def _objects(handlers: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    kinds = _handlers.OptimizerStateHandler, _handlers.SamplerStateHandler, _handlers.ScalerHandler
    for name, handler in handlers.items():
        if isinstance(handler, _handlers.CollectionHandler):
            yield from _objects({f"{name}[{at}]": member for at, member in enumerate(handler.members)})
        elif type(handler) in (_handlers.StateDictHandler, *kinds):
            yield name, handler.value


def _without_progress(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_progress(item) for key, item in value.items() if key not in _PROGRESS}
    return list(map(_without_progress, value)) if isinstance(value, list) else value


class StateDictSettings(SettingsGroup):
    """For any object with a state_dict(). Each of its entries that is plain data counts as a setting."""

    def __init__(self, prefix: str, value: Any) -> None:
        self._value = value
        self.may_be_computed = not isinstance(value, LRScheduler)
        super().__init__(prefix)

    def read(self) -> dict[str, Any]:
        state = self._value.state_dict()
        entries = {key: item for key, item in state.items() if isinstance(key, str)} if isinstance(state, dict) else {}
        kept = {key: item for key, item in entries.items() if key not in _PROGRESS and not torch.is_tensor(item)}
        return kept | {CLASS: type(self._value).__name__}

    def write(self, key: str, value: Any) -> None:
        self._value.load_state_dict(self._value.state_dict() | {key: value})


class SamplerSettings(SettingsGroup):
    """A sampler's settings decide the order of an epoch, so they can change only between two."""

    def __init__(self, prefix: str, sampler: ElasticSampler) -> None:
        self._sampler, self._trained = sampler, 0
        super().__init__(prefix)

    def note_load(self) -> None:
        self._trained = self._sampler._loaded_num

    def read(self) -> dict[str, Any]:
        sampler = self._sampler
        return {"len(dataset)": len(sampler.dataset), "shuffle": sampler.shuffle, "seed": sampler.seed}

    def present_text(self, key: str) -> str:
        return f"{self._trained:,} samples of its epoch trained"

    def is_unambiguous(self, change: Change) -> bool:
        return self._trained in (0, int(self.recorded["len(dataset)"]))

    def adopt(self, changes: Sequence[Change]) -> None:
        """An epoch that was over stays so. One that was under way begins again, since the user has chosen that."""
        sampler = self._sampler
        was_over = 0 < self._trained == int(self.recorded["len(dataset)"])
        sampler.load_state_dict({"epoch": sampler.epoch, "processed_num": len(sampler.dataset) * was_over})

    def keep_saved(self, change: Change) -> None:
        raise ArgumentError(f"{self.prefix}.{change.key} is not in a checkpoint. Set it to {change.old} in the script.")


class OptimizerSettings(SettingsGroup):
    """An optimizer's options, and those of its schedulers.

    A schedule is a function of the step. So a changed one is stepped again from its start, up to the checkpoint's step.
    """

    def __init__(self, prefix: str, optimizer: Any, schedulers: list[Any], follows_a_metric: bool) -> None:
        self._optimizer, self._schedulers = optimizer, schedulers
        self._first_states = [snapshot(scheduler.state_dict()) for scheduler in schedulers]
        self._first_options = [_options_of(group) for group in optimizer.param_groups]
        self._is_fresh = len(schedulers) == 1 and self._steps_of_schedule() == 0 and not follows_a_metric
        self._loaded_rates: list[float] = []
        super().__init__(prefix)

    def _steps_of_schedule(self) -> int | None:
        return getattr(self._schedulers[0], "last_epoch", None)  # A ChainedScheduler does not count them.

    def note_load(self) -> None:
        self._loaded_rates = self._rates()

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def read(self) -> dict[str, Any]:
        settings: dict[str, Any] = {CLASS: type(self._optimizer).__name__}
        for number, group in enumerate(self._optimizer.param_groups):
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            if "initial_lr" in options:
                del options["lr"]
            settings |= {f"param_groups[{number}].{key}": value for key, value in options.items()}
        if self._schedulers:
            settings[CLASS] += f" with {' and '.join(type(scheduler).__name__ for scheduler in self._schedulers)}"
        for number, scheduler in enumerate(self._schedulers):
            state = _without_progress(scheduler.state_dict())
            settings |= {f"schedulers[{number}].{key}": value for key, value in state.items()}
        return settings

    def _locate(self, key: str) -> tuple[dict[str, Any] | None, str]:
        match = _GROUP_KEY.fullmatch(key)
        return (self._optimizer.param_groups[int(match[1])], match[2]) if match else (None, key.partition(".")[2])

    def _is_of_schedule(self, change: Change) -> bool:
        group, option = self._locate(change.key)
        return group is None or option in _SCHEDULED

    def _can_replay(self) -> bool:
        if not self._is_fresh:
            return False
        # The step() of a SequentialLR takes no epoch.
        return isinstance(self._schedulers[0], SequentialLR) or is_stepped_once_per_epoch(self._schedulers[0])

    def _refuse_missing_state(self, change: Change) -> None:
        group, option = self._locate(change.key)
        is_turned_on = group is not None and option in _NEEDS_STATE and self.initial[change.key] and not group[option]
        if is_turned_on and isinstance(self._optimizer, _NEEDS_STATE[option]) and self._optimizer.state:
            raise ArgumentError(
                f"{self.prefix}.{change.key} is now {self.texts[change.key]}, and the checkpoint lacks the state that "
                "this needs. Pass --changed-settings saved to go on without it, or --weights-from for a new optimizer."
            )

    def is_unambiguous(self, change: Change) -> bool:
        self._refuse_missing_state(change)
        _, option = self._locate(change.key)
        if option in _RATES and (change.size_ratio or self._rates() != self._loaded_rates):
            return True
        if self._is_of_schedule(change) and self._schedulers:
            # On another number of ranks a step covers another part of the data, so a new length says nothing.
            has_begun = self._steps_of_schedule() != 0
            return self._can_replay() and (option in _RATES or not (change.has_other_size and has_begun))
        if option == "initial_lr":  # The script makes its scheduler anew, which goes on from this group's rate.
            return True
        changes_state = isinstance(self.initial[change.key], bool) and option not in _IMPLEMENTATION
        return not (changes_state and self._optimizer.state) and super().is_unambiguous(change)

    def adopt(self, changes: Sequence[Change]) -> None:
        """A rate that a reset callback has set since the load stands, and the schedule goes on from it."""
        for change in changes:
            self._refuse_missing_state(change)
        groups = zip(self._optimizer.param_groups, self._rates(), self._loaded_rates, strict=True)
        set_by_callback = [(group, group["lr"]) for group, rate, loaded in groups if rate != loaded]
        self._adopt(changes)
        for group, rate in set_by_callback:
            group["lr"] = rate

    def _adopt(self, changes: Sequence[Change]) -> None:
        if any(map(self._is_of_schedule, changes)) and self._can_replay():
            self._replay_schedule()
            changes = [change for change in changes if not self._is_of_schedule(change)]
        for change in changes:
            group, option = self._locate(change.key)
            value = copy.deepcopy(self.initial[change.key])
            if group is None:
                scheduler = self._schedulers[int(change.key.removeprefix("schedulers[").partition("]")[0])]
                scheduler.load_state_dict(_merged(scheduler.state_dict(), {option: value}))
            elif option == "initial_lr":
                self._rescale(group, value)
            elif option == "lr" and change.size_ratio:
                group["lr"] = value if super().is_unambiguous(change) else group["lr"] * change.size_ratio
            else:
                group[option] = value
        is_sharded = getattr(self._optimizer, "shard_state", False)
        if not is_sharded and any(self._locate(change.key)[1] in _IMPLEMENTATION for change in changes):
            load_exactly(self._optimizer, complete_state_dict(self._optimizer))  # This moves `step` to its device.

    def _rescale(self, group: dict[str, Any], initial_lr: Any) -> None:
        ratio = initial_lr / group["initial_lr"] if group["initial_lr"] else 1
        group["initial_lr"], group["lr"] = initial_lr, group["lr"] * ratio
        base_lrs = [other["initial_lr"] for other in self._optimizer.param_groups]
        for scheduler in self._schedulers:
            scheduler.load_state_dict(_with_base_lrs(scheduler.state_dict(), base_lrs))

    def _replay_schedule(self) -> None:
        (scheduler,), steps = self._schedulers, self._schedulers[0].last_epoch
        for group, options in zip(self._optimizer.param_groups, self._first_options, strict=True):
            group.update(copy.deepcopy(options))
        scheduler.load_state_dict(snapshot(self._first_states[0]))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It would warn that the optimizer has not stepped.
            try:
                for _ in range(steps):
                    scheduler.step()
            except ValueError as error:
                raise ArgumentError(
                    f"The new schedule of {self.prefix} ends before the checkpoint's step {steps:,}: {error}. Make it "
                    "longer, or pass --changed-settings saved."
                ) from error


def _options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: copy.deepcopy(value) for key, value in group.items() if key in _SCHEDULED or key == "lr"}


def _merged(saved: Any, settings: Any) -> Any:
    """Put settings into a scheduler's state, and keep the progress of any scheduler inside it."""
    if isinstance(saved, dict) and isinstance(settings, dict) and not _PROGRESS.isdisjoint(saved):
        return saved | {key: _merged(saved.get(key), item) for key, item in settings.items()}
    if isinstance(saved, list) and isinstance(settings, list) and len(saved) == len(settings):
        return list(map(_merged, saved, settings))
    return settings


def _with_base_lrs(state: Any, base_lrs: list[Any]) -> Any:
    if isinstance(state, list):
        return [_with_base_lrs(item, base_lrs) for item in state]
    if type(state) is not dict:
        return state
    return {key: list(base_lrs) if key == "base_lrs" else _with_base_lrs(item, base_lrs) for key, item in state.items()}
