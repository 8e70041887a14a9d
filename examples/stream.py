"""Fit a line to the rows of a text file, each trained once, in a job that can be stopped and run again at any size.

horovodrun -np 2 --checkpoint-dir checkpoints python examples/stream.py rows.txt
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import horovod.torch as hvd

BATCH_SIZE = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="each line has two numbers, x and y")
    args = parser.parse_args()

    def lines_from(position: int) -> Iterator[str]:
        with args.file.open() as lines:
            yield from itertools.islice(filter(str.strip, lines), position, None)

    hvd.init()
    model = nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
    stream = hvd.elastic.ElasticStream(lines_from, BATCH_SIZE)

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        for lines in stream:
            optimizer.zero_grad()
            if lines:  # In the last step, some ranks may have no rows. They still call step().
                x, y = torch.tensor([list(map(float, line.split())) for line in lines]).split(1, dim=1)
                ((model(x) - y).square().sum() / BATCH_SIZE).backward()
            optimizer.step()
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, stream=stream))
    if hvd.rank() == 0:
        print(f"{stream.position} rows: y = {model.weight.item():.2f} x + {model.bias.item():.2f}")


if __name__ == "__main__":
    main()
