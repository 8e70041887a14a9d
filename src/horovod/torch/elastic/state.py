"""The state of a PyTorch training job, and the choice of a handler for each of its parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from horovod._core import rank
from horovod._elastic import ObjectState, PerRank, State
from horovod._errors import ArgumentError
from horovod.torch.elastic import _handlers
from horovod.torch.elastic._dtensors import is_dtensor
from horovod.torch.elastic._handlers import ModelStateHandler, OptimizerStateHandler, SamplerStateHandler, StateHandler
from horovod.torch.elastic._late_objects import ContentsWithLateObjects
from horovod.torch.elastic._per_rank import PerRankHandler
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

    _contents: ContentsWithLateObjects

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(broadcast_object, rank, model=model, optimizer=optimizer, **kwargs)

    def _make_contents(self, values: dict[str, Any]) -> ContentsWithLateObjects:
        return ContentsWithLateObjects(self, values, _handler_for)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_committer" in vars(self):
            self._contents.note_assignment(name, value)
            if name in self._contents.handlers:
                self._replace_object(name, value)
        super().__setattr__(name, value)

    def _replace_object(self, name: str, value: Any) -> None:
        handler = self._contents.handlers[name]
        # A DDP around the same module changes no key, since a new worker or a resumed job has yet to make its own.
        if value is handler.value or (isinstance(value, DistributedDataParallel) and value.module is handler.value):
            return
        is_collection = isinstance(handler, _handlers.CollectionHandler)
        replacement = _handler_for(value) if is_collection else handler
        has_lost_state_dict = _handlers.has_state_dict(handler.value) and not hasattr(value, "state_dict")
        if replacement is None or (has_lost_state_dict and not _handlers.has_own_save(handler)):
            raise ArgumentError(
                f"state.{name} is saved through state_dict(), which a {type(value).__name__} lacks. Assign another "
                f"{type(handler.value).__name__} like the one that the state was made with."
            )
        self._committer.before_saving()
        if is_collection:
            self._contents.handlers[name] = replacement
        else:
            handler.set_value(value)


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
        return PerRankHandler(value.value) if PerRankHandler.fits(value.value) else None
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    # These come after the registry, so that a handler appended to it is not shadowed.
    if isinstance(value, torch.amp.GradScaler):
        return _handlers.ScalerHandler(value)
    if isinstance(value, torch.nn.Parameter) or is_dtensor(value):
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
