"""Fit a line in a job that loses its rank 0 on the way, and still trains each sample once an epoch.

horovodrun -np 2 --min-np 1 -H 127.0.0.1:1,127.0.0.2:1 python examples/elastic.py --kill-at-step 30
"""

import argparse
import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import horovod.torch as hvd

TRUE_WEIGHTS = torch.tensor([[2.0, -3.0, 0.5]])
SAMPLES, BATCH_SIZE, RATE = 640, 16, 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--kill-at-step", type=int, help="the first rank 0 kills itself before this step")
    args = parser.parse_args()

    hvd.init()
    inputs = torch.randn(SAMPLES, TRUE_WEIGHTS.numel(), generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs @ TRUE_WEIGHTS.T)
    sampler = hvd.elastic.ElasticSampler(data)
    loader = DataLoader(data, BATCH_SIZE, sampler=sampler)

    model = nn.Linear(TRUE_WEIGHTS.numel(), 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE * hvd.size(), momentum=0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, step=0, samples=0)
    is_doomed = hvd.rank() == 0

    def rescale_rate() -> None:
        for group in optimizer.param_groups:
            group["lr"] = RATE * hvd.size()

    # Called again after each reset, so it takes its place in the training from `state` alone.
    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while state.epoch < args.epochs:
            sampler.set_epoch(state.epoch)
            for number, (rows, targets) in enumerate(loader):
                if is_doomed and state.step == args.kill_at_step:
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                nn.functional.mse_loss(model(rows), targets).backward()
                optimizer.step()
                sampler.record_batch(number, BATCH_SIZE)
                state.step += 1
                state.samples += len(rows) * hvd.size()
                state.commit()
            if hvd.rank() == 0:
                error = (model.weight - TRUE_WEIGHTS).abs().max()
                print(f"epoch {state.epoch}: {state.samples} samples, now at size {hvd.size()}, error {error:.4f}")
            state.epoch, state.samples = state.epoch + 1, 0
            state.commit()

    state.register_reset_callbacks([rescale_rate])
    train(state)


if __name__ == "__main__":
    main()
