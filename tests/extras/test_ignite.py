"""Ignite's own Horovod back end, unchanged."""

import json
import re
import subprocess

import pytest
import regression
import torch
from sealed import EXAMPLES

import warm_python
from ranks import HOROVODRUN

idist = pytest.importorskip("ignite.distributed")


def train(_local_rank, folder):
    from ignite.engine import create_supervised_evaluator, create_supervised_trainer
    from ignite.metrics import MeanSquaredError
    from ignite.metrics.regression import MedianAbsoluteError

    data = torch.utils.data.TensorDataset(*regression.rows())
    loader = idist.auto_dataloader(data, batch_size=len(data))
    model = idist.auto_model(regression.network(seed=idist.get_rank()))
    optimizer = idist.auto_optim(regression.sgd(model))
    create_supervised_trainer(model, optimizer, torch.nn.MSELoss()).run(loader, max_epochs=regression.STEPS)
    metrics = {"squared": MeanSquaredError(), "median": MedianAbsoluteError()}
    outcome = {
        "rows": sum(len(inputs) for inputs, _ in loader),
        "weights": regression.weights(model),
        "metrics": create_supervised_evaluator(model, metrics).run(loader).metrics,
    }
    (folder / f"{idist.get_rank()} of {idist.get_world_size()}").write_text(json.dumps(outcome))


def test_spawned_ranks_train_and_measure_as_one_process(tmp_path):
    train(0, tmp_path)
    with idist.Parallel(backend="horovod", nproc_per_node=2) as parallel:
        parallel.run(train, tmp_path)
    alone, *ranks = (json.loads((tmp_path / name).read_text()) for name in ("0 of 1", "0 of 2", "1 of 2"))
    for rank in ranks:
        assert rank["rows"] == alone["rows"] / 2
        assert rank["weights"] == pytest.approx(regression.alone(), abs=1e-6)
        assert rank["metrics"] == pytest.approx(alone["metrics"], abs=1e-5)


def test_the_example_under_horovodrun():
    command = [*HOROVODRUN, "-np", "2", *warm_python.command(), EXAMPLES / "ignite_digits.py", "--epochs", "3"]
    (accuracy,) = re.findall(r"on 2 ranks: ([\d.]+)", subprocess.check_output(command, text=True))
    assert float(accuracy) > 0.7
