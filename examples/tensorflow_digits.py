"""Classify handwritten digits with a GradientTape loop. The job survives lost workers if it is launched as elastic.

horovodrun -np 2 python examples/tensorflow_digits.py
"""

import argparse

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import horovod.tensorflow as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=32, help="for each rank")
args = parser.parse_args()

hvd.init()
tf.keras.utils.set_random_seed(hvd.rank())
if gpus := tf.config.list_physical_devices("GPU"):
    gpu = gpus[hvd.local_rank() % len(gpus)]
    tf.config.set_visible_devices(gpu, "GPU")
    tf.config.experimental.set_memory_growth(gpu, True)  # or the first rank on a GPU takes nearly all its memory

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
TRAINING_ROWS = 1500

layers = tf.keras.layers
model = tf.keras.Sequential([tf.keras.Input((64,)), layers.Dense(64, "relu"), layers.Dense(10)])
optimizer = tf.keras.optimizers.Adam(0.01)


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True)))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))


@hvd.elastic.run  # which first gives every rank the state of rank 0
def train(state):
    while state.epoch < args.epochs:
        order = np.random.default_rng(state.epoch).permutation(TRAINING_ROWS)
        per_step = args.batch_size * hvd.size()
        for start in range(0, TRAINING_ROWS - per_step + 1, per_step):
            rows = order[start : start + per_step][hvd.rank() :: hvd.size()]
            step(images[rows], labels[rows])
        state.epoch += 1
        state.commit()


train(hvd.elastic.TensorFlowKerasState(model, optimizer, epoch=0))
if hvd.rank() == 0:
    guesses = np.argmax(model(images[TRAINING_ROWS:]), axis=1)
    print(f"accuracy {np.mean(guesses == labels[TRAINING_ROWS:]):.3f}")
