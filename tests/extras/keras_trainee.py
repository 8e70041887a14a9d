"""An elastic job whose first rank 0 is killed between commits. Each step has the same rows, however many share them."""

import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

USES_TAPE = sys.argv[1] == "tape"
if USES_TAPE:
    import tensorflow as tf

    import horovod.tensorflow as hvd
else:
    import horovod.keras as hvd

EPOCHS, BATCH = 4, 4
X, Y = (np.random.default_rng(width).normal(size=(12, width)).astype("float32") for width in (3, 1))


def make_model(seed, wrap):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(1e-9), keras.layers.Dense(1)]  # a seed, to restore
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(wrap(keras.optimizers.Adam(0.05)), "mse")
    return model


def maybe_die(batch, logs=None):
    if (state.epoch, batch, hvd.rank()) == (1, 2, 0) and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def tape_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


def step_and_undo():
    """Horovod's scripts step in a reset callback, to pair with a newcomer's warm-up."""
    step(X[:2], Y[:2]) if USES_TAPE else model.fit(X[:2], Y[:2], verbose=0)
    state.restore()


@hvd.elastic.run
def train(state):
    while USES_TAPE and hvd.size() < 2:  # for the replacement
        state.check_host_updates()
        time.sleep(0.1)
    x, y, size = X[hvd.rank() :: hvd.size()], Y[hvd.rank() :: hvd.size()], BATCH // hvd.size()
    if USES_TAPE:
        while state.epoch < EPOCHS:
            for batch in range(len(x) // size):
                maybe_die(batch)
                step(x[batch * size :][:size], y[batch * size :][:size])
            state.epoch += 1
            state.commit()
    else:
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=maybe_die),
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.CommitStateCallback(state, batches_per_commit=2),
        ]
        model.fit(x, y, size, EPOCHS, initial_epoch=state.epoch, shuffle=False, verbose=0, callbacks=callbacks)


hvd.init()
seed = 7 if Path("killed").exists() else hvd.rank()
if USES_TAPE:
    model, step = make_model(seed, lambda optimizer: optimizer), tf.function(tape_step)
    start = model.get_weights()
    step(X[:2], Y[:2])  # the warm-up, which a newcomer takes alone
    model.set_weights(start)
    for variable in model.optimizer.variables:
        if variable is not model.optimizer.learning_rate:
            variable.assign(np.zeros(variable.shape, variable.dtype))
    state = hvd.elastic.TensorFlowKerasState(model, epoch=0)
else:
    model = make_model(seed, hvd.DistributedOptimizer)
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
state.register_reset_callbacks([step_and_undo])
train(state)

alone = make_model(0, lambda optimizer: optimizer)
alone.fit(X, Y, BATCH, EPOCHS, shuffle=False, verbose=0)
for ours, expected in zip(model.get_weights(), alone.get_weights(), strict=True):
    np.testing.assert_allclose(ours, expected, atol=1e-4)
print(f"rank {hvd.rank()} of {hvd.size()} has the weights of one process")
