"""An ordinary elastic script, with no code for checkpoints. Its arguments are a JSON object of options."""

import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch import nn

import horovod.torch as hvd

SAMPLES, BATCH = 48, 2


class Augmented:
    def __getitem__(self, row):
        return row, (torch.rand(4) + random.random() + np.random.rand()).float()


def main(
    epochs=2,
    width=8,
    sharded=False,
    pause=0.0,
    stop_at=None,
    how="SIGKILL",
    who=None,
    commit_every=1,
    ballast=0,
    loaders=0,
    keeps_loaders=False,
    disk_seconds=0.0,
):
    hvd.init()
    flush = os.fsync
    os.fsync = lambda descriptor: (time.sleep(disk_seconds * (os.fstat(descriptor).st_size > 2**13)), flush(descriptor))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.Linear(width, 1))
    model.register_buffer("ballast", torch.zeros(ballast))
    model.tally = nn.Parameter(torch.zeros(SAMPLES, dtype=torch.float64))  # counts how often each sample was trained
    inputs = torch.randn(SAMPLES, 4)
    adam = torch.optim.Adam([each for name, each in model.named_parameters() if name != "tally"], 0.01)
    adam = hvd.DistributedOptimizer(adam, model.named_parameters(), shard_state=sharded)
    counter = hvd.DistributedOptimizer(torch.optim.SGD([model.tally], 1.0), model.named_parameters(), op=hvd.Sum)
    schedule = torch.optim.lr_scheduler.MultiStepLR(adam, [5, 15], 0.5)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    loader = torch.utils.data.DataLoader(
        Augmented(), BATCH, sampler=sampler, num_workers=loaders, persistent_workers=keeps_loaders
    )
    torch.manual_seed(hvd.rank())
    random.seed(hvd.rank())
    np.random.seed(hvd.rank())
    noise = torch.Generator().manual_seed(hvd.rank())
    parts = {"counter": counter, "schedule": schedule, "sampler": sampler, "noise": hvd.elastic.PerRank(noise)}
    state = hvd.elastic.TorchState(model, adam, **parts, epoch=0, step=0, padding=0)

    @hvd.elastic.run
    def train(state):
        print(f"starts at step {state.step} on {hvd.size()} ranks", flush=True)
        first_step = state.step
        while state.epoch < epochs:
            sampler.set_epoch(state.epoch)
            for number, (rows, jitter) in enumerate(loader):
                model.zero_grad()
                batch = inputs[rows] + jitter + random.random() * torch.randn(4, generator=noise)
                (model[2](model[1](model[0](batch))).square().mean() - model.tally[rows].sum()).backward()
                for stepped in (adam, counter, schedule):
                    stepped.step()
                state.padding += max(0, sampler.processed_num + len(rows) * hvd.size() - SAMPLES)
                sampler.record_batch(number, BATCH)
                state.step += 1
                if state.step % commit_every == 0:
                    state.commit()
                    with open("commits", "a") as commits:
                        commits.write(f"{hvd.rank()} {os.getpid()} {state.step}\n")
                if state.step == stop_at and who in (None, hvd.rank()):
                    os.kill(os.getpid(), signal.Signals[how])
                    time.sleep(0 if commit_every == 1 else 30)
                time.sleep(pause)
            state.epoch += 1
            # A job that resumes at the end of an epoch has not trained yet, and Roundel refuses such a result.
            if hvd.broadcast_object(os.path.exists("finish")) and state.step > first_step:
                break

    train(state)
    adam.consolidate_state_dict()
    if hvd.rank() == 0:
        torch.save(state.state_dict()["values"], "result.pt")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
