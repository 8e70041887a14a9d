"""One rank of a job that loses a worker every 15 s. It measures the share of the time that went into kept steps.

A step sleeps, as a host does while its GPU works, so that ranks do not compete for cores. Roundel goes on without the
lost worker until its replacement is ready. Under torchrun all ranks start again, from a checkpoint of every step.
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import horovod.torch as hvd
from figures import publish

STEP_SECONDS, KILL_SECONDS, KILLS = 0.05, 15, 3


class Training:
    def __init__(self, folder: Path) -> None:
        self.folder, self.model = folder, nn.Linear(256, 256)

    def step(self, model: nn.Module, optimizer: torch.optim.Optimizer, rank: int, size: int) -> None:
        optimizer.zero_grad()
        time.sleep(STEP_SECONDS)
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        if rank == size - 1 and self.elapsed() > KILL_SECONDS / 2:
            mark = self.folder / f"kill-{int(self.elapsed() / KILL_SECONDS + 0.5)}"
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    def elapsed(self) -> float:
        if not (start := self.folder / "start").exists():
            start.touch()
        return time.time() - start.stat().st_mtime

    def note(self, batches: int) -> None:
        with open(self.folder / "log", "a") as log:
            print(self.elapsed(), batches, file=log)

    def report(self, name: str) -> None:
        rows = [tuple(map(float, line.split())) for line in (self.folder / "log").read_text().splitlines()]
        undisturbed = [row for row in rows if row[0] < KILL_SECONDS / 2]
        publish({"useful time (%)": {name: 100 * batches_per_second(rows) / batches_per_second(undisturbed)}})


def batches_per_second(rows: list[tuple[float, ...]]) -> float:
    return (rows[-1][1] - rows[0][1]) / (rows[-1][0] - rows[0][0])


def with_roundel(training: Training, name: str) -> None:
    hvd.init()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(training.model.parameters(), 0.01))

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while hvd.broadcast_object(training.elapsed() < KILLS * KILL_SECONDS):
            training.step(training.model, optimizer, hvd.rank(), hvd.size())
            state.batches += hvd.size()
            if hvd.rank() == 0:
                training.note(state.batches)
            state.commit()

    train(hvd.elastic.TorchState(training.model, optimizer, batches=0))
    if hvd.rank() == 0:
        training.report(name)


def with_torchrun(training: Training, name: str) -> None:
    # The launcher's store outlives a restart, and still has the addresses of the dead ranks.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    file, batches = training.folder / "checkpoint", 0
    if file.exists():
        weights, batches = torch.load(file)
        training.model.load_state_dict(weights)
    model = nn.parallel.DistributedDataParallel(training.model)
    optimizer, goes_on = torch.optim.SGD(model.parameters(), 0.01), torch.ones(1)
    while goes_on:
        training.step(model, optimizer, rank, size)
        batches += size
        if rank == 0:
            torch.save((training.model.state_dict(), batches), file.with_suffix(".new"))
            file.with_suffix(".new").replace(file)
            training.note(batches)
        dist.broadcast(goes_on.fill_(training.elapsed() < KILLS * KILL_SECONDS), 0)
    if rank == 0:
        training.report(name)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["roundel", "torchrun"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    (with_torchrun if args.name == "torchrun" else with_roundel)(Training(args.folder), args.name)
