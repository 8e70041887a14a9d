"""A Hugging Face or Lightning script that knows nothing of recovery, and that stops itself where a test tells it to.

Its options are in the variable TRAINEE, so that the command stays the same. `faults` has an entry for each start of the
job in this folder: a rank, a place in the loop, the count of visits to it, a signal, and perhaps a delay.
"""

import importlib
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn

FRAMEWORK, RANK = sys.argv[1], int(os.environ["RANK"])
OPTIONS = json.loads(os.environ["TRAINEE"])
option = OPTIONS.get
EPOCHS, DEVICE = option("epochs", 3), option("device", "cpu")


def tally(name):
    with open(f"{name}-{RANK}", "a") as file:
        file.write(".")
        return file.tell()


FAULT = [*option("faults", []), *[None] * 99][tally("starts") - 1]
visits = 0


def reach(place):
    global visits
    if FAULT and FAULT[:2] == [RANK, place]:
        visits += 1
        if visits == FAULT[2] and FAULT[3] == "error":
            raise ValueError("the script fails")
        if visits == FAULT[2] and FAULT[4:]:
            threading.Timer(FAULT[4], os.kill, (os.getpid(), getattr(signal, FAULT[3]))).start()
        elif visits == FAULT[2]:
            os.kill(os.getpid(), getattr(signal, FAULT[3]))
    if place == "step end" and option("hook_draws"):
        torch.rand(1)


class Net(nn.Module):
    """Every generator, a buffer and a module's extra state all reach the weights."""

    def __init__(self):
        super().__init__()
        width = option("width", 8)
        normalization = nn.BatchNorm1d(width) if DEVICE == "cpu" else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(4, width), normalization, nn.Dropout(0.2), nn.Linear(width, 1))
        self.register_buffer("level", torch.zeros(()), persistent=False)
        self.passes = 0

    def get_extra_state(self):
        return torch.tensor(self.passes)

    def set_extra_state(self, state):
        self.passes = int(state)

    def forward(self, rows, labels=None):
        if self.training:
            self.passes += 1
            self.level += rows.mean().detach() / 10
            tally("batches")
        loss = (self.layers(rows + self.level) - rows[:, :1].sin()).square().mean()
        reach("forward" if self.training else "evaluation")
        if self.training and self.passes >= option("nan_from", 10**6):
            loss = loss * float("nan")
        return {"loss": loss * (1 + (random.random() + np.random.rand()) / 10 + self.passes / 1000)}


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(option("data_seed", 0)))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if option("language_model"):
            return dict.fromkeys(("input_ids", "labels"), (self.rows[index] * 99).long() % 16)
        noise = 0 if option("persistent") else torch.randn(4) / 10 + random.random() / 10
        return {"rows": self.rows[index] + noise, "labels": torch.zeros(())}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        order = random.SystemRandom() if option("stream") == "new each time" else random.Random(RANK)
        rows = Rows(40).rows
        return ({"rows": rows[index], "labels": torch.zeros(())} for index in order.sample(range(40), 40))


def training_data():
    return Stream() if option("stream") else Rows(20 * int(os.environ["WORLD_SIZE"]))  # 5 batches for each rank


def watch_updates(optimizer):
    optimizer.register_step_post_hook(lambda *_: reach("update"))
    return optimizer


def train_with_transformers(net):
    import transformers

    class Hooks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            reach("averaged")

        def on_step_end(self, *_, **__):
            reach("step end")

        def on_epoch_end(self, *_, **__):
            reach("epoch end")

    arguments = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=option("batch", 4),
        gradient_accumulation_steps=2,
        num_train_epochs=EPOCHS,
        max_steps=option("max_steps", -1),
        lr_scheduler_type=option("schedule", "cosine"),
        warmup_steps=option("warm_up", 0),
        eval_strategy="epoch",
        save_strategy="epoch" if option("stops_early") else "no",
        load_best_model_at_end=option("stops_early", False),
        greater_is_better=True,  # So the loss, as it falls, soon stops a job that stops early.
        logging_steps=2,
        dataloader_num_workers=option("workers", 0),
        dataloader_persistent_workers=option("persistent", False),
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    optimizer = watch_updates(torch.optim.AdamW(net.parameters(), option("rate", 0.01), foreach=False))
    callbacks = [Hooks(), *[transformers.EarlyStoppingCallback(2)] * option("stops_early", False)]

    class WithOwnLoader(transformers.Trainer):
        def _load_from_checkpoint(self, folder):
            assert Path(folder, "model.safetensors").exists()
            super()._load_from_checkpoint(folder)

    kind = WithOwnLoader if option("subclass") else transformers.Trainer
    trainer = kind(net, arguments, None, training_data(), Rows(16), callbacks=callbacks, optimizers=(optimizer, None))
    if option("scaler"):
        trainer.accelerator.scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
    torch.manual_seed(RANK)
    trainer.train(option("own_checkpoint"))
    return [[entry["step"], entry.get("loss"), entry.get("eval_loss")] for entry in trainer.state.log_history]


def language_model(kind):
    """A model of transformers' own, which saves itself. Beside an adapter, its norms are trained too."""
    import transformers

    torch.manual_seed(option("base_seed", 0))
    config = transformers.GPT2Config(vocab_size=16, n_positions=4, n_embd=8, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.register_forward_hook(lambda head, *_: reach("forward" if head.training else "evaluation"))
    if kind != "whole":
        import peft

        adapter = peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
        if kind == "get_peft_model":
            model = peft.get_peft_model(model, adapter)
        else:
            model.add_adapter(adapter)
        for name, weight in model.named_parameters():
            weight.requires_grad |= "ln_" in name
    return model


def train_with_lightning(net):
    package = importlib.import_module(FRAMEWORK)

    class Module(package.LightningModule):
        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("held_out", self.net(**batch)["loss"], sync_dist=True)

        def on_before_optimizer_step(self, _):
            reach("averaged")

        def on_train_batch_end(self, *_):
            reach("step end")

        def on_train_epoch_end(self):
            reach("epoch end")
            if option("hook_shrinks"):
                self.net.layers[0].weight.data.mul_(0.9)

        def configure_optimizers(self):
            optimizer = watch_updates(torch.optim.Adam(self.parameters(), option("rate", 0.01)))
            each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.9, patience=0)
            return [optimizer], [
                {"scheduler": each_step, "interval": "step"},
                {"scheduler": plateau, "monitor": "loss"},
            ]

    strategy, plugins = option("strategy", "auto"), []
    if strategy in ("horovod", "sharded"):
        strategy = importlib.import_module("horovod.lightning").HorovodStrategy(shard_state=strategy == "sharded")
    if option("scaler"):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        plugins = [package.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    trainer = package.Trainer(
        accelerator="cpu",
        strategy=strategy,
        plugins=plugins,
        max_epochs=EPOCHS,
        max_steps=option("max_steps", -1),
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=option("stops_early", False),
        callbacks=[package.callbacks.EarlyStopping("held_out", patience=2, mode="max")] * option("stops_early", False),
        enable_model_summary=False,
    )
    module = Module()
    module.net = net
    loading = {"num_workers": option("workers", 0), "persistent_workers": option("persistent", False)}
    loader = torch.utils.data.DataLoader(training_data(), option("batch", 4), not option("stream"), **loading)
    torch.manual_seed(RANK)
    trainer.fit(module, loader, torch.utils.data.DataLoader(Rows(16), 4, **loading), ckpt_path=option("own_checkpoint"))
    return [trainer.global_step, {name: float(value) for name, value in trainer.callback_metrics.items()}]


if option("state_first"):
    hvd = importlib.import_module("horovod.torch")
    hvd.init()
    hvd.elastic.run(lambda state: state.commit())(hvd.elastic.TorchState(nn.Linear(1, 1)))
torch.manual_seed(0), random.seed(RANK), np.random.seed(RANK)
results = []
for fold in option("folds", [0]):
    net = language_model(option("language_model")) if option("language_model") else Net()
    history = (train_with_transformers if FRAMEWORK == "transformers" else train_with_lightning)(net)
    values = {name: value.tolist() for name, value in [*net.state_dict().items(), *net.named_buffers()]}
    results.append({"fold": fold, "values": values, "history": history})
Path(f"result-{RANK}.json").write_text(json.dumps(results))
