"""Fit a line when each rank has a different amount of data, with hvd.join().

horovodrun -np 2 python examples/uneven_data.py
"""

import argparse

import torch
from torch import nn

import horovod.torch as hvd

TRUE_WEIGHTS = torch.tensor([[2.0, -3.0, 0.5]])
BATCH_SIZE = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batches", type=int, default=10, help="rank r has r + 1 times as many")
    args = parser.parse_args()

    hvd.init()
    torch.manual_seed(hvd.rank())
    batches = torch.randn(args.batches * (hvd.rank() + 1), BATCH_SIZE, TRUE_WEIGHTS.numel())

    model = nn.Linear(TRUE_WEIGHTS.numel(), 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)

    for _ in range(args.epochs):
        for inputs in batches:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), inputs @ TRUE_WEIGHTS.T).backward()
            optimizer.step()
        # A rank that has joined takes no more steps, so it catches up with the one that went on longest.
        last = hvd.join()
        hvd.broadcast_parameters(model.state_dict(), root_rank=last)
        hvd.broadcast_optimizer_state(optimizer, root_rank=last)

    print(f"rank {hvd.rank()} had {len(batches)} batches, and found {model.weight[0].tolist()}")


if __name__ == "__main__":
    main()
