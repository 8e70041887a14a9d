"""The contents of the elastic states of TensorFlow and Keras."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from horovod._core import basics, global_process_set, hash_tensor, objects
from horovod._elastic import ValueContents
from horovod._elastic.checkpoints import SettingsGroup, describe, on_success, transaction
from horovod._errors import ArgumentError
from horovod._keras import gradients, library, optimizer_patches, process_sets, seeds, variables
from horovod._keras.arrays import to_portable, to_torch
from horovod._keras.fitting import FitFollower, Position
from horovod._keras.settings import OptimizerSettings, ScalarSettings

_VARIABLES = "roundel.variables"  # their key in a state_dict(), which no keyword can take
_MOST_BYTES_ALWAYS_KEPT = 1 << 16


class VariableContents(ValueContents):
    """The state's list of variables, and its plain values."""

    _snapshot: list[tuple[Any, Any]]  # each variable, and its value at the last commit

    def __init__(self, state: Any, values: dict[str, Any]) -> None:
        super().__init__(state, values, broadcast_object)
        self._hashes_at_sync: dict[int, int] = {}  # of the large untrained variables, by their index
        self._has_checkpoints = False
        self._adopted: set[int] = set()  # the indices of variables that a resume has set to the script's new values
        self._save_variables()

    def _kept_variables(self) -> Sequence[Any]:
        return self.state.variables

    def _shared_variables(self) -> Sequence[Any]:
        return self._kept_variables()

    def _model_variables(self) -> Sequence[Any]:
        """Those that may be a model's. They come first among the kept ones."""
        return self._kept_variables()

    def _optimizers(self) -> list[Any]:
        return []

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """The function under `run` is called inside this block."""
        process_sets.running_states.append(self._shared_variables)
        try:
            yield
        finally:
            process_sets.running_states.remove(self._shared_variables)

    def save(self) -> None:
        with transaction():
            super().save()
            self._save_variables()

    def restore(self) -> None:
        library.backend().recover()
        _drop_waiting_gradients()
        variables.assign_all(self._snapshot)
        super().restore()

    def _save_variables(self) -> None:
        snapshot = variables.with_copies(self._kept_variables())
        on_success(lambda: setattr(self, "_snapshot", snapshot))

    def broadcast(self) -> None:
        library.backend().settle()
        _drop_waiting_gradients()  # A newcomer may have some left from its warm-up.
        shared = self._shared_variables()
        reducers = filter(None, map(optimizer_patches.reducer_of, self._optimizers()))
        own = process_sets.find_problem(shared, [reducer.exchange.process_set for reducer in reducers]), self._adopted
        answers = objects.allgather_object(own, "elastic.process_sets", global_process_set)
        for problem, _ in answers:
            if problem:
                raise ArgumentError(problem)
        self._adopted.update(answers[0][1])
        variables.broadcast(shared, 0, global_process_set)
        super().broadcast()
        if self._has_checkpoints:
            values = ((index, variables.copy_of(variable)) for index, variable in self._untrained_variables().items())
            large = ((index, value) for index, value in values if value.nbytes > _MOST_BYTES_ALWAYS_KEPT)
            self._hashes_at_sync = {index: hash_tensor(to_torch(value)) for index, value in large}

    def is_between_steps(self) -> bool:
        library.backend().settle()
        return not any(reducer.exchange.waiting for reducer in gradients.accumulating)

    # Checkpoints.

    def start_checkpoints(self) -> None:
        self._has_checkpoints = True

    def names(self) -> list[str]:
        return [*super().names(), _VARIABLES]

    def export(self) -> dict[str, Any]:
        values = [to_portable(variable.numpy()) for variable in self._kept_variables()]
        return super().export() | {_VARIABLES: values}

    def part_of_commit(self, is_first_rank: bool, with_copies: bool = False) -> dict[str, Any]:
        shared = set() if is_first_rank else set(map(id, self._shared_variables()))
        values = [None if id(variable) in shared else to_portable(value) for variable, value in self._snapshot]
        return super().part_of_commit(is_first_rank, with_copies) | {_VARIABLES: values}

    def load(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        _assign_saved(self._kept_variables(), values[_VARIABLES])
        super().load(values, is_own_only)

    def load_weights(self, values: dict[str, Any]) -> None:
        if not all(variable.trainable for variable in self._kept_variables()):
            raise ArgumentError(
                "The state lists variables that are not trainable, and nothing says which of them are a model's and "
                "which an optimizer's. Use TensorFlowKerasState(model, optimizer), or load the weights in the script."
            )
        _assign_saved(self._kept_variables(), values[_VARIABLES])

    def weights(self, values: Mapping[str, Any] | None = None) -> dict[str, torch.Tensor]:
        """The values may be of a checkpoint that has another number of variables."""
        if values is None:
            kept = self._kept_variables()
            found = {index: to_portable(kept[index].numpy()) for index in self._trainable_indices()}
        else:
            saved = values.get(_VARIABLES, [])
            found = {index: saved[index] for index in self._trainable_indices() if index < len(saved)}
        return {f"{_VARIABLES}/{index}": value for index, value in found.items() if isinstance(value, torch.Tensor)}

    def _trainable_indices(self) -> list[int]:
        return [index for index, variable in enumerate(self._model_variables()) if variable.trainable]

    def _untrained_variables(self) -> dict[int, Any]:
        """Return by their index the shared variables that each rank may change for itself between two syncs."""
        shared = set(map(id, self._shared_variables()))
        listed = enumerate(self._model_variables())
        return {index: variable for index, variable in listed if id(variable) in shared and not variable.trainable}

    def replica_of_commit(self, is_first_rank: bool) -> dict[str, Any]:
        """A variable that no optimizer trains, such as BatchNormalization's statistics, follows each rank's own rows.

        A large one is left out while it is unchanged, as if frozen.
        """
        own = {}
        for index in {} if is_first_rank else self._untrained_variables():
            value = self._snapshot[index][1]
            if index not in self._hashes_at_sync or self._hashes_at_sync[index] != hash_tensor(to_torch(value)):
                own[index] = to_portable(value)
        return {"variables": own}

    def resume_replica(self, replica: dict[str, Any], is_shared: bool = False) -> None:
        kept = self._kept_variables()
        for index, value in replica.get("variables", {}).items():
            if index not in self._adopted:
                variables.assign(kept[index], value)

    def settings_groups(self) -> list[SettingsGroup]:
        return [*self._settings_of_variables(), *super().settings_groups()]

    def _settings_of_variables(self) -> list[SettingsGroup]:
        return [ScalarSettings(self._kept_variables(), self._adopted)]


def _assign_saved(targets: Sequence[Any], saved: Sequence[Any]) -> None:
    """A variable whose saved value is None is left as it is. If anything does not fit, nothing is assigned."""
    if len(targets) != len(saved):
        raise ArgumentError(
            f"The state has {len(targets)} variables, and the saved one has {len(saved)}. Layers and an optimizer's "
            "options can add some, and a learning rate is one, unless it is a schedule."
        )
    pairs = [(variable, value) for variable, value in zip(targets, saved, strict=True) if value is not None]
    for variable, value in pairs:
        if list(variable.shape) != list(value.shape):
            raise ArgumentError(f"{variable.name} has the shape {variable.shape}, and was saved as {value.shape}.")
    variables.assign_all(pairs)


def broadcast_object(value: Any) -> Any:
    return objects.broadcast_object(value, 0, None, global_process_set)


def _drop_waiting_gradients() -> None:
    for reducer in gradients.accumulating:
        reducer.exchange.waiting.clear()


class KerasContents(VariableContents):
    """The variables of the state's model and optimizer, their seeds, and how far fit() has come."""

    _saved_fit: Position | None
    _saved_seeds: dict[str, Any]

    def __init__(self, state: Any, values: dict[str, Any]) -> None:
        for found in _optimizers_of(state):
            if optimizer_patches.innermost(found) is optimizer_patches.innermost(state.optimizer):
                # Otherwise a newcomer would lack the optimizer's slots.
                optimizer_patches.build(found, state.model.trainable_variables)
        self._follower = FitFollower(state.model, self._describe_epoch)
        super().__init__(state, values)

    def _describe_epoch(self) -> str | None:
        return describe(self.state.epoch) if "epoch" in self._saved else None

    def _kept_variables(self) -> Sequence[Any]:
        variables.take_from_step(self.state.model)
        slots = [slot for optimizer in _optimizers_of(self.state) for slot in variables.variables_of(optimizer)]
        return [*self.state.model.variables, *slots]

    def _shared_variables(self) -> Sequence[Any]:
        return variables.shared_variables(self.state.model, _optimizers_of(self.state))

    def _model_variables(self) -> Sequence[Any]:
        return self.state.model.variables

    def _optimizers(self) -> list[Any]:
        return _optimizers_of(self.state)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        with super().training(), self._follower:
            yield

    def restore(self) -> None:
        super().restore()
        seeds.write(self.state.model, self._saved_seeds)
        self._follower.interrupted = self._saved_fit

    def _save_variables(self) -> None:
        super()._save_variables()
        position, seed_values = self._follower.position(), seeds.read(self.state.model)
        on_success(lambda: vars(self).update(_saved_fit=position, _saved_seeds=seed_values))

    def prepare_reset(self) -> None:
        self._follower.prepare_reset()

    def broadcast(self) -> None:
        super().broadcast()
        own = self._follower.interrupted
        roots = broadcast_object(own and own.without_own_values())
        if own is None or roots is None or not own.is_same_batch(roots):
            self._follower.interrupted = roots

    # Checkpoints.

    def start_checkpoints(self) -> None:
        super().start_checkpoints()
        seeds.keep_in_variables(self.state.model)

    def load(self, values: Mapping[str, Any], is_own_only: bool = False) -> None:
        super().load(values, is_own_only)
        if not is_own_only:
            self._follower.interrupted = None

    def load_weights(self, values: dict[str, Any]) -> None:
        """In a checkpoint, the model's variables end where an optimizer's count of steps comes, or with the list."""
        saved, own = values[_VARIABLES], self.state.model.variables
        if len(saved) > len(own) and not _is_count(saved[len(own)]):
            raise ArgumentError(f"The model has {len(own)} variables, and the saved one has another number.")
        weights = set(map(id, self.state.model.weights))
        pairs = zip(own, saved, strict=False)
        _assign_saved(own, [value if id(variable) in weights else None for variable, value in pairs])

    def replica_of_commit(self, is_first_rank: bool) -> dict[str, Any]:
        seed_values = {name: to_portable(value) for name, value in self._saved_seeds.items()}
        position = self._saved_fit and self._saved_fit.to_dict()
        own = {"seeds": seed_values, "fit": position, "is_of_first_rank": is_first_rank}
        return super().replica_of_commit(is_first_rank) | own

    def resume_replica(self, replica: dict[str, Any], is_shared: bool = False) -> None:
        """A rank that has no part in the checkpoint may be given rank 0's, and must not take its random numbers."""
        super().resume_replica(replica, is_shared)
        is_own = not is_shared and replica.get("is_of_first_rank") == (basics.rank() == 0)
        position = Position.from_dict(replica["fit"]) if replica.get("fit") else None
        if position is not None:
            self._follower.interrupted = position if is_own else position.without_own_values()
        if is_own:
            seeds.write(self.state.model, replica["seeds"])
        self._follower.is_new_process = True

    def _settings_of_variables(self) -> list[SettingsGroup]:
        optimizers = _optimizers_of(self.state)
        if len(optimizers) == 1:
            return [OptimizerSettings("state.optimizer", optimizers[0])]
        return [OptimizerSettings(f"optimizers[{number}]", optimizer) for number, optimizer in enumerate(optimizers)]


def _optimizers_of(state: Any) -> list[Any]:
    """Return each optimizer once. One that has a LossScaleOptimizer is represented by that wrapper."""
    candidates = state.optimizer, *variables.optimizers_of(state.model)
    found = [optimizer for optimizer in candidates if optimizer is not None]
    found.sort(key=lambda optimizer: optimizer_patches.innermost(optimizer) is not optimizer)
    return list({id(optimizer_patches.innermost(optimizer)): optimizer for optimizer in found}.values())


def _is_count(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype in (torch.int32, torch.int64)
