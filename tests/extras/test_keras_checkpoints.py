"""A Keras job resumes from its checkpoint folder."""

import os
import subprocess
import sys

import pytest

from ranks import HOROVODRUN

JOB = """
import sys, keras, numpy as np, horovod.keras as hvd
hvd.init()
keras.utils.set_random_seed(hvd.rank())
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
rows = np.random.default_rng(hvd.rank()).normal(size=(8, 3))

@hvd.elastic.run
def train(state):
    print("starts at", state.step)
    while state.step < int(sys.argv[1]):
        model.train_on_batch(rows, rows[:, :1])
        state.step += 1
        state.commit()

train(hvd.elastic.KerasState(model, step=0))
if hvd.rank() == 0:
    print("weights", [each.tolist() for each in model.get_weights()])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow"])
def test_a_resumed_job_has_the_bits_of_one_that_never_stopped(tmp_path, backend):
    def run(folder, steps):
        command = [
            *HOROVODRUN,
            "-np",
            "2",
            "--checkpoint-dir",
            tmp_path / folder,
            sys.executable,
            "-c",
            JOB,
            str(steps),
        ]
        done = subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("stopped", 2)
    resumed, unbroken = run("stopped", 4), run("unbroken", 4)
    assert "starts at 2" in resumed and resumed.split("weights")[1] == unbroken.split("weights")[1]
