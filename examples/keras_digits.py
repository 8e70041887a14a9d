"""Classify handwritten digits with Model.fit, on any of Keras's back ends.

KERAS_BACKEND=torch horovodrun -np 2 python examples/keras_digits.py
"""

import argparse
import os

import keras
import torch
from sklearn.datasets import load_digits

import horovod.keras as hvd


def choose_gpu() -> None:
    """Give this rank one GPU, which it may share with others. Call this before Keras makes its first tensor."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        if gpus := tf.config.list_physical_devices("GPU"):
            gpu = gpus[hvd.local_rank() % len(gpus)]
            tf.config.set_visible_devices(gpu, "GPU")
            tf.config.experimental.set_memory_growth(gpu, True)
    elif keras.backend.backend() == "jax":
        import jax

        count = torch.cuda.device_count()  # asking JAX would start it on every GPU
        if count:
            jax.config.update("jax_cuda_visible_devices", str(hvd.local_rank() % count))
        if hvd.local_size() > count:  # or the first rank on a GPU takes three quarters of its memory
            os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    elif torch.cuda.is_available():
        torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--save", metavar="FILE.keras", help="where rank 0 saves the model")
args = parser.parse_args()

hvd.init()
choose_gpu()
keras.utils.set_random_seed(hvd.rank())

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
TRAINING_ROWS = 1500
# Every rank gets as many rows, so that all take the same number of steps.
training = slice(hvd.rank(), TRAINING_ROWS - TRAINING_ROWS % hvd.size(), hvd.size())
validation = slice(TRAINING_ROWS + hvd.rank(), None, hvd.size())

rate = 0.005 * hvd.size()
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(rate)), "sparse_categorical_crossentropy", metrics=["acc"])
history = model.fit(
    images[training],
    labels[training],
    validation_data=(images[validation], labels[validation]),
    epochs=args.epochs,
    verbose=2 if hvd.rank() == 0 else 0,
    callbacks=[
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(rate, warmup_epochs=2),
    ],
).history
if hvd.rank() == 0:
    print(f"accuracy {history['val_acc'][-1]:.3f}")
    if args.save:
        model.save(args.save)
