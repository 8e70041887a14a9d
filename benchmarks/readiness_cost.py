"""One rank of the benchmark of what a Trainer or a Lightning script pays at each step for being ready to recover.

The difference between whole steps is far below a shared machine's noise. So this adds up the CPU time of all that
recovery runs in a step. Its waits for other ranks are shown apart, since most of them only move a wait that the next
allreduce would have had.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import horovod.torch as hvd
from figures import ROUNDEL, Table, publish
from horovod._patches.wrapping import wrap
from horovod._trainers import Recovery, place
from models import CLASSES, MODELS

WARM_UP_STEPS, STEPS = 3, 20

spent = {"cpu": 0.0, "wall": 0.0}
readings: list[tuple[float, float, float]] = []  # the clock and both sums, at the end of each step


def timed(original: Callable[..., Any], *arguments: Any) -> Any:
    cpu, wall = time.thread_time(), time.perf_counter()
    result = original(*arguments)
    spent["cpu"] += time.thread_time() - cpu
    spent["wall"] += time.perf_counter() - wall
    if original.__name__ == "after_step":
        readings.append((time.perf_counter(), spent["cpu"], spent["wall"]))
    return result


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.model(rows), labels)}


def with_transformers(model: nn.Module, data: list[Any], batch: int, folder: str) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    options = {"num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    trainer = Trainer(model, TrainingArguments(folder, per_device_train_batch_size=batch, **options), None, data)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def with_lightning(model: nn.Module, data: list[Any], batch: int, folder: str) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, rows: dict[str, torch.Tensor]) -> torch.Tensor:
            return self.model(**rows)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    module = Module()
    module.model = model
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True, default_root_dir=folder)
    trainer.fit(module, torch.utils.data.DataLoader(data, batch, shuffle=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=MODELS)
    args = parser.parse_args()
    for name in ("before_update", "after_step"):
        wrap(Recovery, name, timed)
    wrap(place.DataPlace, "fetch", timed)  # This counts the loading too, which is small, since the rows are in memory.
    torch.set_num_threads(1)
    table: Table = {}
    with tempfile.TemporaryDirectory() as own_folder:
        hvd.init()
        folder = os.environ["ROUNDEL_CHECKPOINT_DIR"] = hvd.broadcast_object(own_folder)
        for workload in args.workloads:
            for name, train in ("Trainer", with_transformers), ("Lightning", with_lightning):
                model, (batch, *shape) = MODELS[workload]()
                count = batch * hvd.size() * (WARM_UP_STEPS + STEPS)
                data = [{"rows": torch.randn(shape), "labels": torch.randint(CLASSES, ())} for _ in range(count)]
                readings.clear()
                train(Classifier(model), data, batch, folder)
                step, cpu, wall = ((b - a) / STEPS for a, b in zip(readings[-1 - STEPS], readings[-1], strict=True))
                figures = {
                    "step (ms)": step * 1e3,
                    "readiness (us)": cpu * 1e6,
                    "readiness (per mille)": cpu / step * 1e3,
                    "with its waits, on the slowest rank (per mille)": min(hvd.allgather_object(wall)) / step * 1e3,
                }
                table |= {f"{workload}, {name}, {figure}": {ROUNDEL: value} for figure, value in figures.items()}
        hvd.barrier()
    if hvd.rank() == 0:
        publish(table)


if __name__ == "__main__":
    main()
