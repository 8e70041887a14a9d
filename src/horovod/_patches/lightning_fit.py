"""Making the fit() of Lightning's Trainer keep checkpoints, and resume them at the very step.

Lightning's own resume begins the loader again, and leaves out the rest of the step that was saved. So once it has
loaded the checkpoint, its loops are told that nothing is being resumed, and are led back to their place from here.
"""

from __future__ import annotations

import functools
import importlib
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horovod._checkpoint_catalog import Checkpoint
from horovod._elastic.checkpoints import UntrustedFileError, is_trusted
from horovod._errors import ArgumentError
from horovod._patches.trainer_calls import Call, divert, folder_for
from horovod._patches.wrapping import wrap
from horovod._trainers import Lightning, Recovery

Proceed = Callable[..., Any]


class _Fit(Call):
    def __init__(self, trainer: Any, library: str, folder: Path, scripts_checkpoint: Any) -> None:
        self._trainer, self._loop, self._state = trainer, trainer.fit_loop, Lightning(trainer, library)
        self.recovery = Recovery(folder, self._state, scripts_checkpoint)
        self._is_running = False  # Before that, a callback may run the loop to try out rates or batch sizes.
        self._is_replaying = False
        self._step = 0

    def owns(self, part: Any) -> bool:
        trainer, loop = self._trainer, self._loop
        parts = [trainer, trainer.strategy, trainer._checkpoint_connector, trainer._signal_connector]
        parts += [] if self._is_running else trainer.checkpoint_callbacks
        if self._is_running:
            parts += [loop, loop.epoch_loop, trainer.precision_plugin]
            parts += [] if self._is_replaying else [loop._data_fetcher]
        return any(part is each for each in parts)

    def set_up_optimizers(self, proceed: Proceed, *arguments: Any) -> None:
        """A callback that restores itself may next add parameter groups, or take the schedulers away."""
        proceed(*arguments)
        self.recovery.note_initial_settings()

    def load_training_state(self, proceed: Proceed) -> None:
        self.recovery.note_initial_settings()
        proceed()
        if self.recovery.saved:  # That is the writer's place in its loader. Each rank finds its own.
            self._loop._combined_loader_states_to_load = []
        if (weights := self.recovery.start.weights) is not None:
            if self._state.is_sharded():
                raise ArgumentError("--weights-from cannot load a sharded model. Use --resume-from.")
            strategy, path = self._trainer.strategy, _trusted_file(weights)
            strategy.load_model_state_dict(strategy.load_checkpoint(path, weights_only=False))

    def load_best_models(self, proceed: Proceed, state: dict[str, Any]) -> None:
        """ModelCheckpoint forgets its scores if its folder has changed, and by default each start gets a new one."""
        is_same_run = self.recovery.start.source is not None and not self.recovery.start.is_chosen
        proceed({key: value for key, value in state.items() if key != "dirpath" or not is_same_run})

    def register_handlers(self, proceed: Proceed) -> None:
        """Lightning's handler of SIGTERM communicates, and ends the job with code 0 and no checkpoint."""
        handler = signal.getsignal(signal.SIGTERM)
        proceed()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)

    def run(self, proceed: Proceed) -> Any:
        self._is_running = True
        with self.recovery.guarding():
            return proceed()

    def is_skipped(self, proceed: Proceed) -> bool:
        """A run that had finished still needs its random state, and the hooks for the end of training."""
        return not self.recovery.saved and proceed()

    def is_done(self, proceed: Proceed) -> bool:
        return not self.recovery.resumes_inside_epoch and proceed()

    def reset(self, proceed: Proceed) -> None:
        loop = self._loop
        if type(loop._data_fetcher).__name__ != "_PrefetchDataFetcher":
            raise ArgumentError(
                "--checkpoint-dir cannot be honoured, because training_step takes its batches from `dataloader_iter`, "
                "so its place in the data is unknown. Use Lightning's own checkpoints."
            )
        self.recovery.begin(self._state.loaders())
        if self.recovery.saved:
            for each in loop, loop.epoch_loop, loop.epoch_loop.val_loop:
                each.on_iteration_done()
        if self.recovery.resumes_inside_epoch:  # The epoch's start is run, and counted, once more.
            for count in loop.epoch_progress.total, loop.epoch_progress.current:
                count.ready, count.started = count.ready - 1, count.started - 1
        self._step = self._state.step()
        proceed()

    def begin_training(self, proceed: Proceed) -> None:
        proceed()
        if self.recovery.saved and not self.recovery.resumes_inside_epoch:
            self.recovery.return_to_epoch_end(self._state.loaders())

    def begin_epoch(self, proceed: Proceed) -> None:
        self.recovery.before_epoch()
        proceed()

    def reset_epoch(self, proceed: Proceed) -> None:
        if not self.recovery.saved:
            proceed()

    def begin_batches(self, proceed: Proceed, fetcher: Any) -> None:
        proceed(fetcher)
        if not self.recovery.saved:
            return

        def begin_pass() -> Callable[[], Any]:
            iter(fetcher)
            return lambda: next(fetcher)[0]

        self._is_replaying = True
        self._loop._combined_loader.reset()
        self.recovery.return_to_step(self._state.loaders(), begin_pass)
        self._is_replaying = False
        self._loop.epoch_loop.on_advance_end(fetcher)  # The checkpoint is from before the step's validation.

    def begin_pass(self, proceed: Proceed) -> Any:
        self.recovery.place.note_pass(self._state.loaders())
        return proceed()

    def fetch(self, proceed: Proceed) -> Any:
        result: list[Any] = []

        def take() -> Any:
            result.extend(proceed())
            return result[0]

        self.recovery.place.fetch(take)
        return tuple(result)

    def before_update(self, proceed: Proceed, *arguments: Any, **options: Any) -> None:
        proceed(*arguments, **options)
        self.recovery.before_update()

    def end_batch(self, proceed: Proceed, fetcher: Any) -> None:
        if self._step != self._state.step():  # Otherwise the batch has only added to the gradients.
            self._step = self._state.step()
            self.recovery.after_step()
        proceed(fetcher)

    def end_epoch(self, proceed: Proceed) -> None:
        proceed()
        is_stopping = self._trainer.should_stop or 0 <= self._trainer.max_steps <= self._state.step()
        if self._loop.epoch_loop._num_ready_batches_reached() or not is_stopping:
            self.recovery.after_epoch()  # Otherwise a longer run goes on inside this epoch.

    def finish(self, proceed: Proceed) -> None:
        self.recovery.finish()
        proceed()


# For each class, by its module and name, the stand-in of each method.
_STAND_INS: dict[str, dict[str, Any]] = {
    "trainer.trainer.Trainer": {"_run_stage": _Fit.run},
    "trainer.connectors.checkpoint_connector._CheckpointConnector": {
        "restore_training_state": _Fit.load_training_state
    },
    "trainer.connectors.signal_connector._SignalConnector": {"register_signal_handlers": _Fit.register_handlers},
    "callbacks.model_checkpoint.ModelCheckpoint": {"load_state_dict": _Fit.load_best_models},
    "strategies.strategy.Strategy": {"setup_optimizers": _Fit.set_up_optimizers},
    "plugins.precision.precision.Precision": {"_after_closure": _Fit.before_update},
    "loops.fetchers._PrefetchDataFetcher": {"__iter__": _Fit.begin_pass, "__next__": _Fit.fetch},
    "loops.fit_loop._FitLoop": {
        "skip": _Fit.is_skipped,
        "done": _Fit.is_done,
        "reset": _Fit.reset,
        "on_run_start": _Fit.begin_training,
        "on_advance_start": _Fit.begin_epoch,
        "on_advance_end": _Fit.end_epoch,
        "on_run_end": _Fit.finish,
    },
    "loops.training_epoch_loop._TrainingEpochLoop": {
        "reset": _Fit.reset_epoch,
        "on_run_start": _Fit.begin_batches,
        "on_advance_end": _Fit.end_batch,
    },
}


@functools.cache
def install(package_name: str) -> None:
    package = importlib.import_module(package_name)
    is_known = tuple(map(int, package.__version__.split(".")[:2])) >= (2, 6)
    wrap(package.Trainer, "_run", functools.partial(_run, package_name.partition(".")[0], is_known))
    for path, stand_ins in _STAND_INS.items() if is_known else ():
        module, _, class_name = path.rpartition(".")
        for name, stand_in in stand_ins.items():
            divert(getattr(importlib.import_module(f"{package_name}.{module}"), class_name), name, stand_in)


def _run(library: str, is_known: bool, original: Any, trainer: Any, model: Any, **options: Any) -> Any:
    # A Tuner calls fit() with a callback that ends it early.
    is_trial = trainer.fast_dev_run or any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
    if trainer.state.fn != "fit" or is_trial or (folder := folder_for(trainer.world_size)) is None:
        return original(trainer, model, **options)
    if not is_known:
        raise ArgumentError(
            "--checkpoint-dir needs Lightning 2.6 or later. Upgrade, or use Lightning's own checkpoints."
        )
    call = _Fit(trainer, library, folder, options.get("ckpt_path"))
    if (source := call.recovery.start.source) is not None:
        options |= {"ckpt_path": _trusted_file(source), "weights_only": False}
    with call.lasting():
        return original(trainer, model, **options)


def _trusted_file(checkpoint: Checkpoint) -> str:
    """Lightning's checkpoint holds the script's own objects, such as its hyperparameters, as pickles."""
    loaded = checkpoint.path / Lightning.FILE  # A sharded strategy makes it a folder.
    # The checkpoint's own list of files is not used, since whoever changed a file could have changed that too.
    for path in filter(Path.is_file, [loaded, *loaded.rglob("*")]):
        if not is_trusted(path.stat()):
            raise UntrustedFileError(
                f"{path} is a pickle, which can run any code, and the file is another user's or others can write it. "
                "If you trust it, copy the checkpoint so that you own it, and run `chmod -R go-w` on it."
            )
    return str(loaded)
