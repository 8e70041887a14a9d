"""The Estimator and the Model for PyTorch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch

from horovod._errors import ArgumentError
from horovod.spark._estimators import HorovodEstimator, HorovodModel, Predictor
from horovod.spark._tables import Table
from horovod.spark.torch._objective import (
    Objective,
    as_list,
    float_type_of,
    one_for_each,
    optimizer_for,
    shaped_inputs,
    to_tensor,
)
from horovod.spark.torch._training import train

__all__ = ["TorchEstimator", "TorchModel"]


class TorchEstimator(HorovodEstimator):
    """Trains a torch.nn.Module, which takes one argument for each feature and gives one output for each label."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(("input_shapes", "loss_constructors", "train_minibatch_fn"))
    _framework = "pytorch"
    _train = train

    def get_model_class(self) -> type[HorovodModel]:
        return TorchModel

    def _check_framework_values(self, values: SimpleNamespace) -> None:
        if not isinstance(values.model, torch.nn.Module) or not isinstance(values.optimizer, torch.optim.Optimizer):
            raise ArgumentError("TorchEstimator needs a torch.nn.Module as `model`, and an Optimizer as `optimizer`.")
        Objective(values)
        optimizer_for(values.model, values.optimizer)
        for group in values.metrics:
            one_for_each(group, values.label_cols, "metrics")

    def _check_data(self, values: SimpleNamespace, table: Table) -> None:
        rows = [np.zeros((1, *table.columns[name].shape)) for name in values.feature_cols]
        shaped_inputs(rows, values.feature_cols, values.input_shapes)

    def _dtypes(self, values: SimpleNamespace) -> dict[str, str]:
        return dict.fromkeys([*values.feature_cols, *values.label_cols], float_type_of(values.model))


class TorchModel(HorovodModel):
    """A trained torch.nn.Module, as a Spark transformer. getModel() and getOptimizer() return PyTorch's objects."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(("input_shapes", "loss", "loss_constructors", "optimizer"))

    def _predictor(self) -> Predictor:
        model = copy.deepcopy(self.getModel()).cpu().eval()
        return functools.partial(
            _predict, model, self.getFeatureColumns(), self.getInputShapes(), self._keeps_integers()
        )

    def _dtypes(self) -> dict[str, str]:
        return {} if self._keeps_integers() else dict.fromkeys(self.getFeatureColumns(), float_type_of(self.getModel()))

    def _keeps_integers(self) -> bool:
        return False


@torch.no_grad()
def _predict(
    model: torch.nn.Module, names: Sequence[str], input_shapes: Any, keeps_integers: bool, arrays: Sequence[np.ndarray]
) -> list[np.ndarray]:
    inputs = shaped_inputs(arrays, names, input_shapes)
    outputs = as_list(model(*(to_tensor(array, model, keeps_integers) for array in inputs)))
    return [output.double().reshape(len(arrays[0]), -1).numpy() for output in outputs]
