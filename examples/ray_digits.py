"""Classify handwritten digits on Ray: on the cluster of RAY_ADDRESS, or else on this machine.

python examples/ray_digits.py --workers 2
"""

import argparse

import ray

from horovod.ray import RayExecutor


def train(epochs: int) -> float:
    import torch
    from sklearn.datasets import load_digits

    import horovod.torch as hvd

    hvd.init()
    torch.manual_seed(hvd.rank())
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), lr=0.01), model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    # Every rank gets as many rows, so that all take the same number of steps.
    own = torch.arange(hvd.rank(), 1500 - 1500 % hvd.size(), hvd.size())
    for _ in range(epochs):
        for batch in own[torch.randperm(len(own))].split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return (model(images[1500:]).argmax(1) == labels[1500:]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    ray.init(include_dashboard=False, ignore_reinit_error=True)
    executor = RayExecutor(RayExecutor.create_settings(), num_workers=args.workers)
    executor.start()
    accuracy = executor.run(train, args=[args.epochs])[0]
    executor.shutdown()
    print(f"held-out accuracy: {accuracy:.3f}")
