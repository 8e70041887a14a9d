"""Noting how far each fit() of an elastic state's model has come. See [Note: Continuing a fit]."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any
from unittest.mock import patch

from horovod._core import elastic, rank
from horovod._elastic.checkpoints import capture_random_state, restore_random_state
from horovod._errors import ArgumentError, HostsUpdatedInterrupt
from horovod._keras import optimizer_patches, variables
from horovod._keras.fitting import metrics
from horovod._keras.fitting.data import Keras2Data, Keras3Data, TrainingData
from horovod._keras.fitting.position import Position
from horovod._patches.wrapping import wrap

_log = logging.getLogger(__name__)
_followers: list[FitFollower] = []  # of the states that are under hvd.elastic.run, the innermost last

_OLDEST_KERAS_3 = (3, 11)  # An earlier one's iterator gives one number for a step, and not two.


class FitFollower:
    """It belongs to one state. Inside `with`, it follows each fit() of the state's model."""

    def __init__(self, model: Any, describe_epoch: Callable[[], str | None]) -> None:
        self.model, self.describe_epoch = model, describe_epoch
        self.interrupted: Position | None = None  # what the next fit() may continue
        self.is_new_process = False  # The state comes from a checkpoint, and this process has yet to call fit().
        self._fit: _Fit | None = None

    def __enter__(self) -> None:
        for base in type(self.model).__mro__:
            package = base.__module__.partition(".")[0]
            if base.__name__ == "Model" and package in ("keras", "tf_keras"):
                _patch_fit(base, package)
        _followers.append(self)

    def __exit__(self, *_: object) -> None:
        _followers.remove(self)

    def position(self) -> Position | None:
        return (self._fit and self._fit.position()) or self.interrupted

    def prepare_reset(self) -> None:
        """HostsUpdatedInterrupt is about to end the fit(), and the job will go on from its present state."""
        if self._fit is not None:
            variables.take_from_step(self.model)
            # On JAX, fit() replaces the weights with their moving average even when an error ends it.
            has_average = getattr(optimizer_patches.innermost(self.model.optimizer), "use_ema", False)
            weights = variables.with_copies(self.model.trainable_variables if has_average else [])
            self._fit.at_reset = self.position(), weights

    def follow(self, package: str, arguments: Mapping[str, Any], run_fit: Callable[[], Any]) -> Any:
        if self._fit is not None or elastic.is_awaiting_sync():
            return run_fit()
        with contextlib.ExitStack() as patches:
            fit = self._fit = _Fit(self, package, arguments, patches)
            try:
                return run_fit()
            except HostsUpdatedInterrupt:
                if fit.at_reset is not None:
                    self.interrupted, weights = fit.at_reset
                    variables.assign_all(weights)
                raise
            finally:
                self._fit, self.is_new_process = None, False


def is_continuing(model: Any) -> bool:
    """Whether the state holds an interrupted fit() of this model, which has not yet gone on."""
    return any(follower.model is model and follower.interrupted is not None for follower in _followers)


@functools.cache
def _patch_fit(model_class: Any, package: str) -> None:
    def fit_and_follow(fit: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        run_fit = functools.partial(fit, model, *args, **kwargs)
        for follower in reversed(_followers):
            if follower.model is model:
                arguments = inspect.signature(fit).bind(model, *args, **kwargs)
                arguments.apply_defaults()
                return follower.follow(package, arguments.arguments, run_fit)
        return run_fit()

    wrap(model_class, "fit", fit_and_follow)


class _Fit:
    """One call of fit(). Keras makes its data iterator and its list of callbacks inside, so those are patched here."""

    _data: TrainingData

    def __init__(
        self, follower: FitFollower, package: str, arguments: Mapping[str, Any], patches: contextlib.ExitStack
    ) -> None:
        self._follower, self._model, self._patches = follower, follower.model, patches
        self._first_epoch, self._end_epoch = arguments["initial_epoch"], arguments["epochs"]
        self._source = arguments["x"]
        self._position: Position | None = None
        self._logs: Any = {}
        self._resumed_epoch: Position | None = None  # It is set until that epoch's first real step.
        self._steps: int | None = None
        self._is_placeholder = False
        self.at_reset: tuple[Position | None, list[tuple[Any, Any]]] | None = None  # with the weights to put back
        self._library = importlib.import_module(package)
        self._setup = patches.enter_context(contextlib.ExitStack())  # These patches end when training begins.
        self._until_first_step = patches.enter_context(contextlib.ExitStack())
        self._attach_data: Callable[[], None] | None = None
        if optimizer_patches.is_keras_3(self._model.optimizer):
            self._await_epoch_iterator()
        elif self._model.optimizer is not None:
            self._await_data_handler(package)
        self._await_callbacks()

    # Finding Keras's objects. The first that a fit() makes is for training, and any later one for validation.

    def _await_epoch_iterator(self) -> None:
        iterator_class = importlib.import_module("keras.src.trainers.epoch_iterator").EpochIterator
        initialize, data = iterator_class.__init__, Keras3Data(self._source, self._prepare_placeholder)
        self._data = data
        version = tuple(map(int, self._library.__version__.split(".")[:2]))

        def initialize_and_note(epochs: Any, *args: Any, **kwargs: Any) -> None:
            initialize(epochs, *args, **kwargs)
            if self._attach_data is None and version >= _OLDEST_KERAS_3:
                self._attach_data = lambda: data.attach(epochs, self._library.backend.backend(), self._patches)
                self._undo_draws_of_build(epochs)

        self._setup.enter_context(patch.object(iterator_class, "__init__", initialize_and_note))

    def _undo_draws_of_build(self, epochs: Any) -> None:
        """A process's first fit() reads a batch to build the model, and then calls reset().

        That draws random numbers, which a job that never stopped drew before its first step only.
        """
        if not self._follower.is_new_process or not int(self._model.optimizer.iterations):
            return
        random, reset = capture_random_state(), epochs.reset

        def restore_and_reset() -> None:
            restore_random_state(random)
            reset()

        self._setup.enter_context(patch.object(epochs, "reset", restore_and_reset))

    def _await_data_handler(self, package: str) -> None:
        module = importlib.import_module(f"{package}.src.engine.data_adapter")
        create, data = module.get_data_handler, Keras2Data(self._source, self._prepare_placeholder)
        self._data = data

        def create_and_note(*args: Any, **kwargs: Any) -> Any:
            if self._attach_data is not None:
                return create(*args, **kwargs)
            interrupted = self._follower.interrupted
            # Arrays are repeated once for each epoch, so they need more repeats for the batches that are skipped.
            repeats = interrupted.data.batches_read // interrupted.steps if interrupted and interrupted.steps else 0
            handler = create(*args, **kwargs | {"epochs": kwargs["epochs"] + repeats})
            handler._epochs -= repeats
            self._attach_data = lambda: data.attach(handler, self._patches)
            return handler

        self._setup.enter_context(patch.object(module, "get_data_handler", create_and_note))

    def _await_callbacks(self) -> None:
        list_class = self._library.callbacks.CallbackList
        begin = list_class.on_train_begin

        def attach_and_begin(callbacks: Any, logs: Any = None) -> None:
            self._setup.close()
            if self._attach_data is None:
                raise ArgumentError(
                    f"An elastic state cannot follow fit() in Keras {self._library.__version__}, so a resumed job "
                    "would repeat batches. Run: pip install --upgrade keras"
                )
            begin(callbacks, logs)
            self._attach_data()
            self._attach_callbacks(callbacks)
            self._steps = self._data.steps
            if self._first_epoch < self._end_epoch:
                self._continue_interrupted()

        self._setup.enter_context(patch.object(list_class, "on_train_begin", attach_and_begin))

    def _attach_callbacks(self, callbacks: Any) -> None:
        hooks: dict[str, Callable[..., None]] = {
            "on_epoch_begin": self._begin_epoch,
            "on_train_batch_begin": self._begin_batch,
            "on_train_batch_end": self._end_batch,
            "on_epoch_end": self._end_epoch_with,
        }
        for name, hook in hooks.items():
            bound = functools.partial(hook, getattr(callbacks, name))
            self._patches.enter_context(patch.object(callbacks, name, bound))

    # Following. The first argument of each hook calls the script's callbacks, and any of those may commit.

    def position(self) -> Position | None:
        position = self._position
        if position is None:
            return None
        return dataclasses.replace(
            position,
            is_last_epoch=position.is_last_epoch or bool(self._model.stop_training),
            logs=metrics.plain_logs(self._logs or {}),
            data=self._data.position(position.is_epoch_over),
            random=capture_random_state(),
            metrics=None if position.is_epoch_over else metrics.read(self._model),
        )

    def _begin_epoch(self, call: Callable[..., None], epoch: int, logs: Any = None) -> None:
        resumed = self._resumed_epoch
        rates = [] if resumed is None else variables.with_copies(variables.learning_rates_of(self._model))
        call(epoch, logs)
        variables.assign_all(rates)  # A callback such as LearningRateScheduler has set this epoch's rate already.
        self._position = Position(epoch, self._follower.describe_epoch(), self._steps)
        self._position.batches = resumed.batches if resumed else 0
        self._position.is_last_epoch = epoch + 1 >= self._end_epoch
        self._logs, self._follower.interrupted = {}, None

    def _begin_batch(self, call: Callable[..., None], batch: int, logs: Any = None) -> None:
        if not self._is_placeholder:
            call(batch, logs)

    def _end_batch(self, call: Callable[..., None], batch: int, logs: Any = None) -> None:
        assert self._position is not None
        self._logs = logs
        if self._is_placeholder:
            self._is_placeholder = False
            return
        self._until_first_step.close()
        self._data.count(batch + 1 - self._position.batches)
        self._position.batches, self._resumed_epoch = batch + 1, None
        call(batch, logs)

    def _end_epoch_with(self, call: Callable[..., None], epoch: int, logs: Any = None) -> None:
        assert self._position is not None
        if self._resumed_epoch is not None and logs is not None:  # Every batch was trained on before the interruption.
            logs.update(self._resumed_epoch.logs)
        self._position.is_epoch_over, self._resumed_epoch = True, None
        call(epoch, logs)

    # Continuing.

    def _continue_interrupted(self) -> None:
        position = self._follower.interrupted
        if position is None:
            return
        is_same_epoch = self._begins_with_epoch_of(position)
        is_next_epoch = not is_same_epoch and position.is_epoch_over and not position.is_last_epoch
        if position.steps == self._steps and (is_same_epoch or is_next_epoch):
            self._resumed_epoch = position if is_same_epoch else None
            self._data.continue_at(position, is_same_epoch)
            restore_random_state(position.random)
            return
        self._follower.interrupted = None
        if is_same_epoch and rank() == 0:
            _log.warning(
                "fit() now plans %s steps for an epoch and not %s, so it skips none of the %d that it had trained on",
                *(self._steps, position.steps, position.batches),
            )

    def _begins_with_epoch_of(self, position: Position) -> bool:
        """A script may leave out `initial_epoch` and count in state.epoch alone, so Keras's 0 says nothing."""
        if self._follower.describe_epoch() != position.state_epoch:
            return False
        if self._first_epoch:
            return self._first_epoch == position.epoch
        return position.state_epoch is not None or not position.is_epoch_over

    def _prepare_placeholder(self, batch: Any) -> None:
        """Make the next step train nothing, call no callback, and give the logs of the last batch that was trained."""
        position, model, train = self._resumed_epoch, self._model, self._model.train_function
        assert position is not None
        if position.metrics is not None:
            metrics.write(model, position.metrics, batch)
        restore_random_state(position.random)

        def give_logs(*inputs: Any) -> Any:
            model.train_function = train
            is_stateless = len(inputs) == 2  # On JAX a step also takes and returns the values of the variables.
            return (dict(position.logs), inputs[0]) if is_stateless else dict(position.logs)

        def keep_logs(logs: Any) -> Any:
            self._until_first_step.close()
            return logs

        model.train_function, self._is_placeholder = give_logs, True
        if isinstance(self._data, Keras3Data):  # If no batch is left, it would read metrics that no step has built.
            self._until_first_step.enter_context(patch.object(model, "_get_metrics_result_or_logs", keep_logs))
