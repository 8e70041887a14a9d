"""Many kinds of fit(), each with a state of its own. The first job interrupts them, and the second resumes them.

The first job also trains each kind without a break, and the second compares its result with that.
"""

import os
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

IS_KERAS_2 = os.environ["TF_USE_LEGACY_KERAS"] == "1"
if IS_KERAS_2:
    import tf_keras as keras
else:
    import keras

import horovod.keras as hvd  # noqa: E402

EPOCHS, STEPS, BATCH = 3, 4, 3
hvd.init()
X, Y = (np.random.default_rng([width, hvd.rank()]).normal(size=(12, width)).astype("float32") for width in (3, 1))


class Interrupted(Exception):
    pass


class Kind(NamedTuple):
    data: object  # It returns arguments of fit().
    stop: tuple  # the epoch and the batch before which the job stops, or None for the end of the epoch
    batches_per_commit: int = 1
    options: object = dict  # It returns arguments of the optimizer.
    passes: int = 1
    scales_loss: bool = False
    commits_first: bool = False  # The commit at an epoch's end then comes before the count of that epoch.
    counts_epochs_left: bool = False
    steps_per_execution: int = 1


def arrays():
    return {"x": X, "y": Y, "batch_size": BATCH, "shuffle": True, "validation_data": (X[:3], Y[:3])}


def stream():
    """Its epochs do not begin where its rows do."""

    def batches():
        generator = np.random.default_rng(0)
        while True:
            rows = generator.choice(len(X), BATCH)
            yield X[rows], Y[rows]

    return {"x": batches(), "steps_per_epoch": STEPS, "shuffle": False}


def loader():
    rows = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    return {"x": torch.utils.data.DataLoader(rows, BATCH, shuffle=True), "shuffle": False}


def dataset():
    import tensorflow as tf

    return {"x": tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(12, seed=1).batch(BATCH), "shuffle": False}


def averaged():
    return {"use_ema": True, "ema_momentum": 0.5} | ({} if IS_KERAS_2 else {"gradient_accumulation_steps": 2})


KINDS = {
    "within-an-epoch": Kind(arrays, (1, 3), options=averaged, scales_loss=True),
    "between-epochs": Kind(arrays, (2, 1), batches_per_commit=100, counts_epochs_left=True),
    "after-the-last-batch": Kind(arrays, (1, None), passes=2),
    "before-the-epoch-is-counted": Kind(stream, (2, 0), commits_first=True),
    "stream": Kind(stream, (1, 2), steps_per_execution=2),
    "dataset": Kind(loader if os.environ["KERAS_BACKEND"] == "torch" else dataset, (1, 2)),
}


def train(name, kind, stops):
    keras.utils.set_random_seed(hvd.rank())
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam(0.05, **kind.options())
    if kind.scales_loss:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, dynamic_growth_steps=3)
    optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=kind.passes)
    model.compile(optimizer, "mse", metrics=["mae"], steps_per_execution=kind.steps_per_execution)
    state = hvd.elastic.KerasState(model, epoch=0, batch=0, trained=[], errors=hvd.elastic.PerRank({}))
    state.checkpoint_name = name

    def stop_at(batch):
        if stops and (state.epoch, batch) == kind.stop:
            raise Interrupted

    def end_epoch(epoch, logs):
        stop_at(None)
        state.errors[state.epoch] = [logs[name] for name in sorted(logs) if name not in ("lr", "learning_rate")]

    @hvd.elastic.run
    def fit(state):
        notes = keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)
        notes.on_train_batch_begin = lambda batch, logs=None: stop_at(batch)
        notes.on_train_batch_end = lambda batch, logs=None: state.trained.append((state.epoch, batch))
        counters = [hvd.elastic.UpdateEpochStateCallback(state), hvd.elastic.UpdateBatchStateCallback(state)]
        commit = hvd.elastic.CommitStateCallback(state, kind.batches_per_commit)
        callbacks = [
            notes,
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2),
            *([commit, *counters] if kind.commits_first else [*counters, commit]),
        ]
        epochs = {"epochs": EPOCHS, "initial_epoch": state.epoch}
        if kind.counts_epochs_left:
            epochs = {"epochs": EPOCHS - state.epoch}
        model.fit(**kind.data(), **epochs, callbacks=callbacks, verbose=0)

    fit(state)
    return {"trained": state.trained, "errors": state.errors, "weights": model.get_weights()}


for name in sys.argv[2:] or KINDS:
    path = Path(f"{name}-{hvd.rank()}.pickle")
    if sys.argv[1] == "interrupt":
        path.write_bytes(pickle.dumps(train(f"{name}-unbroken", KINDS[name], stops=False)))
        try:
            train(name, KINDS[name], stops=True)
        except Interrupted:
            print(f"interrupted {name}")
    else:
        resumed, unbroken = train(name, KINDS[name], stops=False), pickle.loads(path.read_bytes())
        try:
            np.testing.assert_equal(resumed, unbroken)
            print(f"resumed {name} to the same bits")
        except AssertionError as error:
            print(f"{name} differs: {error}")
