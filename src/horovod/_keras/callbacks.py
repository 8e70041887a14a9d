"""Callbacks for Model.fit."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from horovod._control.health import mistakes
from horovod._core import allgather_object, basics, elastic, global_process_set, session
from horovod._errors import ArgumentError
from horovod._keras import fitting, optimizer_patches, variables
from horovod._keras.arrays import as_array
from horovod._keras.library import backend, keras

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]

Logs = dict[str, Any] | None
Callback: Any = keras.callbacks.Callback
_ModelCheckpoint: Any = keras.callbacks.ModelCheckpoint


class BroadcastGlobalVariablesCallback(Callback):
    """Give every rank the root's weights and optimizer state when fit() begins.

    Variables that are built later follow after the first batch, and after each epoch.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self._local: list[Any] = []
        self._sent: dict[int, Any] = {}
        self._is_first_batch = True
        if local_variables is not None:
            for variable in local_variables if isinstance(local_variables, list | tuple) else [local_variables]:
                self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Leave a variable, and its optimizer slots, as they are on each rank."""
        if not hasattr(var, "assign"):
            raise ArgumentError(f"local_variables must be a variable or a list of them, and has {var!r}.")
        self._local.append(var)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._sent, self._is_first_batch = {}, True
        if elastic.is_awaiting_sync():
            return
        backend().settle()
        model = self.model
        if (
            basics.size() > 1
            and session.current().settings.has_checks
            and type(model).train_step is keras.Model.train_step
            and not optimizer_patches.reducer_of(model.optimizer)
        ):
            raise ArgumentError(
                "The model's optimizer does not reduce gradients, so the ranks would drift apart after the broadcast. "
                "Compile with hvd.DistributedOptimizer(optimizer), or load the model with hvd.load_model(). "
                + mistakes.HOW_TO_TURN_OFF
            )
        if fitting.is_continuing(model):  # The state has been synced, and each rank has its own statistics back.
            self._sent = {id(weight): weight for weight in model.non_trainable_weights}
        own = model.built, optimizer_patches.is_built(model.optimizer)
        models, optimizers = zip(*allgather_object(own, "built", global_process_set), strict=True)
        if all(models):
            if any(optimizers):  # This happens, for example, when only the root has loaded a checkpoint.
                optimizer_patches.build(model.optimizer, model.trainable_variables)
            self._broadcast_new()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._is_first_batch:
            self._is_first_batch = False
            self._broadcast_new()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._broadcast_new()

    def _broadcast_new(self) -> None:
        shared = variables.shared_variables(self.model, variables.optimizers_of(self.model), self._local)
        new = {id(variable): variable for variable in shared if id(variable) not in self._sent}
        if new and not elastic.is_awaiting_sync():
            backend().settle()
            variables.broadcast(list(new.values()), self.root_rank, global_process_set)
            self._sent |= new


class MetricAverageCallback(Callback):
    """Replace an epoch's metrics with their means over the ranks. List it before the callbacks that read them."""

    def __init__(self, device: str = "") -> None:
        super().__init__()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is None or elastic.is_awaiting_sync():
            return
        backend().settle()
        own = {name: value for name in logs if (value := as_array(logs[name])).dtype.kind in "biuf"}
        tables = allgather_object(own, "metrics", global_process_set)
        for name in own:
            mean = np.mean([table[name] for table in tables if name in table], axis=0, dtype=np.float64)
            logs[name] = mean if mean.ndim else float(mean)


class LearningRateScheduleCallback(Callback):
    """From `start_epoch` until `end_epoch`, set the learning rate to `initial_lr * multiplier(epoch)`.

    A number as `multiplier` is a decay for each epoch. Without `staircase` the rate moves with every batch, and the
    epoch has a fraction. `momentum_correction` scales the optimizer's velocities along with the rate.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ArgumentError(f"{type(self).__name__} needs initial_lr, the rate that its multiplier scales.")
        self.initial_lr, self.start_epoch, self.end_epoch = initial_lr, start_epoch, end_epoch
        self.multiplier = multiplier if callable(multiplier) else lambda epoch: multiplier ** (epoch - start_epoch)
        self.staircase, self.momentum_correction = staircase, momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._steps = 1

    def on_train_begin(self, logs: Logs = None) -> None:
        optimizer = optimizer_patches.innermost(self.model.optimizer)
        if callable(variables.rate_or_schedule_of(optimizer)):
            raise ArgumentError(
                f"{type(self).__name__} sets the learning rate, and this optimizer has a schedule of its own. "
                "Give the optimizer a number."
            )
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise ArgumentError(f"The length of an epoch is unknown. Pass steps_per_epoch to {type(self).__name__}.")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(self.initial_lr * self.multiplier(epoch + batch / self._steps))
        elif batch == 0:
            self._set_rate(self.initial_lr * self.multiplier(epoch))

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    def _rate(self) -> float:
        return float(self.model.optimizer.learning_rate.numpy())

    def _set_rate(self, rate: float) -> None:
        optimizer, before = optimizer_patches.innermost(self.model.optimizer), self._rate()
        optimizer.learning_rate.assign(rate)
        # Keras multiplies the rate into the velocities, and a traced step holds the momentum as a constant. The
        # correction therefore scales the velocities.
        if self.momentum_correction and before and (ratio := self._rate() / before) != 1:
            for velocity in _velocities(optimizer):
                velocity.assign(velocity * ratio)


def _velocities(optimizer: Any) -> list[Any]:
    """Only these two are known to hold the learning rate in their momentum. Muon, for one, does not."""
    if not any(kind.__name__ in ("SGD", "RMSprop") for kind in type(optimizer).__mro__):
        return []
    if hasattr(optimizer, "get_slot_names"):
        return [slots["momentum"] for slots in optimizer._slots.values() if "momentum" in slots]
    if not getattr(optimizer, "momentum", 0):
        return []
    found = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", ())
    return [velocity for velocity in found if hasattr(velocity, "assign")]


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raise the learning rate evenly from `initial_lr / size()` to `initial_lr`, over `warmup_epochs`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            progress = min(1, (epoch + 1 / self._steps) / warmup_epochs)  # the last batch has the full rate
            return progress + (1 - progress) / basics.size()

        super().__init__(initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch)
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and basics.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")


class BestModelCheckpoint(_ModelCheckpoint):
    """A ModelCheckpoint that keeps the best model. Give it a `filepath` here, or as an attribute before fit()."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        *,
        filepath: Any = None,
    ) -> None:
        acceptable = "best.weights.h5" if save_weights_only else "best.keras"
        super().__init__(filepath or acceptable, monitor, verbose, True, save_weights_only, mode, save_freq)
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ArgumentError('BestModelCheckpoint has nowhere to save. Pass filepath="best.keras".')
        super().on_train_begin(logs)
