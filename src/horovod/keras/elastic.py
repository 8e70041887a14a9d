"""Model.fit in a job whose workers come and go."""

from __future__ import annotations

from typing import Any

from horovod._counts import whole_count
from horovod._elastic import PerRank
from horovod._errors import ArgumentError
from horovod._keras.callbacks import Callback as _Callback
from horovod._keras.states import KerasState, run

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "PerRank",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]


class CommitStateCallback(_Callback):
    """Commit every `batches_per_commit` batches, and after each epoch. List it after those that update the state."""

    def __init__(self, state: Any, batches_per_commit: int = 1) -> None:
        super().__init__()
        self.state, self.batches_per_commit = state, whole_count(batches_per_commit, "batches_per_commit")
        self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0  # A newcomer also counts from zero.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        if self._batches >= self.batches_per_commit and self.state._contents.is_between_steps():
            self._batches = 0
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.state._contents.is_between_steps():
            self.state.commit()


class UpdateBatchStateCallback(_Callback):
    """Keep in `state.batch` the number of the last batch that this epoch has trained on."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _having(state, "batch")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_Callback):
    """Count finished epochs in `state.epoch`, over all calls of fit()."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = _having(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1


def _having(state: Any, name: str) -> Any:
    if not hasattr(state, name):
        raise ArgumentError(f"This callback counts in state.{name}. Make the state with KerasState(model, {name}=0).")
    return state
