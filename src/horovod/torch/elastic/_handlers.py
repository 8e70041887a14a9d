"""How each kind of object is saved, restored and synced in place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from horovod._core import rank
from horovod._elastic.checkpoints import on_success
from horovod._torch_private import buffers_outside_state_dict
from horovod.torch._compressors import ErrorFeedback
from horovod.torch._in_place import write_in_place
from horovod.torch._optimizer import (
    LocalSgdStepper,
    complete_state_dict,
    drop_placeholders,
    inner_optimizers,
    load_exactly,
    parameters_of,
    precision_of,
)
from horovod.torch._sharding import shards_of
from horovod.torch.elastic._dtensors import dtensors_in, is_dtensor, sync_replicas, with_dtensors_of, without_dtensors
from horovod.torch.elastic._snapshots import snapshot
from horovod.torch.functions import allgather_object, broadcast_object, broadcast_optimizer_state, broadcast_parameters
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


class StateDictHandler(StateHandler):
    """For anything with state_dict() and load_state_dict(), such as a scheduler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._keep(snapshot(self._read()))

    def save(self) -> None:
        saved = snapshot(self._read(), self._saved)
        on_success(lambda: self._keep(saved))

    def _keep(self, saved: Any) -> None:
        self._saved = saved
        self.is_sharded = self._has_dtensors(saved)  # See [Note: DTensors in a state].

    def _has_dtensors(self, saved: Any) -> bool:
        return bool(dtensors_in(saved))

    def restore(self) -> None:
        self._load(snapshot(self._saved))  # a load may keep the tensors that it is given

    def sync(self) -> None:
        if shards := dtensors_in(state := self._read()):
            sync_replicas(shards, f"A {type(self.value).__name__}")
            rest = broadcast_object(snapshot(without_dtensors(state)) if rank() == 0 else None)
            self._load(with_dtensors_of(state, rest))
            return
        # Rank 0 loads as well, so that any side effect is the same everywhere.
        self._load(broadcast_object(snapshot(state) if rank() == 0 else None))

    def _read(self) -> Any:
        return self.value.state_dict()

    def _load(self, state: Any) -> None:
        self.value.load_state_dict(write_in_place(self._read(), state))


class SamplerStateHandler(StateDictHandler):
    """For an ElasticSampler. Loading its state divides the rest of the epoch among the current ranks."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler)


class ModelStateHandler(StateDictHandler):
    """For a module's state_dict(), and for the buffers that it leaves out."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._saved_buffers = snapshot(read_buffers(self.value))

    def save(self) -> None:
        super().save()
        buffers = snapshot(read_buffers(self.value), self._saved_buffers)
        on_success(lambda: setattr(self, "_saved_buffers", buffers))

    def restore(self) -> None:
        super().restore()
        load_buffers(self.value, self._saved_buffers)

    def sync(self) -> None:
        state, buffers = self._read(), read_buffers(self.value)
        sync_replicas(dtensors_in(state), "The model")
        unlike = _unlike_on_any_rank({**state, **buffers})
        parameters = {name for name, _ in self.value.named_parameters(remove_duplicate=False)}
        # A module's own load may resize a buffer, so one whose shape differs between ranks travels as an object.
        resized = unlike - parameters
        dense = {name: value for name, value in state.items() if _has_fixed_shape(name, value) and name not in resized}
        broadcast_parameters(dense, root_rank=0)
        rest = {name: value for name, value in state.items() if name not in dense and not is_dtensor(value)}
        state.update(broadcast_object(rest))
        if rank() != 0:  # state_dict() may have given copies
            self._load(state)
        # Outside the state_dict(), such a buffer is a cache that this rank has sized for itself.
        alike = {name: value for name, value in buffers.items() if _has_fixed_shape(name, value) and name not in unlike}
        received = snapshot(alike)
        broadcast_parameters(received, root_rank=0)
        load_buffers(self.value, received if rank() != 0 else {})


def read_buffers(model: Any) -> dict[str, Any]:
    buffers = buffers_outside_state_dict(model) if isinstance(model, torch.nn.Module) else {}
    return {
        name: None if buffer is None else buffer.detach() for name, buffer in buffers.items() if not is_dtensor(buffer)
    }


def load_buffers(model: Any, saved: dict[str, Any]) -> None:
    for name, present in read_buffers(model).items():
        if name not in saved:
            continue
        written = write_in_place(present, snapshot(saved[name]), with_tensors=True)
        if written is present:
            continue
        neighbour = present if present is not None else next(model.parameters(), None)
        if written is not None and neighbour is not None:
            written = written.to(neighbour.device)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, written)


def _unlike_on_any_rank(entries: dict[str, Any]) -> set[str]:
    """A collective. It returns the names that some rank lacks, or holds in another form than rank 0."""
    own = {name: (value.shape, value.dtype) for name, value in entries.items() if _has_fixed_shape(name, value)}
    roots = broadcast_object(own)
    unlike = {name for name in own.keys() | roots.keys() if own.get(name) != roots.get(name)}
    return set[str]().union(*allgather_object(unlike, "elastic.unlike"))


def _has_fixed_shape(name: str, value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized
    return is_dense and not is_dtensor(value) and not name.endswith("_extra_state")


class ParameterHandler(StateDictHandler):
    """For a parameter outside a module. It is updated in place, because an optimizer may refer to it."""

    def sync(self) -> None:
        if is_dtensor(self.value):
            sync_replicas([self.value], "The state")
        else:
            broadcast_parameters([self._read()], root_rank=0)

    def _read(self) -> torch.Tensor:
        return self.value.detach()

    def _load(self, state: torch.Tensor) -> None:
        self._read().copy_(state)


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


class ScalerHandler(StateDictHandler):
    def _load(self, state: Any) -> None:
        # Only update() makes a GradScaler forget a half-done step. It asserts that the scaler has been used.
        with contextlib.suppress(AssertionError):
            self.value.update(1.0)
        super()._load(state)


class OptimizerStateHandler(StateDictHandler):
    """For an optimizer, amp's loss scales and a compressor's remainders. amp's master weights are the optimizer's."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        self._saved_remainders = snapshot(self._read_remainders())

    def save(self) -> None:
        super().save()
        remainders = snapshot(self._read_remainders(), self._saved_remainders)
        on_success(lambda: setattr(self, "_saved_remainders", remainders))

    def _compressor(self) -> ErrorFeedback | None:
        compression = self.value._stepper.options.compression if isinstance(self.value, _DistributedOptimizer) else None
        return compression if isinstance(compression, ErrorFeedback) else None

    def _read_remainders(self) -> tuple[str, Any] | None:
        compressor = self._compressor()
        return None if compressor is None else (repr(compressor), compressor.state_dict())

    def _load_remainders(self, saved: tuple[str, Any] | None) -> None:
        """A job may be resumed with another compressor, which then starts with none."""
        compressor = self._compressor()
        if compressor is not None and saved is not None and saved[0] == repr(compressor):
            compressor.load_state_dict(saved[1])

    def _has_dtensors(self, saved: Any) -> bool:
        return bool(dtensors_in(parameters_of(self.value)))  # Before its first step, it has no state.

    def _keep(self, saved: Any) -> None:
        super()._keep(saved)
        stepper = vars(self.value).get("_stepper")
        self._saved_steps = stepper.steps_in_period if isinstance(stepper, LocalSgdStepper) else 0
        if saved[2] is not None and (shards := shards_of(self.value)) is not None:
            shards.commits.confirm(saved[2])  # The rest is saved too, so the commit before is no longer needed.

    def restore(self) -> None:
        abandon_step(self.value)
        super().restore()
        self._load_remainders(self._saved_remainders)

    def sync(self) -> None:
        if self._has_dtensors(None):
            super().sync()
            abandon_step(self.value)
            return
        self._load_remainders(self._read_remainders())  # A compressor drops at a reset what was not loaded.
        if (shards := shards_of(self.value)) is not None:
            shards.restored_version = broadcast_object(shards.restored_version)  # rank 0's commit counts for all
            shards.is_newly_loaded = False
        broadcast_optimizer_state(self.value, root_rank=0)
        if shards is not None and shards.restored_version is not None:
            shards.partition()
        abandon_step(self.value)
        self._load_scales(broadcast_object(self._scales()))

    def _read(self) -> Any:
        if (shards := shards_of(self.value)) is None or shards.is_whole():
            return complete_state_dict(self.value), self._scales(), None
        return shards.settings(), self._scales(), shards.save_commit()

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


def abandon_step(optimizer: torch.optim.Optimizer) -> None:
    for holder in (optimizer, *inner_optimizers(optimizer)):
        if isinstance(holder, _DistributedOptimizer):
            holder._stepper.abandon(holder)
    if precision := precision_of(optimizer):
        precision.abandon_step(optimizer)
    for name in ("grad_scale", "found_inf"):  # GradScaler leaves these on a fused optimizer if its step raises
        vars(optimizer).pop(name, None)
    drop_placeholders(optimizer)
    for parameter in parameters_of(optimizer):
        parameter.grad = None


class CollectionHandler(StateHandler):
    """For a list, tuple or dict of objects that all have handlers. The state saves, restores and syncs its leaves()."""

    def __init__(self, value: Any, members: list[StateHandler]) -> None:
        super().__init__(value)
        self.members = members

    def has_changed_length(self) -> bool:
        inner = [member for member in self.members if isinstance(member, CollectionHandler)]
        return len(self.value) != len(self.members) or any(member.has_changed_length() for member in inner)


def leaves(handlers: Iterable[Any]) -> Iterator[Any]:
    """Yield the handlers, with each collection's members in its place."""
    for handler in handlers:
        yield from leaves(handler.members) if isinstance(handler, CollectionHandler) else [handler]


def has_own_save(handler: Any) -> bool:
    known = StateDictHandler.save, ModelStateHandler.save, OptimizerStateHandler.save
    return not isinstance(handler, CollectionHandler) and type(handler).save not in known
