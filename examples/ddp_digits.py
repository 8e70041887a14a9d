"""Train the CNN of digits.py with plain PyTorch DDP, on the roundel back end of torch.distributed.

horovodrun -np 2 python examples/ddp_digits.py
torchrun --standalone --nproc-per-node 2 examples/ddp_digits.py
"""

import argparse

import torch
import torch.distributed as dist
from digits import build_model, load_data
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import horovod.torch  # noqa: F401 (PyTorch 2.14 finds the back end without this import)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=12)
    args = parser.parse_args()

    dist.init_process_group("roundel")
    torch.manual_seed(0)
    training, held_out = load_data(seed=0)
    model = nn.parallel.DistributedDataParallel(build_model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    sampler: DistributedSampler = DistributedSampler(training)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(training, batch_size=32, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    if dist.get_rank() == 0:
        images, labels = held_out.tensors
        print(f"held-out accuracy: {(model.module(images).argmax(dim=1) == labels).float().mean():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
