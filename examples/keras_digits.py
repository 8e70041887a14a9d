"""Classify handwritten digits with Model.fit, on any of Keras's back ends.

KERAS_BACKEND=torch horovodrun -np 2 python examples/keras_digits.py
"""

import argparse

import keras
from sklearn.datasets import load_digits

import horovod.keras as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--save", metavar="FILE.keras", help="where rank 0 saves the model")
args = parser.parse_args()

hvd.init()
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
