"""One rank's part of a fit() with the Lightning Estimator."""

from __future__ import annotations

import copy
import io
import itertools
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import torch

import horovod.torch as hvd
from horovod._core import ACCELERATOR, accelerator
from horovod._settings import variable_of
from horovod.lightning import HorovodStrategy
from horovod.lightning._packages import PACKAGES
from horovod.spark._estimators import Run
from horovod.spark._tables import Batch, Shard
from horovod.spark.torch._objective import Objective, as_list, optimizer_for, scale_learning_rate, to_tensor

_SUFFIX = ".ckpt"


def package_of(model: Any) -> Any:
    """Return the Lightning package whose LightningModule this is, or None for a plain module."""
    return next((package for package in PACKAGES.values() if isinstance(model, package.LightningModule)), None)


def train(run: Run) -> bytes | None:
    params = run.params
    os.environ.update({variable_of("detects_nan"): "1"} if params.terminate_on_nan else {})
    hvd.init()
    if params.random_seed is not None:
        torch.manual_seed(params.random_seed + hvd.rank())
    # A copy is trained, so that the model that goes back to the driver holds no Trainer.
    model, optimizer = copy.deepcopy((params.model, params.optimizer))
    package = package_of(model) or next(iter(PACKAGES.values()))
    module = model if package_of(model) else _wrap(package, run, model, optimizer)
    if hvd.rank() == 0 and (path := run.download_checkpoint(_SUFFIX)):
        module.load_state_dict(_load_earlier_run(run, path)["state_dict"])

    def convert(batch: Batch) -> Any:
        if module is not model:
            return batch
        return {name: to_tensor(column, model, True) for name, column in batch.items()}

    saver = _checkpoint_callback(package, run)
    trainer = package.Trainer(**_trainer_arguments(package, run, saver))
    training, validation = run.shards(hvd.rank(), hvd.size())
    trainer.fit(
        module,
        _Loader(training, convert, lambda: trainer.current_epoch),
        validation and _Loader(validation, convert, lambda: 0),
    )
    history = hvd.average_metrics({name: float(value) for name, value in trainer.logged_metrics.items()})
    if hvd.rank():
        return None
    _upload(run, saver)
    if saver.monitor and saver.best_model_path:
        module.load_state_dict(torch.load(saver.best_model_path, "cpu", weights_only=False)["state_dict"])
    params.model.load_state_dict(model.state_dict())
    return cloudpickle.dumps({"model": params.model.eval(), "input_shapes": params.input_shapes, "history": history})


def _load_earlier_run(run: Run, path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:  # Lightning also saves the script's own objects, such as its hyperparameters.
        return torch.load(io.BytesIO(run.read_pickled_checkpoint(_SUFFIX)), "cpu", weights_only=False)


class _Loader:
    def __init__(self, shard: Shard, convert: Callable[[Batch], Any], epoch: Callable[[], int]) -> None:
        self._shard, self._convert, self._epoch = shard, convert, epoch

    def __len__(self) -> int:
        return self._shard.steps

    def __iter__(self) -> Iterator[Any]:
        yield from map(self._convert, self._shard.epoch(self._epoch()))


def _callbacks_of(params: Any) -> list[Any]:
    return [*params.callbacks, *as_list((params.trainer_args or {}).get("callbacks") or [])]


def _checkpoint_callback(package: Any, run: Run) -> Any:
    """Return the script's own ModelCheckpoint, or a new one, set to keep its files in the run's folder.

    Of several, the first that monitors a value is used.
    """
    kind = package.callbacks.ModelCheckpoint
    given = [callback for callback in _callbacks_of(run.params) if isinstance(callback, kind)]
    saver = min(given or [kind()], key=lambda callback: callback.monitor is None)
    saver.dirpath = str(run.folder)
    saver.filename = run.checkpoint().name + ("" if saver.save_top_k == 1 else "-{epoch}-{step}")
    run.checkpoint(_SUFFIX).unlink(missing_ok=True)  # Lightning would number the new file after the resumed one.
    return saver


def _upload(run: Run, saver: Any) -> None:
    """Of several files that the callback keeps, a later fit() resumes the best, or else the latest."""
    chosen, resumed = saver.best_model_path or saver.last_model_path, run.checkpoint(_SUFFIX)
    if chosen and Path(chosen) != resumed:
        shutil.copyfile(chosen, resumed)
    run.upload()


def _next_version(run: Run) -> int:
    """The local folder starts empty, so Lightning's own choice would overwrite an earlier fit()'s log in the store."""
    logs = run.store.get_logs_path(run.run_id)
    return next(number for number in itertools.count() if not (logs and run.store.exists(f"{logs}/version_{number}")))


def _trainer_arguments(package: Any, run: Run, saver: Any) -> dict[str, Any]:
    params = run.params

    class EstimatorCallback(package.Callback):
        def on_fit_start(self, trainer: Any, _: Any) -> None:
            for optimizer in trainer.optimizers:
                scale_learning_rate(optimizer.param_groups, hvd.size())
            for config in trainer.lr_scheduler_configs:
                _scale_scheduler(config.scheduler)

        def on_train_epoch_start(self, trainer: Any, _: Any) -> None:
            if hvd.rank() == 0:  # Lightning saves after all other callbacks, so the last epoch's file goes now.
                _upload(run, saver)

    gpu = None if params.num_gpus == 0 else run.gpu(hvd.local_rank(), accelerator.device_count())
    logs = str(run.folder / run.store.get_logs_subdir())
    own = {
        "strategy": HorovodStrategy(compression=params.gradient_compression or hvd.Compression.none),
        "accelerator": "cpu" if gpu is None else ACCELERATOR,
        "devices": 1 if gpu is None else [gpu],
        "max_epochs": params.epochs,
        "accumulate_grad_batches": params.backward_passes_per_step,
        "logger": package.loggers.CSVLogger(logs, "", _next_version(run)) if params.logger is None else params.logger,
        "log_every_n_steps": params.log_every_n_steps,
        "default_root_dir": logs,
        "profiler": params.profiler,
        "num_sanity_val_steps": 0,
        "use_distributed_sampler": False,
        "enable_progress_bar": params.verbose > 0,
        "enable_model_summary": params.verbose > 0,
    }
    callbacks = [callback for callback in _callbacks_of(params) if callback is not saver]
    return own | dict(params.trainer_args or {}) | {"callbacks": [*callbacks, saver, EstimatorCallback()]}


def _scale_scheduler(scheduler: Any) -> None:
    """Scale the rates that a scheduler keeps for itself, and those of the schedulers that it chains."""
    for name, value in vars(scheduler).items():
        if name in ("base_lrs", "max_lrs"):
            setattr(scheduler, name, [rate * hvd.size() for rate in value])
        if isinstance(value, list | tuple):
            for inner in value:
                if isinstance(inner, torch.optim.lr_scheduler.LRScheduler):
                    _scale_scheduler(inner)


def _wrap(package: Any, run: Run, model: torch.nn.Module, optimizer: Any) -> Any:
    """Return a LightningModule that trains a plain module with the Estimator's loss and optimizer."""
    objective = Objective(run.params)

    class PlainModule(package.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def configure_optimizers(self) -> Any:
            objective.prepare(model)
            return optimizer_for(model, optimizer)

        def training_step(self, batch: Batch) -> Any:
            return self._loss(batch, "train_loss")

        def validation_step(self, batch: Batch) -> Any:
            return self._loss(batch, "val_loss")

        def _loss(self, batch: Batch, name: str) -> Any:
            inputs, labels, weights = objective.tensors_of(batch, model)
            loss = objective.loss(*objective.align(model(*inputs), labels), weights)
            self.log(name, loss, on_step=False, on_epoch=True, batch_size=len(labels[0]), sync_dist=True)
            return loss

    return PlainModule()
