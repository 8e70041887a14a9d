"""One rank's part of a fit() with the Keras Estimator."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

import horovod.keras as hvd
from horovod._core import accelerator
from horovod._errors import ArgumentError
from horovod._keras.library import keras
from horovod._keras.optimizer_patches import build, innermost
from horovod.spark._estimators import Run
from horovod.spark._tables import Shard, reshaped
from horovod.spark.keras._columns import as_floats_of, inputs_for, is_functional, packed, unpacked
from horovod.spark.keras._pickling import dumps


class _Batches(keras.utils.Sequence):
    def __init__(self, shard: Shard, model: Any, params: Any) -> None:
        super().__init__()
        self.epoch, self._shard, self._model, self._params = 0, shard, model, params

    def __len__(self) -> int:
        return self._shard.steps

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        batch, params = self._shard.batch(self.epoch, index), self._params
        features = [batch[name] for name in params.feature_cols]
        inputs = inputs_for(self._model, features, params.feature_cols, params.input_keys)
        labels = self._for_outputs([self._label(batch[name], name, at) for at, name in enumerate(params.label_cols)])
        if (weight := params.sample_weight_col) is None:
            return inputs, labels
        weights = reshaped(batch[weight], [-1], weight).astype(float)
        return inputs, labels, self._for_outputs([weights] * len(params.label_cols))

    def _for_outputs(self, arrays: list[np.ndarray]) -> Any:
        return packed([as_floats_of(self._model, array) for array in arrays], self._params.output_keys)

    def _label(self, array: np.ndarray, name: str, at: int) -> np.ndarray:
        """Without `label_shapes`, a label with as many values as its output takes that output's shape."""
        if self._params.label_shapes:
            return reshaped(array, self._params.label_shapes[at], name)
        outputs = getattr(self._model, "outputs", None) or ()
        if is_functional(self._model):
            outputs = unpacked(self._model.output, self._params.output_keys)
        shape = tuple(outputs[at].shape)[1:] if at < len(outputs) else (None,)
        return array.reshape(-1, *shape) if None not in shape and np.prod(shape) == array[0].size else array


def train(run: Run) -> bytes | None:
    hvd.init()
    _show_one_gpu(run)
    params, model = run.params, run.params.model
    if params.random_seed is not None:
        keras.utils.set_random_seed(params.random_seed + hvd.rank())
    optimizer = keras.optimizers.get(params.optimizer or model.optimizer)
    inner = innermost(optimizer)  # A model that was compiled under mixed_float16 has it in a LossScaleOptimizer.
    rate = None if isinstance(inner.get_config()["learning_rate"], dict) else float(inner.learning_rate.numpy())
    hvd.DistributedOptimizer(
        optimizer,
        compression=params.gradient_compression or hvd.Compression.none,
        backward_passes_per_step=params.backward_passes_per_step,
        average_aggregated_gradients=True,
    )
    metrics = params.metrics or None
    model.compile(optimizer, params.loss or model.loss, loss_weights=params.loss_weights, metrics=metrics)
    shard, held_out = run.shards(hvd.rank(), hvd.size())
    if (batches := shard.steps * params.epochs) < params.backward_passes_per_step:
        raise ArgumentError(
            f"Each rank has {batches} batches in all, so with backward_passes_per_step="
            f"{params.backward_passes_per_step} it would never take a step. Lower that or batch_size, or raise epochs."
        )
    training, validation = _Batches(shard, model, params), held_out and _Batches(held_out, model, params)
    saver = params.checkpoint_callback or keras.callbacks.ModelCheckpoint("model.keras")
    suffix, other_suffix = (".weights.h5", ".keras") if saver.save_weights_only else (".keras", ".weights.h5")
    saver.filepath = str(run.checkpoint(suffix))
    if hvd.rank() == 0 and run.download_checkpoint(suffix):
        model(training[0][0])  # This builds a subclassed model.
        build(optimizer, model.trainable_variables)
        model.load_weights(saver.filepath)
    elif hvd.rank() == 0 and (other := run.download_checkpoint(other_suffix)):
        raise ArgumentError(
            f"The run {run.run_id!r} has {other.name}, and this fit() would neither resume nor replace it. Give the "
            f"checkpoint_callback save_weights_only={not saver.save_weights_only}, as before, or use another run_id."
        )
    if rate is not None:  # A schedule is left as it is.
        inner.learning_rate = rate * hvd.size()
    history = model.fit(
        training,
        validation_data=validation,
        epochs=params.epochs,
        shuffle=False,
        callbacks=_callbacks(run, training, saver, rate),
        verbose=params.verbose if hvd.rank() == 0 else 0,
    )
    if hvd.rank():
        return None
    if params.checkpoint_callback and os.path.exists(saver.filepath):
        model.load_weights(saver.filepath)
    if rate is not None:
        inner.learning_rate = float(inner.learning_rate.numpy()) / hvd.size()
    trained = {"model": model, "custom_objects": params.custom_objects, "history": history.history}
    trained["_keys"] = params.input_keys, params.output_keys
    return dumps(trained, params.custom_objects)


def _show_one_gpu(run: Run) -> None:
    """Hide every GPU but this rank's. Keras's back ends all read the variable when they make their first tensor."""
    gpu = run.gpu(hvd.local_rank(), accelerator.device_count())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = "" if gpu is None else visible.split(",")[gpu] if visible else str(gpu)


def _callbacks(run: Run, batches: _Batches, saver: Any, rate: float | None) -> list[Any]:
    listed = [
        keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(batches, "epoch", epoch)),
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    for callback in run.params.callbacks:
        if isinstance(callback, hvd.callbacks.LearningRateScheduleCallback) and rate is not None:
            callback.initial_lr = rate * hvd.size()
        if isinstance(callback, keras.callbacks.TensorBoard):
            callback.log_dir = str(run.folder / run.store.get_logs_subdir())
        listed.append(callback)
    upload = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: run.upload(), on_train_end=lambda _: run.upload())
    return listed if hvd.rank() else [*listed, saver, upload]
