"""One rank of the recovery benchmark: the time from a SIGKILL to the survivors' next finished step."""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn

import horovod.torch as hvd
from figures import ROUNDEL, publish

WIDTH, LAYERS, STEPS_BEFORE = 256, 16, 10  # 4 MB of weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="where the victim leaves the time of its death")
    args = parser.parse_args()

    hvd.init()
    first_size = hvd.size()
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.01, 0.9), model.named_parameters())

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> float:
        while True:
            optimizer.zero_grad()
            loss = model(torch.randn(32, WIDTH)).square().mean()
            if state.step == STEPS_BEFORE and (hvd.rank(), hvd.size()) == (0, first_size):
                args.record.write_text(repr(time.monotonic()))  # the hosts share a kernel, and so this clock
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            if hvd.size() < first_size:
                return max(hvd.allgather_object(time.monotonic()))
            state.step += 1
            state.commit()

    stepped = train(hvd.elastic.TorchState(model, optimizer, step=0))
    if hvd.rank() == 0:
        publish({f"kill to step, {hvd.size()} left (ms)": {ROUNDEL: (stepped - float(args.record.read_text())) * 1e3}})


if __name__ == "__main__":
    main()
