"""Classify handwritten digits on Spark: on the cluster that spark-submit names, or else on this machine.

python examples/spark_digits.py --num-proc 2
"""

import argparse

from pyspark.sql import SparkSession

import horovod.spark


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
    parser.add_argument("--num-proc", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    SparkSession.builder.appName("digits").getOrCreate()
    accuracy = horovod.spark.run(train, args=(args.epochs,), num_proc=args.num_proc)[0]
    print(f"held-out accuracy: {accuracy:.3f}")
