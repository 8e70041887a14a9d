"""A small Keras job that commits after every step. Its flags change the model, the optimizer and the length."""

import argparse
import json

import keras
import numpy as np

import horovod.keras as hvd

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--optimizer", default="Adam")
parser.add_argument("--options", type=json.loads, default={})
parser.add_argument("--nan-from", type=int, default=1000)
parser.add_argument("--halves-rate", action="store_true")
parser.add_argument("--label", help="It changes only the command.")
flags = parser.parse_args()

hvd.init()
keras.utils.set_random_seed(hvd.rank())
layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5, seed=hvd.rank() + 1)]
model = keras.Sequential([keras.Input([3]), *layers, keras.layers.Dense(1)])
optimizer = getattr(keras.optimizers, flags.optimizer)(**{"learning_rate": 0.1, "epsilon": 0.01} | flags.options)
model.compile(hvd.DistributedOptimizer(optimizer), "mse")
rows = np.random.default_rng(hvd.rank()).normal(size=(8, 3))


def report(name):
    if hvd.rank() == 0:
        weights = np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()
        moments = sum(float(np.abs(variable.numpy()).sum()) for variable in optimizer.variables[2:])
        values = {"step": state.step, "weights": weights, "moments": moments}
        print(name, json.dumps(values | {"rate": float(optimizer.learning_rate.numpy())}))


@hvd.elastic.run
def train(state):
    report("START")
    while state.step < flags.steps:
        model.train_on_batch(rows * (np.nan if state.step >= flags.nan_from else 1), rows[:, :1])
        if flags.halves_rate:
            optimizer.learning_rate = optimizer.learning_rate / 2
        state.step += 1
        state.commit()


state = hvd.elastic.KerasState(model, step=0)
state.register_reset_callbacks([state.restore])  # as a script does that takes a step in its reset callback
train(state)
report("END")
