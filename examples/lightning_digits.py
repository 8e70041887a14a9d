"""Classify handwritten digits with Lightning.

horovodrun -np 2 python examples/lightning_digits.py
"""

import argparse

import lightning
import torch
import torchmetrics
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from horovod.lightning import HorovodStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy.update(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16
training = DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=32, shuffle=True)
held_out = DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=32)

trainer = lightning.Trainer(
    strategy=HorovodStrategy(), max_epochs=args.epochs, logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), training, held_out)
if trainer.is_global_zero:
    print(f"held-out accuracy: {trainer.callback_metrics['accuracy']:.3f}")
