"""One rank of the accuracy benchmark: the example's CNN on Fashion-MNIST, with each way of sending less."""

import sys
from pathlib import Path

import torch

import horovod.torch as hvd
from figures import ROUNDEL, publish
from trainers import LOCAL_SGD, TRAINERS
from turns import job

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import mnist

LEARNING_RATES = (0.05, 0.005)  # one for each epoch


def percent_correct(trainer: str, training: mnist.TensorDataset, test: mnist.TensorDataset) -> float:
    torch.manual_seed(0)
    model = mnist.build_model()
    model, optimizer = TRAINERS[trainer](model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.9))
    for epoch, rate in enumerate(LEARNING_RATES):
        optimizer.param_groups[0]["lr"] = rate
        mnist.train_epoch(model, optimizer, torch.amp.GradScaler(enabled=False), mnist.batches_of(training, epoch))
    optimizer.average_weights()
    return 100 * mnist.evaluate(model, test)


def main() -> None:
    with job(with_gloo=False):
        data = mnist.load_data()
        quantized = ("int8", "int4") if hvd.cross_size() > 1 else ()  # On one host they change nothing.
        trainers = (ROUNDEL, "bf16", *quantized, "PowerSGD", LOCAL_SGD)
        row = {trainer: percent_correct(trainer, *data) for trainer in trainers}
        if hvd.rank() == 0:
            publish({"test accuracy (%)": row})


if __name__ == "__main__":
    main()
