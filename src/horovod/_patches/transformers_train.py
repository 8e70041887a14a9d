"""Making the train() of Hugging Face's Trainer keep checkpoints, and resume them at the very step."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from horovod._errors import ArgumentError
from horovod._patches.trainer_calls import Call, divert, folder_for
from horovod._patches.wrapping import wrap
from horovod._trainers import HuggingFace, Recovery

Proceed = Callable[..., Any]


class _Loader:
    """Stands for the training loader during one epoch."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches()


def _skipping_function(trainer: Any) -> tuple[Any, str]:
    """The owner and the name of the function with which a Trainer skips batches. The method came with release 5.25."""
    module = sys.modules["transformers.trainer"]
    has_method = hasattr(module.Trainer, "get_resumed_dataloader")
    return (trainer, "get_resumed_dataloader") if has_method else (module, "skip_first_batches")


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    was_own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


class _Train(Call):
    def __init__(self, trainer: Any, folder: Path, scripts_checkpoint: Any) -> None:
        self._trainer, self._state = trainer, HuggingFace(trainer)
        self.recovery = Recovery(folder, self._state, scripts_checkpoint)
        self._loader: Any = None

    def owns(self, part: Any) -> bool:
        return part is self._trainer or part is self._trainer.callback_handler

    def load_weights(self, proceed: Proceed, resume_from_checkpoint: Any, *arguments: Any, **options: Any) -> None:
        self.recovery.start.refuse_changes_in(self._state.model_settings())
        if not self._state.load_beside_frozen_base(Path(resume_from_checkpoint)):
            proceed(resume_from_checkpoint, *arguments, **options)

    def find_place(self, proceed: Proceed, *arguments: Any, **options: Any) -> Any:
        """The Trainer computes its place from its count of steps, which is wrong after an epoch that ended early."""
        place, saved = proceed(*arguments, **options), self.recovery.saved
        if (weights := self.recovery.start.weights) is not None:
            if not (shapes := self._state.model_settings()):
                raise ArgumentError("--weights-from cannot load a sharded model. Use --resume-from.")
            self.recovery.start.refuse_changes_in(shapes, weights)
            self._trainer._load_from_checkpoint(str(weights.path))
        return (saved["loop"]["epoch"] + saved["is_epoch_end"], 0) if saved else place

    def load_optimizer(self, proceed: Proceed, *arguments: Any, **options: Any) -> Any:
        self.recovery.note_initial_settings()
        return proceed(*arguments, **options)

    def load_random_state(self, proceed: Proceed, *arguments: Any, **options: Any) -> None:
        if self.recovery.start.source is None:
            proceed(*arguments, **options)

    def prepare(self, proceed: Proceed, *arguments: Any, **options: Any) -> Any:
        model, self._loader = proceed(*arguments, **options)
        self.recovery.begin([self._loader])
        return model, self._loader

    def _return_to_epoch_end(self) -> None:
        if self.recovery.saved and not self.recovery.resumes_inside_epoch:
            self.recovery.return_to_epoch_end([self._loader])

    def begin_epoch(self, proceed: Proceed, arguments: Any, state: Any, control: Any, **options: Any) -> Any:
        self._return_to_epoch_end()
        if control.should_training_stop and self.recovery.start.source is not None:  # The run had stopped early.
            return control
        self.recovery.before_epoch()
        return proceed(arguments, state, control, **options)

    def run_epoch(self, proceed: Proceed, **options: Any) -> None:
        trainer, state, recovery = self._trainer, self._state, self.recovery
        if trainer.control.should_training_stop and recovery.start.source is not None and not recovery.saved:
            return
        state.epoch, loader = options["epoch"], options["train_dataloader"]
        is_first = state.epoch == options["epochs_trained"]
        done = state.skipped_batches = options["steps_trained_in_current_epoch"] if is_first else 0
        if recovery.saved:
            state.skipped_batches = recovery.saved["loop"]["skipped_batches"]
            done = state.skipped_batches + recovery.saved_batches
        if state.skipped_batches:
            loader = getattr(*_skipping_function(trainer))(loader, state.skipped_batches)

        def batches() -> Iterator[Any]:
            changes.close()
            return self._batches(loader, options)

        with contextlib.ExitStack() as changes:
            if done:  # The Trainer is to count from there, and to leave the skipping to us until it asks for batches.
                changes.enter_context(_replaced(*_skipping_function(trainer), lambda same, _: same))
                changes.enter_context(_replaced(trainer.args, "ignore_data_skip", False))
            proceed(**options | {"train_dataloader": _Loader(loader, batches), "steps_trained_in_current_epoch": done})
        is_complete = state.skipped_batches + recovery.place.batches >= options["steps_in_epoch"]
        if is_complete or not trainer.control.should_training_stop:  # Otherwise a longer run goes on inside this epoch.
            recovery.after_epoch()

    def _batches(self, loader: Any, options: dict[str, Any]) -> Iterator[Any]:
        trainer, place = self._trainer, self.recovery.place
        take = functools.cache(lambda: iter(loader).__next__)
        if self.recovery.saved:
            self.recovery.return_to_step([loader], take)
            # The checkpoint is from before the step's log, evaluation and save.
            rest = [options[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]
            trainer._maybe_log_save_evaluate(trainer._tr_loss, None, *rest)
            if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                return iter(())
        else:
            place.note_pass([loader])
        return map(place.fetch, itertools.repeat(take()))

    def before_update(self, proceed: Proceed, *arguments: Any, **options: Any) -> Any:
        control = proceed(*arguments, **options)
        self.recovery.before_update()
        return control

    def end_step(self, proceed: Proceed, *arguments: Any, **options: Any) -> Any:
        self._trainer.control = proceed(*arguments, **options)
        self.recovery.after_step()
        return self._trainer.control

    def finish(self, proceed: Proceed, *arguments: Any, **options: Any) -> Any:
        self._return_to_epoch_end()
        self.recovery.finish()
        return proceed(*arguments, **options)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_load_from_checkpoint": _Train.load_weights,
    "_init_training_state": _Train.find_place,
    "_load_optimizer_and_scheduler": _Train.load_optimizer,
    "_load_rng_state": _Train.load_random_state,
    "_prepare_for_training": _Train.prepare,
    "_run_epoch": _Train.run_epoch,
    "_finalize_training": _Train.finish,
}


@functools.cache
def install() -> None:
    module = sys.modules["transformers.trainer"]
    wrap(module.Trainer, "train", _train)
    if _is_known(module.Trainer):
        for name, stand_in in _STAND_INS.items():
            divert(module.Trainer, name, stand_in)
        divert(module.CallbackHandler, "on_epoch_begin", _Train.begin_epoch)
        divert(module.CallbackHandler, "on_pre_optimizer_step", _Train.before_update)
        divert(module.CallbackHandler, "on_step_end", _Train.end_step)


def _is_known(trainer_class: Any) -> bool:
    """Whether this version of the Trainer, or this subclass, has the loop that the stand-ins were written for."""
    loops = [getattr(trainer_class, name, None) for name in ("_inner_training_loop", "_run_epoch")]
    is_original = all(getattr(loop, "__module__", None) == "transformers.trainer" for loop in loops)
    return is_original and all(hasattr(trainer_class, name) for name in _STAND_INS)


def _train(original: Any, trainer: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
    if (folder := folder_for(trainer.args.world_size)) is None:
        return original(trainer, resume_from_checkpoint, *arguments, **options)
    obstacles = {
        "this Trainer has a loop of its own, or is of a version of transformers with another": not _is_known(
            type(trainer)
        ),
        "auto_find_batch_size can begin the loop again": trainer.args.auto_find_batch_size,
        "a search for hyperparameters chooses its trials anew": trainer.hp_search_backend is not None,
    }
    if reason := next((reason for reason, applies in obstacles.items() if applies), None):
        raise ArgumentError(
            f"--checkpoint-dir cannot be honoured, because {reason}. Use the Trainer's own checkpoints."
        )
    named = f"the last in {trainer.args.output_dir}" if resume_from_checkpoint is True else resume_from_checkpoint
    call = _Train(trainer, folder, named)
    source = call.recovery.start.source
    with call.lasting(), call.recovery.guarding():
        return original(trainer, str(source.path) if source else resume_from_checkpoint, *arguments, **options)
