"""A Lightning script that never imports horovod. Each rank compares several ways to train with one process."""

import os

import lightning
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
ROWS = torch.randn(16, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
RANK = int(os.environ["RANK"])


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, rows):
        return super().forward(rows).tanh()


def network(seed, has_norms=False):
    torch.manual_seed(seed)
    norms = [nn.BatchNorm1d(4), nn.Tanh(), NormThenTanh(4)] if has_norms else []
    return nn.Sequential(nn.Linear(3, 4), *norms, nn.Linear(4, 1)).double()


def loss_of(net, rows):
    return (net(rows) - rows[:, :1].sin()).square().mean()


def assert_as_one_process(trained, has_norms=False):
    """Two ranks with batches of 4 take the steps of one process with batches of 8."""
    optimizer = torch.optim.SGD((net := network(0, has_norms)).parameters(), 0.1)
    for batch in DataLoader(ROWS, 8, sampler=DistributedSampler(ROWS, 1, 0)):  # Lightning's shuffles in this order.
        optimizer.zero_grad()
        loss_of(net, batch).backward()
        optimizer.step()
    torch.testing.assert_close(trained.state_dict(), net.state_dict())


def with_trainer(package, **options):
    class Module(package.LightningModule):
        def training_step(self, rows):
            self.log("rank", float(RANK), sync_dist=True, on_step=False, on_epoch=True)
            return loss_of(self.net, rows)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, has_norms = Module(), "sync_batchnorm" in options
    module.net = network(RANK, has_norms)
    trainer = package.Trainer(accelerator="cpu", max_epochs=1, **QUIET, **options)
    trainer.fit(module, DataLoader(ROWS, 4))
    assert_as_one_process(module.net, has_norms)
    assert trainer.callback_metrics["rank"] == 0.5 and trainer.is_global_zero == (RANK == 0)
    assert dist.get_backend() == "roundel"


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", precision="64-true")
    fabric.launch()
    net = network(RANK)
    wrapped, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, 4, shuffle=True)):
        optimizer.zero_grad()
        fabric.backward(loss_of(wrapped, batch))
        optimizer.step()
    assert_as_one_process(net)


def refusals_and_ranks_that_work_apart():
    for words, options in (
        ("has 1 of the job's 2 ranks", {"devices": 1}),
        ("has 1 of the job's 2 ranks", {"plugins": LightningEnvironment()}),
        ("the job needs devices=2 and num_nodes=1", {"devices": 1, "strategy": "ddp"}),
        ("the job needs devices=2 and num_nodes=1", {"devices": 4}),
        ("the job needs devices=2 and num_nodes=1", {"num_nodes": 2}),
        ("starts processes of its own", {"strategy": "ddp_spawn"}),
    ):
        with pytest.raises(ValueError, match=words):
            lightning.Trainer(accelerator="cpu", **QUIET, **options)
    for options in ({"strategy": "single_device"}, {"devices": 1, "plugins": LightningEnvironment()}):
        assert lightning.Trainer(accelerator="cpu", **QUIET, **options).world_size == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROUNDEL_LIGHTNING", "0")
        assert lightning.Trainer(accelerator="cpu", **QUIET).world_size == 1


if __name__ == "__main__":
    with_trainer(lightning)
    with_trainer(pytorch_lightning, strategy="ddp")
    with_trainer(lightning, strategy=DDPStrategy(find_unused_parameters=True), devices=2)
    with_trainer(lightning, sync_batchnorm=True)
    with_fabric()
    refusals_and_ranks_that_work_apart()

    import horovod.torch as hvd

    with pytest.raises(ValueError, match="rows would be lost"):
        hvd.DistributedOptimizer(torch.optim.SGD(network(0).parameters(), 0.1))
    print("ALL CHECKED")
