"""The state of a Hugging Face Trainer, and its checkpoint folder."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from horovod._core import accelerator, session
from horovod._errors import ArgumentError
from horovod._trainers import adapters
from horovod._trainers.framework import Framework, with_options
from horovod._trainers.loaders import start_persistent_workers
from horovod._trainers.records import Record, section
from horovod._trainers.settings import NEW_RUN

_FIXED = ("train_batch_size", "gradient_accumulation_steps", "dataloader_drop_last", "train_sampling_strategy")
_LENGTH = ("num_train_epochs", "max_steps")
_SCRIPTS = (
    *("seed", "data_seed", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha", "fp16", "bf16", "dataloader_num_workers"),
)
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


class HuggingFace(Framework):
    name, library = "Hugging Face's Trainer", "transformers"

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.epoch = 0
        self.skipped_batches = 0  # that the Trainer left out of this epoch, as it resumed the script's own checkpoint
        self._frozen_samples: dict[str, torch.Tensor] = {}

    def model(self) -> nn.Module:
        return self.trainer.model

    def wrapped_model(self) -> nn.Module:
        return self.trainer.model_wrapped

    def optimizers(self) -> list[Any]:
        return [self.trainer.optimizer]

    def schedulers(self) -> list[Any]:
        return [self.trainer.lr_scheduler] if hasattr(self.trainer.lr_scheduler, "state_dict") else []

    def step(self) -> int:
        return int(self.trainer.state.global_step)

    def is_sharded(self) -> bool:
        trainer = self.trainer
        return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or super().is_sharded()

    def model_settings(self) -> dict[str, Any]:
        """The Trainer loads weights without insisting that they fit."""
        if self.trainer.is_fsdp_enabled or self.trainer.is_deepspeed_enabled:
            return {}
        return {"fixed.weights": {name: list(weight.shape) for name, weight in self.model().named_parameters()}}

    def settings(self) -> dict[str, Any]:
        kinds, data = {"fixed": _FIXED, "length": _LENGTH, "script": _SCRIPTS}, self.trainer.train_dataset
        settings = {f"{kind}.{name}": getattr(self.trainer.args, name, None) for kind in kinds for name in kinds[kind]}
        with contextlib.suppress(TypeError):
            settings["fixed.rows"] = len(data)
        return settings | self.model_settings()

    def _stateful_callbacks(self) -> list[Any]:
        exportable = sys.modules["transformers.trainer_callback"].ExportableState
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, exportable)]

    def own_state(self) -> Any:
        return self.trainer._tr_loss, self.trainer.current_flos

    def loop_state(self) -> dict[str, Any]:
        trainer, scaler = self.trainer, self.trainer.accelerator.scaler
        state = {field.name: getattr(trainer.state, field.name) for field in dataclasses.fields(trainer.state)}
        # The history only grows, so its length stands for it, and a long one costs nothing.
        state |= {"log_history": len(trainer.state.log_history), "stateful_callbacks": None}
        return self.common_loop_state() | {
            "state": state,
            "control": dict(vars(trainer.control)),
            "callbacks": [(type(each).__name__, each.state()) for each in self._stateful_callbacks()],
            "counters": {name: getattr(trainer, name) for name in _COUNTERS if hasattr(trainer, name)},
            "scaler": scaler and scaler.state_dict(),
            "epoch": self.epoch,
            "skipped_batches": self.skipped_batches,
            "persistent_loaders": list(getattr(trainer, "_eval_dataloaders", ())),
        }

    def load_beside_frozen_base(self, folder: Path) -> bool:
        """Return False if the checkpoint is not one of a model with adapters, so that the Trainer is to load it."""
        if not adapters.is_in(folder):
            return False
        self._frozen_samples = adapters.load(folder, self.model())
        return True

    def _refuse_another_base(self) -> None:
        changed = adapters.changed(self.model(), self._frozen_samples)
        if changed and session.current().settings.changed_settings != "new":
            raise ArgumentError(
                f"A checkpoint of a PEFT model holds no frozen weights, and {len(changed)} of them, such as "
                f"{changed[0]}, are not what the job had. Load the same base model, and call set_seed() before making "
                f"it, or pass --changed-settings new to go on in spite of that. {NEW_RUN}"
            )

    def restore(self, loop: dict[str, Any], own: Any, may_stop: bool) -> None:
        trainer, state = self.trainer, loop["state"]
        self._refuse_another_base()
        self.restore_common(loop)
        trainer._tr_loss.copy_(own[0])
        trainer.current_flos = own[1]
        vars(trainer).update(loop["counters"])
        del trainer.state.log_history[state["log_history"] :]
        vars(trainer.control).update(loop["control"])
        stopped_early = (
            may_stop and loop["control"]["should_training_stop"] and state["global_step"] < state["max_steps"]
        )
        trainer.control.should_training_stop = stopped_early or state["global_step"] >= trainer.state.max_steps
        saved = list(loop["callbacks"])
        for callback in self._stateful_callbacks():
            if found := next((pair for pair in saved if pair[0] == type(callback).__name__), None):
                saved.remove(found)
                vars(callback).update(found[1].get("attributes", {}))
        for key in loop["persistent_loaders"]:
            start_persistent_workers([trainer.get_eval_dataloader(None if key == "eval" else key)])

    def save(self, folder: Path | None, loop: dict[str, Any], records: list[Record]) -> None:
        trainer = self.trainer
        if folder is None:
            return
        if self.is_sharded():
            trainer.save_model(str(folder), _internal_call=True)
            trainer._save_optimizer_and_scheduler(str(folder))
            if trainer.args.process_index != 0:
                return
        else:
            self._save_model(folder)
            torch.save(with_options(trainer.optimizer.state_dict(), loop["options"][0]), folder / "optimizer.pt")
        for scheduler in loop["schedulers"]:
            torch.save(scheduler, folder / "scheduler.pt")
        if loop["scaler"] is not None:
            torch.save(loop["scaler"], folder / "scaler.pt")
        self._state_at(loop).save_to_json(str(folder / "trainer_state.json"))
        for number, record in enumerate(records):
            random = section(record, "random")
            random["cpu"] = random.pop("torch")
            if "cuda" in random and len(records) > 1:
                random["cuda"] = [random["cuda"]] * accelerator.device_count()
            torch.save(random, folder / (f"rng_state_{number}.pth" if len(records) > 1 else "rng_state.pth"))

    def _save_model(self, folder: Path) -> None:
        trainer, model = self.trainer, self.model()
        has_own_loader = type(trainer)._load_from_checkpoint.__module__ != "transformers.trainer"
        if has_adapters := hasattr(model, "peft_config"):
            adapters.save(folder, model, trainer.optimizer)
        if has_own_loader or has_adapters:
            with _saving_on_any_rank(trainer.args):
                trainer._save(str(folder))
            return
        # The Trainer reads this file as it does safetensors, which cannot hold tied weights or extra state.
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        if hasattr(getattr(model, "config", None), "save_pretrained"):
            model.config.save_pretrained(str(folder))  # type: ignore[union-attr, operator]

    def _state_at(self, loop: dict[str, Any]) -> Any:
        by_name: dict[str, list[Any]] = {"TrainerControl": [{"args": loop["control"], "attributes": {}}]}
        for name, state in loop["callbacks"]:
            by_name.setdefault(name, []).append(state)
        callbacks = {name: states if len(states) > 1 else states[0] for name, states in by_name.items()}
        history = self.trainer.state.log_history[: loop["state"]["log_history"]]
        return type(self.trainer.state)(**loop["state"] | {"log_history": history, "stateful_callbacks": callbacks})


@contextlib.contextmanager
def _saving_on_any_rank(arguments: Any) -> Iterator[None]:
    """The Trainer and its models each save only on rank 0, which may be the one that is lost."""
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    stand_ins = [
        (type(arguments), "should_save", True),
        (model_class, "should_save_on_this_rank", lambda _, is_main_process: is_main_process),
    ]
    with contextlib.ExitStack() as undo:
        for kind, name, stand_in in stand_ins:
            if owner := next((base for base in kind.__mro__ if name in vars(base)), None):
                undo.callback(setattr, owner, name, vars(owner)[name])
                setattr(owner, name, stand_in)
        yield
