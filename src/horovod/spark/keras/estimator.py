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
from horovod.spark._tables import Table
from horovod.spark.keras._pickling import dumps
from horovod.spark.keras._training import inputs_for, train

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
        rows = [np.zeros((1, *table.columns[name].shape)) for name in values.feature_cols]
        inputs_for(values.model, rows, values.feature_cols)

    def _pickle(self, value: Any) -> bytes:
        return dumps(value, self.getCustomObjects())

    def _environment(self) -> dict[str, str]:
        return _same_keras() | dict(self.getBackendEnv() or {})


class KerasModel(HorovodModel):
    """A trained keras.Model, as a Spark transformer. getModel() returns it."""

    _declared: ClassVar[Mapping[str, Any]] = {"custom_objects": None}

    def _predictor(self) -> Predictor:
        return functools.partial(_predict, self.getModel(), self.getFeatureColumns())

    def _pickle(self, value: Any) -> bytes:
        return dumps(value, self.getCustomObjects())

    def _environment(self) -> dict[str, str]:
        return _same_keras() | {"CUDA_VISIBLE_DEVICES": ""}


def _predict(model: Any, names: Sequence[str], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    outputs = model.predict_on_batch(inputs_for(model, arrays, names))
    outputs = (
        outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, list | tuple) else [outputs]
    )
    return [np.asarray(output).reshape(len(arrays[0]), -1) for output in outputs]
