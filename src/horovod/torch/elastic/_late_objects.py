"""Objects that a script assigns to a TorchState after making it, as in `TorchState()` and then `state.model = model`.

A plain value is restored and synced by replacing it with a copy, which would part a model from its optimizer, or a
sampler from its loader. So a name that held None gets a handler with its first object, if that comes before the first
sync. Later it stays a plain value, since a new worker or a resumed job would have no object to load into.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from horovod._elastic import PerRank, State
from horovod._errors import ArgumentError
from horovod.torch._in_place import optimizers_inside
from horovod.torch._optimizer import parameters_of
from horovod.torch.elastic import _exports
from horovod.torch.elastic._contents import TorchContents
from horovod.torch.elastic._dtensors import dtensors_in
from horovod.torch.elastic._handlers import StateHandler, has_state_dict
from horovod.torch.functions import allgather_object


class ContentsWithLateObjects(TorchContents):
    def __init__(self, state: State, values: dict[str, Any], handler_for: Callable[[Any], StateHandler | None]) -> None:
        handlers = {name: handler for name, value in values.items() if (handler := handler_for(value)) is not None}
        super().__init__(state, values, handlers)
        self._handler_for = handler_for
        self._late_names: set[str] = set()

    def note_assignment(self, name: str, value: Any) -> None:
        """Call this before the attribute changes. It may give the name a handler, or take that away again."""
        if self._is_assigning:
            return
        committer = self.state._committer
        if name in self._late_names:
            if self._handler_for(value) is None:
                self._make_plain(name)
        elif name in self._saved and name not in self._per_rank:
            if committer.is_running:
                self._refuse_optimizer(name, value)
            elif getattr(self.state, name) is None and not committer.has_synced and not isinstance(value, PerRank):
                self._add_handler(name, value)

    def _assign(self, values: dict[str, Any]) -> None:
        self._is_assigning = True  # A restore or a sync is assigning, and not the script.
        try:
            super()._assign(values)
        finally:
            self._is_assigning = False

    def _add_handler(self, name: str, value: Any) -> None:
        if (handler := self._handler_for(value)) is None:
            return
        del self._saved[name]
        self._containers.pop(name, None)
        self.handlers[name] = handler
        self._late_names.add(name)
        self._follow_steps()

    def _make_plain(self, name: str) -> None:
        self._late_names.remove(name)
        self._saved |= self._copy({name: self.handlers.pop(name).value})

    def _refuse_optimizer(self, name: str, value: Any) -> None:
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        optimizers = optimizers_inside(list(filter(has_state_dict, members)))
        trained = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
        if not trained:
            return
        held = (kept.parameters() if isinstance(kept, torch.nn.Module) else [kept] for kept in self._objects())
        if not trained.isdisjoint(map(id, itertools.chain(*held))):
            raise ArgumentError(
                f"state.{name} gets its first {type(value).__name__} inside hvd.elastic.run, where a new worker or a "
                "resumed job has none to load into. Make it before that function, and give it to the state there."
            )

    def broadcast(self) -> None:
        # An object that only some ranks have assigned is sent whole, as any plain value is.
        for name in self._late_names - set.intersection(*allgather_object(self._late_names, "elastic.late_names")):
            self._make_plain(name)
        super().broadcast()

    def resume_shared(self, parts: list[dict[str, Any]]) -> list[str]:
        first = self._without_copied_objects(parts[0])
        late = {name: first[name] for name in self._late_names & first.keys()}  # Only rank 0 stored a plain value.
        return super().resume_shared([first, *(late | part for part in parts[1:])])

    def load(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        super().load(self._without_copied_objects(values), is_own_only)

    def weights(self, values: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        return super().weights(None if values is None else self._without_copied_objects(values))

    def _without_copied_objects(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Format 1 holds a copy of an object that was assigned late. Give what its handler would have stored."""
        late = {name: values[name] for name in self._late_names & values.keys() if not dtensors_in(values[name])}
        handlers = {name: self._handler_for(value) for name, value in late.items()}
        return {**values, **{name: _exports.present_value(handler) for name, handler in handlers.items() if handler}}
