"""The state of a PyTorch training job, and the choice of a handler for each of its parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from horovod._core import rank
from horovod._elastic import ObjectState, PerRank, State
from horovod._errors import ArgumentError
from horovod.torch._in_place import optimizers_inside
from horovod.torch.elastic import _handlers
from horovod.torch.elastic._contents import TorchContents
from horovod.torch.elastic._dtensors import is_dtensor
from horovod.torch.elastic._handlers import ModelStateHandler, OptimizerStateHandler, SamplerStateHandler, StateHandler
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

    _contents: TorchContents

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(broadcast_object, rank, model=model, optimizer=optimizer, **kwargs)

    def _make_contents(self, values: dict[str, Any]) -> TorchContents:
        handlers = {name: handler for name, value in values.items() if (handler := _handler_for(value)) is not None}
        return TorchContents(self, values, handlers, _handler_for)

    def __setattr__(self, name: str, value: Any) -> None:
        handler = self._contents.handlers.get(name) if "_contents" in vars(self) else None
        # A DDP around the same module changes no key, since a new worker or a resumed job has yet to make its own.
        is_wrapper = isinstance(value, DistributedDataParallel) and handler and value.module is handler.value
        if handler is not None and name in self._contents.late_names and _handler_for(value) is None:
            self._contents.remove_handler(name)
        elif handler is not None and value is not handler.value and not is_wrapper:
            self._committer.before_saving()
            if not isinstance(handler, _handlers.CollectionHandler):
                handler.set_value(value)
            elif (replacement := _handler_for(value)) is not None:
                self._contents.handlers[name] = replacement
            else:
                raise ArgumentError(f"state.{name} holds objects that have a state_dict(), and {value!r} does not.")
        elif "_contents" in vars(self) and self._contents.is_plain(name):
            self._take_late_object(name, value)
        super().__setattr__(name, value)

    def _take_late_object(self, name: str, value: Any) -> None:
        """A plain value is replaced by copies, which would part an object from the loader or optimizer that uses it."""
        if not self._committer.is_running:
            is_first = getattr(self, name) is None and not self._committer.has_synced
            if is_first and not isinstance(value, PerRank) and (handler := _handler_for(value)) is not None:
                self._contents.add_handler(name, handler)
            return
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        optimizers = optimizers_inside(list(filter(_handlers.has_state_dict, members)))
        if optimizers and self._contents.is_trained_in_place_by(optimizers):
            raise ArgumentError(
                f"state.{name} gets its first {type(value).__name__} inside hvd.elastic.run, where a new worker or a "
                "resumed job has none to load into. Make it before that function, and give it to the state there."
            )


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
