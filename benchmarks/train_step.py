"""One rank of the training benchmark: the median time of a step, and the peak memory."""

import argparse
import resource
import statistics
import time

import torch
from torch import nn
from torch.optim import Optimizer

from figures import publish
from libraries import LIBRARIES
from models import CLASSES, MODELS

WARM_UP = 3


def checksum(model: nn.Module) -> float:
    return sum(parameter.detach().double().sum().item() for parameter in model.parameters())


def median_seconds(model: nn.Module, optimizer: Optimizer, batch_shape: tuple[int, ...], steps: int) -> float:
    batch, labels = torch.randn(batch_shape), torch.randint(CLASSES, batch_shape[:1])
    times = []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--alone", action="store_true", help="keep gradients local: the limit for any library")
    args = parser.parse_args()

    torch.set_num_threads(1)
    with LIBRARIES[args.library]() as library:
        # Each rank has its own weights and rows, so only communication can make the replicas agree.
        torch.manual_seed(library.rank)
        model, batch_shape = MODELS[args.model]()
        optimizer: Optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        if not args.alone:
            model, optimizer = library.distribute(model, optimizer)

        before = checksum(model)
        seconds = median_seconds(model, optimizer, batch_shape, args.steps)
        peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        after = library.gather(checksum(model))
        if not abs(after[library.rank] - before) > 0:
            raise SystemExit(f"the weights stood still or became NaN on rank {library.rank}")
        if not args.alone and len(set(after)) != 1:
            raise SystemExit(f"the replicas differ: their checksums are {after}")
        if library.rank == 0:
            publish({"step (ms)": seconds * 1e3, "peak memory (MiB)": peak_kib / 1024})


if __name__ == "__main__":
    main()
