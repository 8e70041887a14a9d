"""What recovery needs from a framework's trainer."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Any

import torch
from torch import nn

from horovod._trainers.records import Record


class Framework(abc.ABC):
    """Reads and writes the state of one trainer. Only `name` and `library` are used before the trainer is set up."""

    name: str  # as a checkpoint records it
    library: str  # the name of its top-level package

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @abc.abstractmethod
    def model(self) -> nn.Module:
        """The script's model, without DDP around it."""

    @abc.abstractmethod
    def wrapped_model(self) -> nn.Module: ...

    @abc.abstractmethod
    def optimizers(self) -> list[Any]: ...

    @abc.abstractmethod
    def schedulers(self) -> list[Any]: ...

    @abc.abstractmethod
    def step(self) -> int: ...

    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """The names begin as [Note: A trainer's settings] describes."""

    def is_sharded(self) -> bool:
        """Whether no rank has all the weights and all the optimizers' state."""
        from torch.distributed.tensor import DTensor

        optimizers = [getattr(optimizer, "optimizer", optimizer) for optimizer in self.optimizers()]
        if any(getattr(each, "shard_state", hasattr(each, "consolidate_state_dict")) for each in optimizers):
            return True
        return any(isinstance(weight, DTensor) for weight in self.model().parameters())

    @abc.abstractmethod
    def own_state(self) -> Any:
        """What the trainer has that differs by rank, such as a sum of losses."""

    @abc.abstractmethod
    def loop_state(self) -> dict[str, Any]:
        """The small values that all ranks share, and that the loop may change before its next update."""

    @abc.abstractmethod
    def restore(self, loop: dict[str, Any], own: Any, may_stop: bool) -> None:
        """Put back what the framework's own resume has not, or what the hooks since then have changed."""

    @abc.abstractmethod
    def save(self, folder: Path | None, loop: dict[str, Any], records: list[Record]) -> None:
        """Write the framework's checkpoint, with the present weights. A rank with no folder only calls the hooks."""

    def common_loop_state(self) -> dict[str, Any]:
        return {
            "options": [[_options_of(group) for group in each.param_groups] for each in self.optimizers()],
            "schedulers": [scheduler.state_dict() for scheduler in self.schedulers()],
            # An evaluation changes whether DDP copies rank 0's buffers before the next pass.
            "syncs_buffers": getattr(self.wrapped_model(), "require_forward_param_sync", None),
        }

    def restore_common(self, loop: dict[str, Any]) -> None:
        for optimizer, groups in zip(self.optimizers(), loop["options"], strict=True):
            for group, options in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: value for key, value in options.items() if not isinstance(value, torch.Tensor)})
        # Lightning's weight averaging takes the schedulers away until the next epoch, and restores its own.
        for scheduler, state in zip(self.schedulers(), loop["schedulers"], strict=bool(self.schedulers())):
            scheduler.load_state_dict(state)
        if loop["syncs_buffers"] is not None:
            self.wrapped_model().require_forward_param_sync = loop["syncs_buffers"]


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def with_options(optimizer_state: dict[str, Any], options: list[dict[str, Any]]) -> dict[str, Any]:
    """Return an optimizer's state_dict() with the options that its groups had earlier."""
    if "param_groups" not in optimizer_state:
        return optimizer_state
    groups = [group | earlier for group, earlier in zip(optimizer_state["param_groups"], options, strict=False)]
    return optimizer_state | {"param_groups": groups}
