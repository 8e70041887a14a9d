"""HorovodStrategy on two ranks, compared with Lightning's own run on one device."""

import functools
import pickle
import re
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import regression
import torch
import torchmetrics
from sealed import EXAMPLES
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import horovod.torch as hvd
import warm_python
from horovod.lightning import HorovodStrategy
from ranks import GLOO2, HOROVODRUN, SHM2, on_ranks

ROWS = 40  # five batches, so that accumulation leaves a group over


class Steps:
    def __init__(self, seed=0):
        super().__init__()
        self.net, self.seen = regression.network(seed), 0

    def training_step(self, batch, index):
        self.seen += len(batch[0])
        return mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = regression.sgd(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Model(Steps, pl.LightningModule):
    pass


class OtherModel(Steps, pytorch_lightning.LightningModule):
    pass


def loader(batch_size, shuffle=False):
    data = TensorDataset(*regression.rows(ROWS))
    if shuffle or batch_size == 8:
        return DataLoader(data, batch_size, shuffle)
    return DataLoader(data, batch_size, sampler=torch.utils.data.DistributedSampler(data, 2, hvd.rank(), False))


def trainer_for(strategy, package=pl, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    return package.Trainer(strategy=strategy, accelerator="cpu", **{**quiet, "max_epochs": 2, **options})


def assert_as_one_process(kind=Model, package=pl, tolerance=1e-6, options=dict):
    trainer_for("single_device", package, **options()).fit(alone := kind(), loader(8))
    trainer = trainer_for(HorovodStrategy(), package, **options())
    trainer.fit(model := kind(seed=hvd.rank()), loader(4))
    assert regression.weights(model) == pytest.approx(regression.weights(alone), abs=tolerance)
    assert regression.weights(model) != regression.weights(kind())
    assert_replicas_agree(model)
    return trainer, model, alone


def assert_replicas_agree(model):
    first, second = hvd.allgather_object({name: each.tolist() for name, each in model.state_dict().items()})
    assert first == second


@on_ranks(SHM2)
def test_both_import_names_by_class_and_by_name():
    for kind, package in ((Model, pl), (OtherModel, pytorch_lightning)):
        trainer, *_ = assert_as_one_process(kind, package)
        assert (trainer.global_rank, trainer.world_size) == (hvd.rank(), 2)
        assert package.strategies.ParallelStrategy in type(trainer.strategy).__mro__
        trainer = trainer_for("horovod", package, max_epochs=1)
        assert type(pickle.loads(pickle.dumps(trainer)).strategy) is type(trainer.strategy)
        trainer.fit(model := kind(), loader(4, shuffle=True))
        assert model.seen == ROWS // 2


@on_ranks(SHM2)
def test_accumulation_with_a_leftover_group_and_clipping():
    assert_as_one_process(options=lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1})
    scheduler = functools.partial(pl.callbacks.GradientAccumulationScheduler, {0: 4, 1: 2})
    assert_as_one_process(options=lambda: {"callbacks": [scheduler()], "gradient_clip_val": 0.1})


@on_ranks(SHM2)
def test_accumulating_passes_stay_local():
    class Watched(Model):
        def on_after_backward(self):
            first, second = hvd.allgather_object(self.net[0].weight.grad.tolist())
            agreed.append(first == second)

    agreed = []
    trainer_for("horovod", max_epochs=1, accumulate_grad_batches=3).fit(Watched(), loader(4))
    assert agreed == [False, False, True, False, True]


@on_ranks(GLOO2)
def test_quantized_gradients_train_close_to_one_process():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    trainer_for("single_device", **options).fit(alone := Model(), loader(8))
    compression = hvd.Compression.int8()
    trainer_for(HorovodStrategy(compression=compression), **options).fit(model := Model(), loader(4))
    assert regression.weights(model) == pytest.approx(regression.weights(alone), abs=1e-3)
    assert any(remainder.any() for remainder in compression.state_dict()["remainders"].values())
    assert_replicas_agree(model)


def float16():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**8)
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": 0.1}


@on_ranks(SHM2)
def test_mixed_precision():
    assert_as_one_process(tolerance=2e-2, options=lambda: {"precision": "bf16-mixed"})
    assert_as_one_process(tolerance=2e-3, options=lambda: float16() | {"accumulate_grad_batches": 3})


@on_ranks(SHM2)
def test_one_ranks_overflow_skips_the_step_on_all():
    class Unlucky(Model):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * (1e30 if (hvd.rank(), index) == (1, 3) else 1)

    class UnluckyAndLocal(Unlucky):
        def training_step(self, batch, index):
            with self.optimizers().toggle_model(sync_grad=False):
                self.manual_backward(super().training_step(batch, index))
            self.optimizers().step()
            self.optimizers().zero_grad()

    (manual := UnluckyAndLocal()).automatic_optimization = False
    for model in (Unlucky(), manual):
        (trainer := trainer_for("horovod", plugins=float16()["plugins"])).fit(model, loader(4))
        assert_replicas_agree(model)
        assert trainer.precision_plugin.scaler.get_scale() == 2.0**6


@on_ranks(SHM2)
def test_an_optimizer_that_the_model_wraps_keeps_its_options():
    class Summing(Model):
        def configure_optimizers(self):
            if self.trainer.world_size == 1:
                return torch.optim.SGD(self.parameters(), lr=0.1)
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            return hvd.DistributedOptimizer(optimizer, self.named_parameters(), op=hvd.Sum)

    assert_as_one_process(Summing)


@on_ranks(SHM2)
def test_manual_optimization_with_two_optimizers():
    class Manual(Model):
        def __init__(self, seed=0):
            super().__init__(seed)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            for optimizer in self.optimizers():
                with optimizer.toggle_model(sync_grad=index % 2 == 0):
                    self.manual_backward(super().training_step(batch, index))
                if index % 2 == 0:
                    self.clip_gradients(optimizer, 0.1, "norm")
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return regression.sgd(self.net[0]), torch.optim.Adam(self.net[2].parameters(), 0.01)

    assert_as_one_process(Manual)


@on_ranks(SHM2)
def test_lbfgs():
    class Searching(Model):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)

    assert_as_one_process(Searching, tolerance=1e-3, options=lambda: {"max_steps": 2})


@on_ranks(SHM2)
def test_batch_norm():
    class NormThenTanh(torch.nn.BatchNorm1d):
        def forward(self, rows):
            return super().forward(rows).tanh()

    class Normed(Model):
        def __init__(self, seed=0):
            super().__init__(seed)
            self.net.insert(1, torch.nn.BatchNorm1d(5))
            self.net.insert(3, NormThenTanh(5))

    _, model, _ = assert_as_one_process(Normed, tolerance=1e-5, options=lambda: {"sync_batchnorm": True})
    assert type(model.net[1]) is torch.nn.BatchNorm1d and "forward" not in vars(model.net[3])
    trainer_for("horovod").fit(model := Normed(), loader(4))
    assert_replicas_agree(model)


@on_ranks(SHM2)
def test_rows_are_not_sharded_twice():
    data = TensorDataset(*regression.rows(ROWS))
    own_rows = DataLoader(data, 4, sampler=hvd.UnpaddedSampler(data))
    with pytest.raises(ValueError, match="UnpaddedSampler has sharded it already"):
        trainer_for("horovod").fit(Model(), own_rows)
    trainer_for("horovod", max_epochs=1, use_distributed_sampler=False).fit(model := Model(), own_rows)
    assert model.seen == ROWS // 2
    with pytest.raises(ValueError, match=r"strategy=HorovodStrategy\(\)"):  # That Trainer has wrapped an optimizer.
        trainer_for("auto")


@on_ranks(SHM2)
def test_logs_and_metrics_cover_all_rows():
    class Judged(Model):
        def __init__(self):
            super().__init__()
            self.error, self.correlation = torchmetrics.MeanSquaredError(), torchmetrics.SpearmanCorrCoef()

        def validation_step(self, batch, index):
            output, target = self.net(batch[0]), batch[1]
            self.error.update(output, target)
            self.correlation.update(output[:, 0], target[:, 0])
            self.log_dict({"error": self.error, "correlation": self.correlation})
            for how in ("mean", "sum", "max", "min"):
                self.log(how, getattr(target, how)(), sync_dist=True, reduce_fx=how)

    (logged,) = trainer_for("horovod").validate(model := Judged(), loader(8), verbose=False)
    inputs, targets = regression.rows(ROWS)
    outputs = model.net(inputs).detach()
    expected = {how: getattr(targets, how)() for how in ("mean", "sum", "max", "min")}
    expected["error"] = mse_loss(outputs, targets)
    expected["correlation"] = torchmetrics.functional.spearman_corrcoef(outputs[:, 0], targets[:, 0])
    assert logged == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)
    loose = torchmetrics.CatMetric()
    loose.update(torch.ones(hvd.rank() + 1))
    assert len(loose.compute()) == 3


@on_ranks(SHM2)
def test_collectives():
    strategy = trainer_for("horovod").strategy
    own = torch.tensor(hvd.rank() + 1.0, requires_grad=True)
    gathered = strategy.all_gather(own, sync_grads=True)
    gathered.sum().backward()
    assert (gathered.tolist(), own.grad) == ([1, 2], 2)
    assert strategy.reduce(torch.tensor(hvd.rank())) == 0.5
    assert strategy.broadcast(hvd.rank(), src=1) == 1
    assert [strategy.reduce_boolean_decision(hvd.rank() == 1, all) for all in (True, False)] == [False, True]
    with pytest.raises(ValueError, match="Use one of mean"):
        strategy.reduce(own, reduce_op="median")


@on_ranks(SHM2)
def test_checkpoint_and_resume(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    trainer_for("horovod", max_epochs=1, enable_checkpointing=True, callbacks=[saver]).fit(Model(), loader(4))
    assert len(list(tmp_path.iterdir())) == 1
    trainer_for("horovod", max_epochs=3).fit(resumed := Model(seed=5), loader(4), ckpt_path=saver.best_model_path)
    trainer_for("single_device", max_epochs=3).fit(alone := Model(), loader(8))
    assert regression.weights(resumed) == pytest.approx(regression.weights(alone), abs=1e-6)


@on_ranks(SHM2)
def test_one_rank_stops_all_early():
    class Stalling(Model):
        def on_train_epoch_end(self):
            self.log("score", 1.0 if hvd.rank() == 1 else -float(self.current_epoch))

    trainer = trainer_for("horovod", max_epochs=9, callbacks=[pl.callbacks.EarlyStopping("score", patience=2)])
    trainer.fit(Stalling(), loader(4))
    assert trainer.current_epoch == 3


def test_lightnings_own_strategies_train_as_one_job(tmp_path):
    """The ranks start in full, since only the installed roundel.pth brings Roundel into them."""
    command = [*HOROVODRUN, "-np", "2", sys.executable, Path(__file__).with_name("lightning_trainee.py")]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and done.stdout.count("ALL CHECKED") == 2, done.stdout


def test_the_older_name_alone_in_a_plain_process():
    script = (
        "import sys; sys.modules['lightning'] = None; import horovod.lightning, pytorch_lightning as pl; "
        "print(pl.Trainer(strategy='horovod', logger=False).world_size)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.mark.slow
def test_the_example(tmp_path):
    command = [*HOROVODRUN, "-np", "2", *warm_python.command(), EXAMPLES / "lightning_digits.py", "--epochs", "3"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    (accuracy,) = re.findall(r"held-out accuracy: ([\d.]+)", output)
    assert float(accuracy) > 0.7


@on_ranks(SHM2)
def test_sharded_state_is_saved_whole_and_resumed(tmp_path):
    weights = []
    for is_sharded in (False, True):
        trainer = trainer_for(HorovodStrategy(shard_state=is_sharded), max_epochs=1)
        trainer.fit(Model(), loader(4))
        assert trainer.optimizers[0].shard_state == is_sharded
        trainer.save_checkpoint(path := tmp_path / f"{is_sharded}.ckpt")
        trainer_for(HorovodStrategy(shard_state=is_sharded)).fit(model := Model(seed=5), loader(4), ckpt_path=path)
        weights.append(regression.weights(model))
    assert weights[0] == weights[1]
