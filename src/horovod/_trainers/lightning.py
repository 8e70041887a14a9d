"""The state of a Lightning Trainer, under either name of the package, and its checkpoint file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from horovod._trainers.framework import Framework, with_options
from horovod._trainers.loaders import start_persistent_workers
from horovod._trainers.records import Record

_SHARDING_STRATEGIES = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}
_LOG_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")
_REDUCTIONS = ("mean", "sum", "max", "min")


class Lightning(Framework):
    name = "Lightning"
    FILE = "lightning.ckpt"

    def __init__(self, trainer: Any, library: str) -> None:
        super().__init__(trainer)
        self.library = library
        self._has_validated = False

    def model(self) -> nn.Module:
        return self.trainer.lightning_module

    def wrapped_model(self) -> nn.Module:
        return self.trainer.strategy.model

    def optimizers(self) -> list[Any]:
        return list(self.trainer.optimizers)

    def schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.trainer.lr_scheduler_configs]

    def step(self) -> int:
        return int(self.trainer.global_step)

    def loaders(self) -> list[Any]:
        return list(self.trainer.fit_loop._combined_loader.flattened)

    def is_sharded(self) -> bool:
        strategies = {kind.__name__ for kind in type(self.trainer.strategy).__mro__}
        return bool(strategies & _SHARDING_STRATEGIES) or super().is_sharded()

    def settings(self) -> dict[str, Any]:
        trainer = self.trainer
        settings = {
            "fixed.accumulate_grad_batches": trainer.accumulate_grad_batches,
            "length.max_epochs": trainer.max_epochs,
            "length.max_steps": trainer.max_steps,
            "script.gradient_clip_val": trainer.gradient_clip_val,
            "script.precision": trainer.precision,
        }
        if not trainer.reload_dataloaders_every_n_epochs:  # Otherwise these may differ from one epoch to the next.
            settings["fixed.batches"] = trainer.num_training_batches
            settings["fixed.batch_size"] = [getattr(loader, "batch_size", None) for loader in self.loaders()]
        for kind, owner in ("model", trainer.lightning_module), ("data", trainer.datamodule):
            settings |= {f"script.{kind}.{name}": value for name, value in getattr(owner, "hparams", {}).items()}
        return settings

    def own_state(self) -> Any:
        """The sums behind self.log(on_epoch=True), which a scheduler or early stopping may read at the epoch's end."""
        sums = []
        for result in self.trainer.fit_loop.epoch_loop._results.values():
            meta = result.meta
            if result.is_tensor and meta.on_epoch and not result.has_reset and meta.reduce_fx.__name__ in _REDUCTIONS:
                options = {name: getattr(meta, name) for name in _LOG_OPTIONS}
                options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
                rows = result.cumulated_batch_size if meta.is_mean_reduction else None
                sums.append((options, meta.reduce_fx.__name__, result.value, rows))
        return sums

    def _restore_sums(self, sums: Any) -> None:
        strategy, results = self.trainer.strategy, self.trainer.fit_loop.epoch_loop._results
        for options, reduction, value, rows in sums:
            value = value.to(strategy.root_device)
            reduce_fx = getattr(torch, reduction)
            results.log(value=value, reduce_fx=reduce_fx, sync_dist_fn=strategy.reduce, batch_size=1, **options)
            result = results[f"{options['fx']}.{options['name']}"]
            result.value = value.clone()
            if rows is not None:
                result.cumulated_batch_size = rows.to(strategy.root_device)

    def loop_state(self) -> dict[str, Any]:
        trainer, loop = self.trainer, self.trainer.fit_loop
        self._has_validated |= loop.epoch_loop.val_loop._has_run
        return self.common_loop_state() | {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "fit_loop": loop.state_dict(),
            "callbacks": {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())},
            "precision": trainer.precision_plugin.state_dict(),
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule is not None else {},
            "metrics": trainer._logger_connector._callback_metrics,
            "first_batch": trainer._logger_connector._first_loop_iter,  # An epoch's first batch empties the sums.
            "should_stop": trainer.should_stop,
            "accumulated_batches": trainer.accumulate_grad_batches,
            "fetcher": (loop._data_fetcher.fetched, loop._data_fetcher.done),
            "reloaded_at": loop._last_train_dl_reload_epoch,
            "has_validated": self._has_validated,
        }

    def restore(self, loop: dict[str, Any], own: Any, may_stop: bool) -> None:
        trainer, fit_loop = self.trainer, self.trainer.fit_loop
        self.restore_common(loop)
        self._restore_sums(own)
        metrics = {name: value.to(trainer.strategy.root_device) for name, value in loop["metrics"].items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        trainer._logger_connector._first_loop_iter = loop["first_batch"]
        trainer.should_stop = may_stop and loop["should_stop"]
        trainer.accumulate_grad_batches = loop["accumulated_batches"]
        fit_loop._data_fetcher.fetched, fit_loop._data_fetcher.done = loop["fetcher"]
        fit_loop._last_train_dl_reload_epoch = loop["reloaded_at"]
        self._has_validated, validation = loop["has_validated"], fit_loop.epoch_loop.val_loop
        if self._has_validated:
            trainer.validating = True
            validation.setup_data()
            trainer.training = True
            start_persistent_workers(getattr(validation._combined_loader, "flattened", ()))

    def save(self, folder: Path | None, loop: dict[str, Any], records: list[Record]) -> None:
        trainer = self.trainer
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint |= {"epoch": loop["epoch"], "global_step": loop["global_step"], "lr_schedulers": loop["schedulers"]}
        checkpoint["loops"]["fit_loop"], checkpoint["callbacks"] = loop["fit_loop"], loop["callbacks"]
        if states := checkpoint.get("optimizer_states"):
            checkpoint["optimizer_states"] = list(map(with_options, states, loop["options"]))
        for owner, state in (trainer.precision_plugin, loop["precision"]), (trainer.datamodule, loop["datamodule"]):
            if state:
                checkpoint[type(owner).__qualname__] = state
        if folder is not None and self.is_sharded():
            trainer.strategy.save_checkpoint(checkpoint, folder / self.FILE)
        elif folder is not None:
            torch.save(checkpoint, folder / self.FILE)
