"""Train a small CNN on data in MNIST's format, with checkpoints and resume, and mixed precision under --amp.

    apt-get install dataset-fashion-mnist
    horovodrun -np 2 python examples/mnist.py --epochs 3 --checkpoint mnist.pt

Run it again with more epochs to go on from the checkpoint. Only rank 0 needs to see that file.

The default data is Fashion-MNIST, copyright 2017 Zalando SE, under the MIT licence:
https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import math
import struct
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import horovod.torch as hvd

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def read_idx(path: Path, dimensions: int) -> torch.Tensor:
    """Read an IDX file of bytes, or else its gzipped copy."""
    zipped = path.with_name(f"{path.name}.gz")
    if not (path.exists() or zipped.exists()):
        raise FileNotFoundError(
            f"Found neither {path} nor {zipped.name}. Install dataset-fashion-mnist, or set --data."
        )
    content = bytearray(path.read_bytes() if path.exists() else gzip.decompress(zipped.read_bytes()))
    header = struct.Struct(f">4s{dimensions}I")
    magic, *shape = header.unpack_from(content.ljust(header.size))
    if magic != bytes([0, 0, 8, dimensions]) or len(content) != header.size + math.prod(shape):
        raise ValueError(f"{path} is not a whole {dimensions}-dimensional IDX file of bytes. Copy it again.")
    return torch.frombuffer(content, dtype=torch.uint8, offset=header.size).view(shape)


def load_data(folder: Path = FASHION_MNIST) -> tuple[TensorDataset, TensorDataset]:
    """Return the training set and the test set."""

    def load(prefix: str) -> TensorDataset:
        images = read_idx(folder / f"{prefix}-images-idx3-ubyte", 3).unsqueeze(1).float().div_(127.5).sub_(1)
        return TensorDataset(images, read_idx(folder / f"{prefix}-labels-idx1-ubyte", 1).long())

    return load("train"), load("t10k")


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def batches_of(data: TensorDataset, epoch: int, batch_size: int = 64, seed: int = 0) -> DataLoader:
    """This rank's share of an epoch. Each batch is taken with one index, which is faster than row by row."""
    sampler: DistributedSampler = DistributedSampler(data, num_replicas=hvd.size(), rank=hvd.rank(), seed=seed)
    sampler.set_epoch(epoch)
    return DataLoader(data, batch_size=None, sampler=BatchSampler(sampler, batch_size, drop_last=False))


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, batches: DataLoader
) -> None:
    device = next(model.train().parameters()).device
    for images, labels in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=scaler.is_enabled()):
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@torch.no_grad()
def evaluate(model: nn.Module, data: TensorDataset) -> float:
    """Return the accuracy on all of `data`. Every rank must call it."""
    device = next(model.eval().parameters()).device
    # A slice, because DistributedSampler repeats rows to make the shares equal.
    images, labels = (tensor[hvd.rank() :: hvd.size()] for tensor in data.tensors)
    guesses = torch.cat([model(batch.to(device)).argmax(dim=1).cpu() for batch in images.split(500)])
    return int(hvd.allreduce((guesses == labels).sum(), name="correct", op=hvd.Sum)) / len(data)


def save(path: Path, epochs_done: int, parts: dict) -> None:
    # Written aside and renamed, so that a kill leaves the last checkpoint whole.
    partial = path.with_name(f"{path.name}.partial")
    torch.save({"epochs_done": epochs_done} | {name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def resume(path: Path | None, parts: dict) -> int:
    """Give every rank the checkpoint that rank 0 has, if any, and return the epochs that it has done."""
    found = hvd.rank() == 0 and path is not None and path.exists()
    checkpoint = hvd.broadcast_object(torch.load(path, map_location="cpu", weights_only=True) if found else None)
    if checkpoint is None:
        return 0
    for name, part in parts.items():
        if checkpoint[name]:  # a scaler that was off has saved nothing
            part.load_state_dict(checkpoint[name])
    return checkpoint["epochs_done"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="a folder with the four IDX files")
    parser.add_argument("--checkpoint", type=Path, help="written after each epoch, and resumed from if it exists")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="images on each rank")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp16-allreduce", action="store_true", help="send gradients as float16")
    parser.add_argument("--amp", action="store_true", help="compute in float16, with loss scaling; slow on most CPUs")
    parser.add_argument("--no-cuda", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    hvd.init()
    device = "cuda" if torch.cuda.is_available() and not args.no_cuda else "cpu"
    if device == "cuda":
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    if args.checkpoint and hvd.rank() == 0:
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
    training, test = load_data(args.data)

    torch.manual_seed(args.seed)
    model = build_model().to(device)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), lr=args.lr),
        named_parameters=model.named_parameters(),
        compression=hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none,
    )
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
    scaler = torch.amp.GradScaler(device, enabled=args.amp)

    parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    epochs_done = resume(args.checkpoint, parts)
    if epochs_done and hvd.rank() == 0:
        print(f"resumed after epoch {epochs_done}")
    for epoch in range(epochs_done + 1, args.epochs + 1):
        train_epoch(model, optimizer, scaler, batches_of(training, epoch, args.batch_size, args.seed))
        schedule.step()
        accuracy = evaluate(model, test)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: test accuracy {accuracy:.1%}")
            if args.checkpoint:
                save(args.checkpoint, epoch, parts)


if __name__ == "__main__":
    main()
