"""How each kind of object is saved, restored and synced in place."""

from __future__ import annotations

import contextlib
import random
from typing import Any

import torch

from horovod._core import rank
from horovod.torch._in_place import write_in_place
from horovod.torch._optimizer import drop_placeholders, load_exactly, parameters_of, precision_of
from horovod.torch._sharding import ShardedState, shards_of
from horovod.torch.elastic._snapshots import snapshot
from horovod.torch.functions import broadcast_object, broadcast_optimizer_state, broadcast_parameters
from horovod.torch.optimizer import _DistributedOptimizer


class StateHandler:
    """Saves, restores and syncs `value`, one object of a TorchState. Only sync() may communicate."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define save().")

    def restore(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define restore().")

    def sync(self) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define sync().")

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()

    def _is_between_steps(self) -> bool:
        return True

    def _sharded_states(self) -> list[ShardedState]:
        return []


class StateDictHandler(StateHandler):
    """For anything with state_dict() and load_state_dict(), such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._saved = snapshot(self._read())

    def save(self) -> None:
        self._saved = snapshot(self._read(), self._saved)

    def restore(self) -> None:
        self._load(snapshot(self._saved))  # a load may keep the tensors that it is given

    def sync(self) -> None:
        # Rank 0 loads as well, so that any side effect is the same everywhere.
        self._load(broadcast_object(snapshot(self._read()) if rank() == 0 else None))

    def _read(self) -> Any:
        return self.value.state_dict()

    def _load(self, state: Any) -> None:
        self.value.load_state_dict(write_in_place(self._read(), state))


class SamplerStateHandler(StateDictHandler):
    """For an ElasticSampler. Loading its state divides the rest of the epoch among the current ranks."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler)


class ModelStateHandler(StateDictHandler):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)

    def sync(self) -> None:
        state = self._read()
        dense = {name: value for name, value in state.items() if _has_fixed_shape(name, value)}
        broadcast_parameters(dense, root_rank=0)
        state.update(broadcast_object({name: value for name, value in state.items() if name not in dense}))
        if rank() != 0:  # state_dict() may have given copies
            self._load(state)


def _has_fixed_shape(name: str, value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized
    return is_dense and not name.endswith("_extra_state")


class ParameterHandler(StateDictHandler):
    """For a parameter outside a module. It is updated in place, because an optimizer may refer to it."""

    def sync(self) -> None:
        broadcast_parameters([self._read()], root_rank=0)

    def _read(self) -> torch.Tensor:
        return self.value.detach()

    def _load(self, state: torch.Tensor) -> None:
        self._read().copy_(state)


class PerRankHandler(StateDictHandler):
    """For a PerRank value that is changed in place: a random generator, or anything with a state_dict()."""

    def sync(self) -> None:
        pass

    def _read(self) -> Any:
        value = self.value
        if isinstance(value, torch.Generator | random.Random):
            return value.get_state() if isinstance(value, torch.Generator) else value.getstate()
        return value.bit_generator.state if hasattr(value, "bit_generator") else super()._read()

    def _load(self, state: Any) -> None:
        value = self.value
        if isinstance(value, torch.Generator | random.Random):
            (value.set_state if isinstance(value, torch.Generator) else value.setstate)(state)
        elif hasattr(value, "bit_generator"):  # NumPy's Generator
            value.bit_generator.state = state
        else:
            super()._load(state)

    @staticmethod
    def fits(value: Any) -> bool:
        is_generator = isinstance(value, torch.Generator | random.Random) or hasattr(value, "bit_generator")
        return is_generator or has_state_dict(value)


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class ScalerHandler(StateDictHandler):
    def _load(self, state: Any) -> None:
        # Only update() makes a GradScaler forget a half-done step. It asserts that the scaler has been used.
        with contextlib.suppress(AssertionError):
            self.value.update(1.0)
        super()._load(state)


class OptimizerStateHandler(StateDictHandler):
    """For an optimizer and amp's loss scales. amp's master weights are part of the optimizer's own state."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)

    def restore(self) -> None:
        self._abandon_step()
        super().restore()

    def sync(self) -> None:
        if (shards := shards_of(self.value)) is not None:
            shards.restored_version = broadcast_object(shards.restored_version)  # rank 0's commit counts for all
        broadcast_optimizer_state(self.value, root_rank=0)
        if shards is not None and shards.restored_version is not None:
            shards.partition()
        self._abandon_step()
        self._load_scales(broadcast_object(self._scales()))

    def _read(self) -> Any:
        if (shards := shards_of(self.value)) is None or shards.is_whole():
            return self.value.state_dict(), self._scales(), None
        return shards.settings(), self._scales(), shards.save_commit()

    def _sharded_states(self) -> list[ShardedState]:
        return [shards] if (shards := shards_of(self.value)) is not None else []

    def _load(self, state: Any) -> None:
        saved, scales, version = state
        if version is None or (shards := shards_of(self.value)) is None:
            load_exactly(self.value, saved)
        else:
            shards.load_settings(saved)
            shards.restored_version = version
        self._load_scales(scales)

    def _scalers(self) -> list[Any]:
        return precision.scalers if (precision := precision_of(self.value)) else []

    def _scales(self) -> list[tuple[float, int]]:
        return [(scaler.scale, scaler.unskipped) for scaler in self._scalers()]

    def _load_scales(self, scales: list[tuple[float, int]]) -> None:
        for scaler, (scale, unskipped) in zip(self._scalers(), scales, strict=False):
            scaler.scale, scaler.unskipped, scaler.overflowed = scale, unskipped, False

    def _abandon_step(self) -> None:
        optimizer = self.value
        if isinstance(optimizer, _DistributedOptimizer):
            optimizer._stepper.abandon(optimizer)
        if precision := precision_of(optimizer):
            precision.abandon_step(optimizer)
        for name in ("grad_scale", "found_inf"):  # GradScaler leaves these on a fused optimizer if its step raises
            vars(optimizer).pop(name, None)
        drop_placeholders(optimizer)
        for parameter in parameters_of(optimizer):
            parameter.grad = None

    def _is_between_steps(self) -> bool:
        return not (isinstance(self.value, _DistributedOptimizer) and self.value._stepper.is_accumulating())


class CollectionHandler(StateHandler):
    """For a list, tuple or dict of objects that all have handlers."""

    def __init__(self, value: Any, members: list[StateHandler]) -> None:
        super().__init__(value)
        self.members = members

    def save(self) -> None:
        for member in self.members:
            member.save()

    def restore(self) -> None:
        for member in self.members:
            member.restore()

    def sync(self) -> None:
        for member in self.members:
            member.sync()

    def _is_between_steps(self) -> bool:
        return are_between_steps(self.members)

    def _sharded_states(self) -> list[ShardedState]:
        return sharded_states(self.members)


def sharded_states(handlers: Any) -> list[ShardedState]:
    return [shards for each in handlers if isinstance(each, StateHandler) for shards in each._sharded_states()]


def are_between_steps(handlers: Any) -> bool:
    return all(each._is_between_steps() for each in handlers if isinstance(each, StateHandler))
