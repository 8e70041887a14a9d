"""One rank of a Hugging Face Trainer script that loses a worker every 15 s. See useful_time.py.

Under Roundel the script does nothing to recover. Under torchrun it saves often, and resumes from its last checkpoint.
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from useful_time import Trial

SAVE_STEPS = 10  # A kill then repeats about a quarter of a second of steps.

trial = Trial()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        trial.work(rank, size)
        return {"loss": self.layer(rows).square().mean()}


class Clock(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if rank == 0:
            trial.note(state.global_step * size)
        dist.broadcast(goes_on := torch.tensor(float(trial.goes_on())), 0)
        control.should_training_stop = not goes_on


def last_whole_checkpoint() -> str | None:
    states = trial.folder.glob("output/checkpoint-*/trainer_state.json")  # Trainer writes this file last.
    folders = [state.parent for state in states if state.stat().st_size]
    return str(max(folders, key=lambda folder: int(folder.name.split("-")[1]))) if folders else None


if trial.is_under_torchrun:
    # The launcher's store outlives a restart, and still has the addresses of the dead ranks.
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], next(dist.rendezvous("env://"))[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
arguments = TrainingArguments(
    str(trial.folder / "output"),
    max_steps=1_000_000,
    per_device_train_batch_size=8,
    save_strategy="steps" if trial.saves_itself else "no",
    save_steps=SAVE_STEPS,
    logging_strategy="no",
    disable_tqdm=True,
    use_cpu=True,
    ddp_find_unused_parameters=False,
)
data = [{"rows": row} for row in torch.randn(4096, 256, generator=torch.Generator().manual_seed(0))]
trainer = Trainer(Model(), arguments, train_dataset=data, callbacks=[Clock()])
trainer.train(resume_from_checkpoint=last_whole_checkpoint() if trial.saves_itself else None)
if trial.is_under_torchrun:
    dist.barrier()
    os._exit(0)  # Plain PyTorch on Gloo can abort as Python ends, even after destroy_process_group().
