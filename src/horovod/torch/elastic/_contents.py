"""The contents of a TorchState: plain values, and objects that a handler changes in place."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from horovod._core import ProcessSet
from horovod._elastic import State, ValueContents
from horovod._elastic.checkpoints import SettingsGroup, transaction
from horovod._errors import ArgumentError
from horovod.torch.elastic import _exports, _handlers, _process_sets, _replicas, _settings
from horovod.torch.elastic._handlers import SamplerStateHandler, StateHandler
from horovod.torch.elastic._snapshots import DetachedCopies, on_gpus_of, snapshot
from horovod.torch.functions import broadcast_object
from horovod.torch.optimizer import checks_before_wrapping


class TorchContents(ValueContents):
    def __init__(self, state: State, values: dict[str, Any], handlers: dict[str, StateHandler]) -> None:
        super().__init__(state, {name: values[name] for name in values if name not in handlers}, broadcast_object)
        self._assign({name: handler.value for name, handler in handlers.items()})
        self.handlers = handlers

    def save(self) -> None:
        with transaction():
            super().save()
            _handlers.save_all(self.handlers.values())

    def restore(self) -> None:
        for handler in self.handlers.values():
            handler.restore()
        super().restore()

    def broadcast(self) -> None:
        _process_sets.refuse_on_every_rank(self.handlers)
        _synced_contents[id(self)] = self
        for handler in self.handlers.values():
            handler.sync()
        super().broadcast()

    def names(self) -> list[str]:
        return [*super().names(), *self.handlers]

    def export(self) -> dict[str, Any]:
        return super().export() | {name: _exports.present_value(handler) for name, handler in self.handlers.items()}

    def part_of_commit(self, is_first_rank: bool, with_copies: bool = False) -> dict[str, Any]:
        handlers = self.handlers.items()
        handled = {name: _exports.committed_value(handler, is_first_rank, with_copies) for name, handler in handlers}
        return super().part_of_commit(is_first_rank, with_copies) | handled

    def _merged(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        saved = {name: handler for name, handler in self.handlers.items() if name in parts[0]}
        merged = {
            name: _exports.merged_value(handler, [part[name] for part in parts]) for name, handler in saved.items()
        }
        return parts[0] | merged

    def load(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        for name, handler in self.handlers.items():
            if name in values:
                _exports.load_value(handler, values[name], is_own_only)
        plain = {
            name: on_gpus_of(getattr(self.state, name, None), values[name]) for name in values.keys() - self.handlers
        }
        super().load(plain, is_own_only)

    def replica_of_commit(self, is_first_rank: bool) -> dict[str, Any]:
        return _replicas.committed_replica(self.handlers, is_first_rank)

    def resume_replica(self, replica: dict[str, Any], is_shared: bool = False) -> None:
        _replicas.load_replica(self.handlers, replica, is_shared)

    def ranks_in_commit(self) -> list[int] | None:
        return _exports.ranks_in_shards(self.handlers)

    def weights(self, values: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        return _replicas.weights_of(self.handlers, values)

    def settings_groups(self) -> list[SettingsGroup]:
        return [*_settings.settings_groups(self.handlers), *super().settings_groups()]

    def _own_handlers(self) -> dict[str, _handlers.PerRankHandler]:
        return {
            name: handler for name, handler in self.handlers.items() if isinstance(handler, _handlers.PerRankHandler)
        }

    def names_kept_by_rank(self) -> list[str]:
        return [*super().names_kept_by_rank(), *self._own_handlers()]

    def _own_values(self) -> dict[str, Any]:
        return super()._own_values() | {
            name: snapshot(handler._read()) for name, handler in self._own_handlers().items()
        }

    def _load_own_values(self, values: dict[str, Any]) -> None:
        super()._load_own_values(values)
        for name, handler in self._own_handlers().items():
            _exports.load_value(handler, values[name])

    def values_to_compare(self) -> dict[str, Any]:
        kinds = _handlers.StateDictHandler, SamplerStateHandler, _handlers.ScalerHandler
        handled = {name: handler for name, handler in self.handlers.items() if type(handler) in kinds}
        return super().values_to_compare() | {name: snapshot(_exports.present_value(handled[name])) for name in handled}

    def _copy(self, values: dict[str, Any]) -> dict[str, Any]:
        with DetachedCopies():
            return super()._copy(values)

    def prepare_commit(self) -> None:
        for shards in _handlers.sharded_states(self.handlers.values()):
            shards.replicate()
        super().prepare_commit()

    def prepare_reset(self) -> None:
        """Any number of workers may be about to leave, and the state may be newer than the last commit."""
        for shards in _handlers.sharded_states(self.handlers.values()):
            shards.consolidate(everywhere=True)

    def is_between_steps(self) -> bool:
        return _handlers.are_between_steps(self.handlers.values())


_synced_contents: weakref.WeakValueDictionary[int, TorchContents] = weakref.WeakValueDictionary()  # by id()


def _check_running_states(optimizer: torch.optim.Optimizer, process_set: ProcessSet) -> None:
    """An optimizer that is wrapped under hvd.elastic.run was not there for the sync to check."""
    for contents in list(_synced_contents.values()):
        if contents.state is None or not contents.state._committer.is_running:
            continue
        if problem := _process_sets.find_problem(contents.handlers, optimizer, process_set):
            raise ArgumentError(problem)


checks_before_wrapping.append(_check_running_states)
