"""The checks for mistakes under TensorFlow and Keras."""

import re

import pytest
from keras_jobs import JAX, TENSORFLOW, TORCH

from ranks import run_script

TAPE = """
    import tensorflow as tf
    import horovod.tensorflow as hvd

    hvd.init()

    def train(name, gap, rows):
        weight = tf.Variable(1.0 + gap * hvd.rank(), name=name)

        @tf.function
        def step(row):
            with tf.GradientTape() as tape:
                loss = (weight - row) ** 2
            weight.assign_sub(0.01 * hvd.DistributedGradientTape(tape).gradient(loss, weight))

        for row in rows:
            step(tf.constant(float(row)))

    train("sound", 0, [hvd.rank()] * 100)
    try:
        train("apart", 1, [hvd.rank()] * 10)
    except Exception as error:
        print("RAISED", " ".join(str(error).split()))
    train("same_rows", 0, range(20))
    train("poisoned", 0, [0, "nan" if hvd.rank() else 1] * 5)
"""

FIT = """
    import keras
    import numpy as np
    import horovod.keras as hvd

    hvd.init()
    keras.utils.set_random_seed(hvd.rank())
    rows = np.random.rand(100, 3).astype("float32")
    for name, callbacks in ("sound", [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]), ("apart", []):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(3, name=name)])
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")
        model.fit(rows, rows, batch_size=1, callbacks=callbacks, verbose=0)
"""


def test_a_tape_gets_an_error_or_one_warning_for_each_mistake(tmp_path):
    code, output = run_script(tmp_path, TAPE, **TENSORFLOW.variables)
    assert code == 0, output
    apart, _ = re.findall("RAISED .*", output)
    same_rows, poisoned = re.findall("After step .*", output)
    assert "'apart:0' is not the same on ranks 0, 1" in apart and "broadcast_variables" in apart
    assert "After step 128, every rank computes the same gradients" in same_rows
    assert "'poisoned:0'" in poisoned and "--detect-nan" in poisoned


@pytest.mark.slow
def test_detect_nan_names_the_variable(tmp_path):
    code, output = run_script(tmp_path, TAPE, flags=["--detect-nan"], **TENSORFLOW.variables)
    assert code and "in step 130, the gradient of 'poisoned:0' is NaN or infinite on rank 1." in output


@pytest.mark.slow
@pytest.mark.parametrize("job", [TORCH, JAX], ids=str)
def test_fit_fails_only_without_the_broadcast(tmp_path, job):
    code, output = run_script(tmp_path, FIT, **job.variables)
    assert code and "apart/kernel' is not the same" in output and "sound/" not in output
