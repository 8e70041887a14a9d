"""Classify handwritten digits with Ignite, which has a Horovod back end of its own.

horovodrun -np 2 python examples/ignite_digits.py
python examples/ignite_digits.py --spawn 2

Ignite gives each rank the GPU of its local rank. With more ranks than GPUs, set CUDA_VISIBLE_DEVICES="" to use the CPU.
"""

import argparse

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset


def train(local_rank: int, epochs: int) -> None:
    torch.manual_seed(idist.get_rank())
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    # Ignite divides the batch size between the ranks.
    training = idist.auto_dataloader(TensorDataset(images[:1500], labels[:1500]), batch_size=64, shuffle=True)
    held_out = idist.auto_dataloader(TensorDataset(images[1500:], labels[1500:]), batch_size=64, shuffle=False)

    model = idist.auto_model(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)))
    optimizer = idist.auto_optim(torch.optim.Adam(model.parameters(), lr=0.01))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss(), idist.device())
    if idist.get_world_size() > 1:
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: training.sampler.set_epoch(trainer.state.epoch))
    trainer.run(training, max_epochs=epochs)

    metrics = create_supervised_evaluator(model, {"accuracy": Accuracy()}, idist.device()).run(held_out).metrics
    if idist.get_rank() == 0:
        print(f"held-out accuracy on {idist.get_world_size()} ranks: {metrics['accuracy']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--spawn", type=int, metavar="RANKS", help="start the ranks without horovodrun")
    args = parser.parse_args()
    with idist.Parallel(backend="horovod", nproc_per_node=args.spawn) as parallel:
        parallel.run(train, args.epochs)
