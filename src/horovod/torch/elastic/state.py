"""The state of a PyTorch training job, and the choice of a handler for each of its parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from horovod._core import rank
from horovod._errors import ArgumentError
from horovod.common.elastic import ObjectState, PerRank, State
from horovod.torch.elastic import _exports, _handlers
from horovod.torch.elastic._handlers import ModelStateHandler, OptimizerStateHandler, SamplerStateHandler, StateHandler
from horovod.torch.elastic._snapshots import DetachedCopies, snapshot
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.functions import broadcast_object

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


class TorchState(ObjectState):
    """The training state that all ranks share. Each keyword argument becomes an attribute.

    Models, optimizers, samplers, parameters, and whatever else has a state_dict() or a registered handler are
    changed in place, as are the lists, dicts and sets that it was made with. Other values are replaced with copies,
    so reach them through the state.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        self._refuse_taken_names(values)
        handlers = {name: handler for name, value in values.items() if (handler := _handler_for(value)) is not None}
        super().__init__(broadcast_object, rank, **{name: values[name] for name in values if name not in handlers})
        self._assign({name: handler.value for name, handler in handlers.items()})
        self._handlers = handlers

    def save(self) -> None:
        super().save()  # This goes first, so that the last commit stays intact if a plain value cannot be copied.
        for handler in self._handlers.values():
            handler.save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def __setattr__(self, name: str, value: Any) -> None:
        handler = vars(self).get("_handlers", {}).get(name)
        if handler is not None and value is not handler.value:
            self._before_saving()
            if not isinstance(handler, _handlers.CollectionHandler):
                handler.set_value(value)
            elif (replacement := _handler_for(value)) is not None:
                self._handlers[name] = replacement
            else:
                raise ArgumentError(f"state.{name} holds objects that have a state_dict(), and {value!r} does not.")
        super().__setattr__(name, value)

    def _broadcast(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super()._broadcast()

    def _exported_names(self) -> list[str]:
        return [*super()._exported_names(), *self._handlers]

    def _exported(self) -> dict[str, Any]:
        return super()._exported() | {name: _exports.present_value(each) for name, each in self._handlers.items()}

    def _exported_commit(self, is_first_rank: bool) -> dict[str, Any]:
        handled = {name: _exports.committed_value(each, is_first_rank) for name, each in self._handlers.items()}
        return super()._exported_commit(is_first_rank) | handled

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        handlers = self._handlers.items()
        return parts[0] | {name: _exports.merged_value(each, [part[name] for part in parts]) for name, each in handlers}

    def _import(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        for name, handler in self._handlers.items():
            _exports.load_value(handler, values[name], is_own_only)
        super()._import(values, is_own_only)

    def _own_handlers(self) -> dict[str, _handlers.PerRankHandler]:
        return {name: each for name, each in self._handlers.items() if isinstance(each, _handlers.PerRankHandler)}

    def _names_kept_by_rank(self) -> list[str]:
        return [*super()._names_kept_by_rank(), *self._own_handlers()]

    def _own_values(self) -> dict[str, Any]:
        return super()._own_values() | {name: snapshot(each._read()) for name, each in self._own_handlers().items()}

    def _load_own_values(self, values: dict[str, Any]) -> None:
        super()._load_own_values(values)
        for name, handler in self._own_handlers().items():
            _exports.load_value(handler, values[name])

    def _values_to_compare(self) -> dict[str, Any]:
        kinds = _handlers.StateDictHandler, SamplerStateHandler, _handlers.ScalerHandler
        handled = {name: each for name, each in self._handlers.items() if type(each) in kinds}
        return super()._values_to_compare() | {
            name: snapshot(_exports.present_value(handled[name])) for name in handled
        }

    def _copy(self, values: dict[str, Any]) -> dict[str, Any]:
        with DetachedCopies():
            return super()._copy(values)

    def _prepare_commit(self) -> None:
        for shards in _handlers.sharded_states(self._handlers.values()):
            shards.replicate()
        super()._prepare_commit()

    def _prepare_reset(self) -> None:
        """Any number of workers may be about to leave, and the state may be newer than the last commit."""
        for shards in _handlers.sharded_states(self._handlers.values()):
            shards.consolidate(everywhere=True)

    def _is_between_steps(self) -> bool:
        return _handlers.are_between_steps(self._handlers.values())


_Registry = list[tuple[Any, Callable[[Any], StateHandler]]]
_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler's class. The first that fits a value is used."""
    return _registry


def set_handler_registry(registry: _Registry) -> None:
    """Replace the registry, for the states that are made from now on."""
    global _registry
    if not isinstance(registry, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 and callable(pair[1]) for pair in registry
    ):
        raise ArgumentError(f"set_handler_registry needs a list of (type, handler class) pairs, not {registry!r}.")
    _registry = registry


def _handler_for(value: Any) -> StateHandler | None:
    if isinstance(value, PerRank):
        return _handlers.PerRankHandler(value.value) if _handlers.PerRankHandler.fits(value.value) else None
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    # These come after the registry, so that a handler appended to it is not shadowed.
    if isinstance(value, torch.amp.GradScaler):
        return _handlers.ScalerHandler(value)
    if isinstance(value, torch.nn.Parameter):
        return _handlers.ParameterHandler(value)
    if _handlers.has_state_dict(value) and not isinstance(value, State):
        return _handlers.StateDictHandler(value)
    if isinstance(value, list | tuple | dict) and value:
        members = []
        for item in value.values() if isinstance(value, dict) else value:
            if (member := _handler_for(item)) is None:
                return None
            members.append(member)
        return _handlers.CollectionHandler(value, members)
    return None
