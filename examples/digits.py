"""Train a small CNN on scikit-learn's handwritten digits, and print its held-out accuracy.

horovodrun -np 2 python examples/digits.py
"""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import horovod.torch as hvd


def load_data(seed: int) -> tuple[TensorDataset, TensorDataset]:
    """Return the training rows and the held-out fifth."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    train, held_out = train_test_split(range(len(labels)), test_size=0.2, stratify=digits.target, random_state=seed)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[held_out], labels[held_out])


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, data: TensorDataset, epochs: int, seed: int) -> None:
    sampler: DistributedSampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank(), seed=seed)
    loader = DataLoader(data, batch_size=32, sampler=sampler)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    with tqdm(total=steps, desc="training", unit="step", disable=hvd.rank() != 0) as progress:
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
                progress.update()


@torch.no_grad()
def count_correct(model: nn.Module, data: TensorDataset) -> int:
    # A slice, because DistributedSampler repeats rows to make the shares equal.
    images, labels = (tensor[hvd.rank() :: hvd.size()] for tensor in data.tensors)
    correct = (model.eval()(images).argmax(dim=1) == labels).sum()
    return int(hvd.allreduce(correct, name="correct", op=hvd.Sum))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    hvd.init()
    torch.manual_seed(args.seed)
    training, held_out = load_data(args.seed)
    model = build_model()
    train(model, training, args.epochs, args.seed)
    correct = count_correct(model, held_out)
    if hvd.rank() == 0:
        print(f"held-out accuracy: {correct / len(held_out):.1%} ({correct} of {len(held_out)}, {hvd.size()} ranks)")


if __name__ == "__main__":
    main()
