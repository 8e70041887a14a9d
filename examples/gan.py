"""Train a GAN to draw points on a circle. Its two optimizers need no synchronize() and no special order.

horovodrun -np 2 python examples/gan.py
"""

import argparse
import math

import torch
from torch import nn
from torch.nn.functional import softplus

import horovod.torch as hvd

RADIUS = 2.0
NOISE = 2
SECTORS = 12


def real_points(count: int) -> torch.Tensor:
    angles = torch.rand(count) * math.tau
    return RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1) + 0.05 * torch.randn(count, 2)


def build_network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, outputs)
    )


def distribute(network: nn.Module, lr: float) -> torch.optim.Optimizer:
    hvd.broadcast_parameters(network.state_dict(), root_rank=0)
    optimizer = torch.optim.Adam(network.parameters(), lr=lr, betas=(0.5, 0.99))
    return hvd.DistributedOptimizer(optimizer, named_parameters=network.named_parameters())


@torch.no_grad()
def report(generator: nn.Module) -> None:
    points = hvd.allgather(generator(torch.randn(1000, NOISE)), name="points")
    distance = (points.norm(dim=1) - RADIUS).abs().mean()
    shares = torch.atan2(*points.T).histc(SECTORS, -math.pi, math.pi) / len(points)
    covered = int((shares > 0.25 / SECTORS).sum())
    if hvd.rank() == 0:
        print(f"mean distance from the circle {distance:.3f}, {covered} of {SECTORS} sectors covered")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=700)
    parser.add_argument("--batch-size", type=int, default=128, help="points on each rank")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    torch.manual_seed(args.seed * hvd.size() + hvd.rank())
    generator, discriminator = build_network(NOISE, 2), build_network(2, 1)
    generator_optimizer, discriminator_optimizer = distribute(generator, 0.001), distribute(discriminator, 0.004)

    report(generator)
    for _ in range(args.steps):
        real, fake = real_points(args.batch_size), generator(torch.randn(args.batch_size, NOISE))

        discriminator_optimizer.zero_grad()
        (softplus(-discriminator(real)) + softplus(discriminator(fake.detach()))).mean().backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        softplus(-discriminator(fake)).mean().backward()
        generator_optimizer.step()
    report(generator)


if __name__ == "__main__":
    main()
