"""The contents of a TorchState: plain values, and objects that a handler changes in place."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from horovod._core import ProcessSet, elastic, session
from horovod._elastic import State, ValueContents
from horovod._elastic.checkpoints import SettingsGroup, on_success, transaction
from horovod._errors import ArgumentError
from horovod.torch._optimizer import LocalSgdStepper, has_local_state, unused_gradients
from horovod.torch._sharding import ShardedState, shards_of
from horovod.torch.elastic import _exports, _handlers, _process_sets, _settings, _steps
from horovod.torch.elastic._dtensors import dtensors_in, is_dtensor, local_values
from horovod.torch.elastic._handlers import ModelStateHandler, OptimizerStateHandler, ParameterHandler
from horovod.torch.elastic._per_rank import PerRankHandler
from horovod.torch.elastic._snapshots import DetachedCopies, on_gpus_of, snapshot
from horovod.torch.functions import broadcast_object
from horovod.torch.optimizer import checks_before_wrapping


class TorchContents(ValueContents):
    def __init__(self, state: State, values: dict[str, Any], handlers: dict[str, _handlers.StateHandler]) -> None:
        super().__init__(state, {name: values[name] for name in values if name not in handlers}, broadcast_object)
        self._assign({name: handler.value for name, handler in handlers.items()})
        self.handlers = handlers
        self._follow_steps()

    def _leaves(self, *kinds: type) -> list[Any]:
        """Return the handlers of single objects, those inside collections too. `kinds` selects among them."""
        return [leaf for leaf in _handlers.leaves(self.handlers.values()) if not kinds or isinstance(leaf, kinds)]

    def save(self) -> None:
        for name, handler in self.handlers.items():
            if isinstance(handler, _handlers.CollectionHandler) and handler.has_changed_length():
                raise ArgumentError(
                    f"state.{name} has gained or lost members, which a restore or a resume would miss. Give the state "
                    "all of them at the start, or begin with an empty list, which is then copied whole."
                )
        with transaction():
            super().save()
            for handler in self._leaves():
                if _handlers.has_own_save(handler):  # It overwrites its last commit as it saves, so it runs at the end.
                    on_success(handler.save)
                else:
                    handler.save()

    def restore(self) -> None:
        for handler in self._leaves():
            handler.restore()
        super().restore()

    def broadcast(self) -> None:
        _process_sets.refuse_on_every_rank(self.handlers)
        self._check_dtensors()
        _synced_contents[id(self)] = self
        for handler in self._leaves():
            handler.sync()
        super().broadcast()

    def _check_dtensors(self) -> None:
        for name, value in self._shared_values().items():
            if dtensors_in(value):
                raise ArgumentError(
                    f"state.{name} mixes DTensors with other values, so a sync would copy rank 0's shards over the "
                    "others'. Give the DTensors a name of their own when you make the state."
                )
        if self.is_sharded() and elastic.is_elastic() and session.current().settings.checkpoint_dir is None:
            raise ArgumentError(
                "The state has DTensors, as of FSDP2, so a lost worker takes its shards with it. Pass --checkpoint-dir "
                "and --max-restarts, so that the job can start again from a checkpoint."
            )

    def is_sharded(self) -> bool:
        return any(map(_exports.is_sharded, self._leaves()))

    def check_reset(self, loss: str | None) -> None:
        if self.is_sharded():
            cause = loss or "its hosts have changed"
            raise RuntimeError(
                f"The job must start again from its last checkpoint, as --max-restarts does, since {cause}. "
                "A state that has DTensors cannot move to other ranks in memory."
            )

    def resume_shards(self, parts: list[dict[str, Any]]) -> None:
        for name, handler in self.handlers.items():
            if name in parts[0] and any(map(_exports.is_sharded, _handlers.leaves([handler]))):
                _exports.load_value(handler, _exports.merged_value(handler, [part[name] for part in parts]))

    def names(self) -> list[str]:
        return [*super().names(), *self.handlers]

    def export(self) -> dict[str, Any]:
        return super().export() | {name: _exports.present_value(handler) for name, handler in self.handlers.items()}

    def part_of_commit(self, is_first_rank: bool, with_copies: bool = False) -> dict[str, Any]:
        handlers = self.handlers.items()
        handled = {name: _exports.committed_value(handler, is_first_rank, with_copies) for name, handler in handlers}
        return super().part_of_commit(is_first_rank, with_copies) | handled

    def resume_shared(self, parts: list[dict[str, Any]]) -> list[str]:
        """None stands for an object that the script left out, as it does for the default `model` and `optimizer`."""
        for name, value in self._shared_values().items():
            if value is None and _exports.is_of_optimizer(parts[0].get(name)):
                raise ArgumentError(f"The checkpoint has an optimizer in state.{name}, and the state does not.")
        added = [name for name in self.handlers if name in parts[0] and parts[0][name] is None]
        return super().resume_shared([{name: part[name] for name in part if name not in added} for part in parts])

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
        """Buffers follow each rank's own rows, and so does the optimizer's state under local SGD and Adasum.

        Under local SGD the weights do too, between two averages. A job has the bits of one that never stopped only if
        each rank gets these back.
        """
        handlers = _flattened(self.handlers)
        shared = [(name, handler) for name, handler, _ in handlers if not isinstance(handler, PerRankHandler)]
        optimizers = [handler.value for _, handler in shared if isinstance(handler, OptimizerStateHandler)]
        has_own_weights = any(isinstance(vars(each).get("_stepper"), LocalSgdStepper) for each in optimizers)
        replica: dict[str, Any] = {}
        for name, handler in shared:
            if isinstance(handler, ModelStateHandler):
                parameters = {key for key, _ in handler.value.named_parameters(remove_duplicate=False)}
                whole = {key: item for key, item in handler._saved.items() if not is_dtensor(item)}
                own = {key: item for key, item in whole.items() if has_own_weights or key not in parameters}
                replica[name] = {"state": {} if is_first_rank else own, "buffers": handler._saved_buffers}
            elif isinstance(handler, OptimizerStateHandler) and has_local_state(handler.value):
                replica[name] = {"state": None if is_first_rank else handler._saved[0], "steps": handler._saved_steps}
            elif isinstance(handler, OptimizerStateHandler) and handler._saved_remainders:
                replica[name] = {"remainders": handler._saved_remainders}
            elif isinstance(handler, ParameterHandler) and has_own_weights and not is_first_rank:
                replica[name] = handler._saved
        return replica

    def resume_replica(self, replica: dict[str, Any], is_shared: bool = False) -> None:
        """`is_shared` takes only what a sync then sends to all ranks: the buffers that are in no state_dict()."""
        if removed := sorted(replica.keys() & self._shared_values().keys()):
            raise ArgumentError(f"The checkpoint has a model in state.{removed[0]}, and the state does not.")
        for name, handler, _ in _flattened(self.handlers):
            saved = replica.get(name)
            if saved is None:
                continue
            if isinstance(handler, ModelStateHandler):
                if saved["state"]:
                    state = handler._read()
                    state.update(snapshot(saved["state"]))
                    handler._load(state)
                _handlers.load_buffers(handler.value, saved["buffers"])
            elif is_shared:
                continue
            elif isinstance(handler, OptimizerStateHandler) and "remainders" in saved:
                handler._load_remainders(saved["remainders"])
            elif isinstance(handler, OptimizerStateHandler) and has_local_state(handler.value):
                if saved["state"] is not None:
                    # The options have come from rank 0, and may be newer than the checkpoint's.
                    options = {"param_groups": handler.value.state_dict()["param_groups"]}
                    handler._load(snapshot((saved["state"] | options, handler._scales(), None)))
                if isinstance(handler.value._stepper, LocalSgdStepper):
                    handler.value._stepper.resume_period(saved["steps"])
            elif isinstance(handler, ParameterHandler):
                handler._load(saved)

    def names_that_keep_their_devices(self) -> list[str]:
        def keeps_devices(leaf: Any) -> bool:
            is_known = isinstance(leaf, ModelStateHandler | OptimizerStateHandler | ParameterHandler)
            return (is_known and not _handlers.has_own_save(leaf)) or _exports.is_sharded(leaf)

        return [name for name, handler in self.handlers.items() if all(map(keeps_devices, _handlers.leaves([handler])))]

    def ranks_in_commit(self) -> list[int] | None:
        if self.is_sharded():
            return []
        copies = []
        for handler in self._leaves(OptimizerStateHandler):
            if not _handlers.has_own_save(handler) and (version := handler._saved[2]) is not None:
                shards = shards_of(handler.value)
                copies.append(set(shards.commits.copied_ranks.get(version, ()) if shards else ()))
        return sorted(set.intersection(*copies)) if copies else None

    def weights(self, values: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        weights = {}
        for name, handler, value in _flattened(self.handlers, values):
            if isinstance(handler, ParameterHandler):
                weights[name] = handler.value if values is None else value
            elif isinstance(handler.value, torch.nn.Module):
                live = dict(handler.value.named_parameters())
                found = live if values is None else {key: item for key, item in (value or {}).items() if key in live}
                weights |= {f"{name}/{key}": item for key, item in found.items()}
        weights = {name: local_values(weight) for name, weight in weights.items()}
        return {name: weight for name, weight in weights.items() if type(weight) in (torch.Tensor, torch.nn.Parameter)}

    def settings_groups(self) -> list[SettingsGroup]:
        return [*_settings.settings_groups(self.handlers), *super().settings_groups()]

    def _own_handlers(self) -> dict[str, PerRankHandler]:
        return {name: handler for name, handler in self.handlers.items() if isinstance(handler, PerRankHandler)}

    def names_kept_by_rank(self) -> list[str]:
        return [*super().names_kept_by_rank(), *self._own_handlers()]

    def _own_values(self) -> dict[str, Any]:
        handled = {name: snapshot(handler._read()) for name, handler in self._own_handlers().items()}
        return super()._own_values() | handled

    def _load_own_values(self, values: dict[str, Any]) -> None:
        super()._load_own_values(values)
        for name, handler in self._own_handlers().items():
            _exports.load_value(handler, values[name])

    def values_to_compare(self) -> dict[str, Any]:
        kinds = _handlers.StateDictHandler, _handlers.SamplerStateHandler, _handlers.ScalerHandler
        handled = {name: handler for name, handler in self.handlers.items() if type(handler) in kinds}
        handled = {name: handler for name, handler in handled.items() if not _exports.is_sharded(handler)}
        return super().values_to_compare() | {name: snapshot(_exports.present_value(handled[name])) for name in handled}

    def _copy(self, values: dict[str, Any]) -> dict[str, Any]:
        with DetachedCopies():
            return super()._copy(values)

    def _sharded_states(self) -> list[ShardedState]:
        return list(filter(None, (shards_of(handler.value) for handler in self._leaves(OptimizerStateHandler))))

    def prepare_commit(self) -> None:
        for shards in self._sharded_states():
            shards.replicate()
        super().prepare_commit()

    def prepare_reset(self) -> None:
        """Any number of workers may be about to leave, and the state may be newer than the last commit."""
        for shards in self._sharded_states():
            shards.consolidate(everywhere=True)

    def _objects(self) -> list[Any]:
        shared = [handler.value for handler in self._leaves(ModelStateHandler, OptimizerStateHandler, ParameterHandler)]
        return shared + [value for handler in self._leaves(PerRankHandler) for value in handler.objects()]

    def _follow_steps(self) -> None:
        _steps.follow(self._objects())
        self._steps_at_commit = unused_gradients.steps

    def note_commit(self) -> None:
        super().note_commit()
        self._follow_steps()

    def has_unsaved_step(self) -> bool:
        return unused_gradients.steps != self._steps_at_commit

    def is_between_steps(self) -> bool:
        return not _steps.is_step_pending(self._objects())


def _flattened(handlers: Mapping[str, Any], values: Mapping[str, Any] | None = None) -> Iterator[tuple[str, Any, Any]]:
    """Yield each of Roundel's own handlers, with its name and its entry in `values`. A member's name has a slash."""
    for name, handler in handlers.items():
        value = None if values is None else values.get(name)
        if isinstance(handler, _handlers.CollectionHandler):
            members = {f"{name}/{at}": member for at, member in enumerate(handler.members)}
            yield from _flattened(members, None if value is None else dict(zip(members, value, strict=True)))
        elif isinstance(handler, _handlers.StateDictHandler) and not _handlers.has_own_save(handler):
            yield name, handler, value


_synced_contents: weakref.WeakValueDictionary[int, TorchContents] = weakref.WeakValueDictionary()  # by id()


def _check_running_states(optimizer: torch.optim.Optimizer, process_set: ProcessSet) -> None:
    """An optimizer that is wrapped under hvd.elastic.run was not there for the sync to check."""
    for contents in list(_synced_contents.values()):
        if contents.state is None or not contents.state._committer.is_running:
            continue
        if problem := _process_sets.find_problem(contents.handlers, optimizer, process_set):
            raise ArgumentError(problem)


checks_before_wrapping.append(_check_running_states)
