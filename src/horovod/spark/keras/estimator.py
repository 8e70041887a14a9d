"""The Estimator and the Model for Keras, on any of its back ends."""

from __future__ import annotations

import functools
import os
import pickle
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from horovod._errors import ArgumentError
from horovod._keras.library import keras
from horovod.spark._estimators import HorovodEstimator, HorovodModel, Predictor
from horovod.spark._tables import Shard, Table
from horovod.spark.keras import _columns
from horovod.spark.keras._columns import Keys
from horovod.spark.keras._pickling import dumps
from horovod.spark.keras._training import train

__all__ = ["KerasEstimator", "KerasModel"]


def _same_keras() -> dict[str, str]:
    """Return the variables that give another process this one's Keras and back end."""
    return {"KERAS_BACKEND": keras.backend.backend(), "TF_USE_LEGACY_KERAS": os.environ.get("TF_USE_LEGACY_KERAS", "0")}


class KerasEstimator(HorovodEstimator):
    """Trains a keras.Model, which has one input for each feature and one output for each label."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(("backend_env", "checkpoint_callback", "custom_objects"))
    _framework = "keras"
    _train = train

    def get_model_class(self) -> type[HorovodModel]:
        return KerasModel

    def _check_framework_values(self, values: SimpleNamespace) -> None:
        if not isinstance(values.model, keras.Model):
            raise ArgumentError(f"KerasEstimator needs a {keras.__name__}.Model as `model`, not {values.model!r}.")
        for name in ("optimizer", "loss"):
            if not (getattr(values, name) or getattr(values.model, name, None)):
                raise ArgumentError(f"KerasEstimator needs `{name}`. Pass it to the constructor, or compile the model.")
        compiled = getattr(values.model, "optimizer", None) and values.model.get_compile_config()
        values.loss_weights = values.loss_weights or (None if values.loss else (compiled or {}).get("loss_weights"))
        try:
            pickle.loads(self._pickle(values.model))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ArgumentError(
                f"The model cannot be sent to the ranks. Give its own classes a get_config(), and list them in "
                f"custom_objects. Keras says: {error}"
            ) from None

    def _check_data(self, values: SimpleNamespace, table: Table) -> None:
        """Match the columns with the model, and note in `values` the keys that the ranks are to use."""
        model, features, labels = values.model, values.feature_cols, values.label_cols
        values.input_keys = _columns.input_keys(model, features)
        rows = Shard(table, 0, 1, 2).batch(0, 0)
        inputs = _columns.inputs_for(model, [rows[name] for name in features], features, values.input_keys)
        if _columns.is_functional(model):
            outputs, names = model.output, model.output_names
        else:  # Only a call shows what it returns. A copy makes it, since a call also builds the model.
            outputs, names = pickle.loads(self._pickle(model))(_columns.as_tensors(inputs), training=True), []
        values.output_keys = keys = _columns.keys_for(outputs, labels, "label_cols", names)
        if keys is None:
            return
        for name in ("loss", "loss_weights", "metrics"):
            given = getattr(values, name)
            is_own = name != "loss_weights" or self.getLossWeights()  # A compiled model's are in Keras's order.
            if is_own and isinstance(given, list | tuple) and len(given) == len(keys) > 1:
                setattr(values, name, dict(zip(keys, given, strict=True)))

    def _dtypes(self, values: SimpleNamespace) -> dict[str, str]:
        labels = dict.fromkeys(values.label_cols, _columns.on_this_backend(keras.backend.floatx()))  # for the losses
        return _columns.feature_dtypes(values.model, values.feature_cols, values.input_keys) | labels

    def _pickle(self, value: Any) -> bytes:
        return dumps(value, self.getCustomObjects())

    def _environment(self) -> dict[str, str]:
        return _same_keras() | dict(self.getBackendEnv() or {})


class KerasModel(HorovodModel):
    """A trained keras.Model, as a Spark transformer. getModel() returns it."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(("_keys", "custom_objects"))

    def _predictor(self) -> Predictor:
        output_keys = (self.getOrDefault("_keys") or (None, None))[1]
        labels = None if self._is_in_sorted_order() else output_keys or self.getLabelColumns()
        return functools.partial(_predict, self.getModel(), self.getFeatureColumns(), self._input_keys(), labels)

    def _is_in_sorted_order(self) -> bool:
        """A stored Model whose fit() noted no keys was trained with its columns matched to the sorted keys."""
        return self.getOrDefault("_keys") is None and self.getOrDefault("_metadata") is not None

    def _input_keys(self) -> Keys:
        model = self.getModel()
        if self.getOrDefault("_keys") is not None:
            return self.getOrDefault("_keys")[0]
        if self._is_in_sorted_order():
            return sorted(model.input) if _columns.is_functional(model) and isinstance(model.input, Mapping) else None
        return _columns.input_keys(model, self.getFeatureColumns())

    def _dtypes(self) -> dict[str, str]:
        return _columns.feature_dtypes(self.getModel(), self.getFeatureColumns(), self._input_keys())

    def _pickle(self, value: Any) -> bytes:
        return dumps(value, self.getCustomObjects())

    def _environment(self) -> dict[str, str]:
        return _same_keras() | {"CUDA_VISIBLE_DEVICES": ""}


def _predict(
    model: Any, features: Sequence[str], input_keys: Keys, labels: Sequence[str] | None, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Without `labels`, the outputs in a dict are taken in the order of their keys."""
    outputs = model.predict_on_batch(_columns.inputs_for(model, arrays, features, input_keys))
    keys: Keys = None
    if isinstance(outputs, Mapping):
        keys = sorted(outputs) if labels is None else _columns.keys_for(outputs, labels, "label_columns")
    return [np.asarray(output).reshape(len(arrays[0]), -1) for output in _columns.unpacked(outputs, keys)]
