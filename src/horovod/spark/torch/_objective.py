"""From a batch of columns to a model's inputs, and from its outputs to the loss. The Lightning Estimator shares it."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from horovod._errors import ArgumentError
from horovod.spark._tables import Batch, reshaped

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")  # Schedulers add the last three to a parameter group.
_CLASS_LOSSES = (torch.nn.CrossEntropyLoss, torch.nn.NLLLoss)
_CLASS_LOSS_FUNCTIONS = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)


def one_for_each(value: Any, names: Sequence[str], parameter: str) -> list[Any]:
    """Return a parameter's value for each of these columns. A single value serves them all."""
    values = as_list(value)
    if len(values) not in (1, len(names)):
        raise ArgumentError(f"{parameter} has {len(values)} entries, and needs one for each of the columns {names}.")
    return values * (len(names) // len(values))


def as_list(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def float_type_of(model: torch.nn.Module) -> str:
    """Return the type in which a model gets its columns: float32, or float64 if it has that type."""
    return "float64" if next(model.parameters(), torch.empty(0)).dtype == torch.float64 else "float32"


def to_tensor(array: np.ndarray, model: torch.nn.Module, keeps_integers: bool = False) -> torch.Tensor:
    """Return a column on the model's device. The caller has checked that the model's type holds its integers."""
    device = next(model.parameters(), torch.empty(0)).device
    if array.dtype.kind != "f" and keeps_integers:
        return torch.tensor(array, device=device)
    return torch.tensor(array, dtype=getattr(torch, float_type_of(model)), device=device)


def shaped_inputs(arrays: Sequence[np.ndarray], names: Sequence[str], input_shapes: Any) -> list[np.ndarray]:
    """Without `input_shapes` each column keeps its shape, and a number becomes a row of one."""
    shapes = one_for_each(input_shapes, names, "input_shapes")
    return [
        array[:, None] if shape is None and array.ndim == 1 else reshaped(array, shape, name)
        for array, shape, name in zip(arrays, shapes, names, strict=True)
    ]


class Objective:
    def __init__(self, params: SimpleNamespace) -> None:
        self._params, labels = params, params.label_cols
        if (params.loss is None) == (params.loss_constructors is None):
            raise ArgumentError("Give exactly one of loss and loss_constructors, with one entry or one for each label.")
        self._losses = one_for_each(params.loss, labels, "loss")
        self._weights = one_for_each(params.loss_weights or 1 / len(labels), labels, "loss_weights")
        self._label_shapes = one_for_each(params.label_shapes, labels, "label_shapes")

    def prepare(self, model: torch.nn.Module) -> None:
        """Build the losses on a rank, and move them to the model's device."""
        if (constructors := self._params.loss_constructors) is not None:
            constructors = one_for_each(constructors, self._params.label_cols, "loss_constructors")
            self._losses = [construct(model=model) for construct in constructors]
        for loss in self._losses:
            if isinstance(loss, torch.nn.Module):
                loss.to(next(model.parameters()).device)

    def tensors_of(self, batch: Batch, model: torch.nn.Module) -> tuple[list[Any], list[Any], Any]:
        """Return a batch's inputs, labels and sample weights."""
        names, labels, weight = self._params.feature_cols, self._params.label_cols, self._params.sample_weight_col
        inputs = shaped_inputs([batch[name] for name in names], names, self._params.input_shapes)
        shapes = zip(labels, self._label_shapes, strict=True)
        return (
            [to_tensor(array, model) for array in inputs],
            [to_tensor(reshaped(batch[name], shape, name), model) for name, shape in shapes],
            to_tensor(reshaped(batch[weight], [-1], weight), model) if weight else None,
        )

    def align(self, outputs: Any, labels: Sequence[torch.Tensor]) -> tuple[list[Any], list[torch.Tensor]]:
        """Return the outputs as a list. A label with as many values as its output takes that output's shape."""
        if len(outputs := as_list(outputs)) < len(labels):
            raise ArgumentError(f"The model has {len(outputs)} outputs, for the labels {self._params.label_cols}.")
        return outputs, [
            label.reshape(output.shape) if shape is None and label.numel() == output.numel() else label
            for label, output, shape in zip(labels, outputs, self._label_shapes, strict=False)
        ]

    def loss(self, outputs: Sequence[Any], labels: Sequence[torch.Tensor], sample_weights: Any = None) -> Any:
        terms = zip(self._weights, self._losses, outputs, labels, strict=False)
        return sum(weight * _loss_of(loss, output, label, sample_weights) for weight, loss, output, label in terms)


def _loss_of(loss: Any, output: torch.Tensor, label: torch.Tensor, sample_weights: torch.Tensor | None) -> Any:
    if (isinstance(loss, _CLASS_LOSSES) or loss in _CLASS_LOSS_FUNCTIONS) and label.shape != output.shape:
        label = label.long()
    if sample_weights is None:
        return loss(output, label)
    if hasattr(loss, "reduction"):
        (loss := copy.copy(loss)).reduction = "none"
        by_element = loss(output, label)
    else:
        by_element = loss(output, label, reduction="none")
    # A row counts as much in every batch, so the sum is not divided by the batch's total weight.
    return (by_element.reshape(len(sample_weights), -1).mean(1) * sample_weights).mean()


def optimizer_for(model: torch.nn.Module, optimizer: Any) -> torch.optim.Optimizer:
    """Return the optimizer, or a new one with its settings if it belongs to another model, as in a parameter grid."""
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if not stepped.isdisjoint(map(id, model.parameters())):
        return optimizer
    if len(optimizer.param_groups) > 1:
        raise ArgumentError("The optimizer has several parameter groups, of another model. Build it on this model's.")
    fresh = type(optimizer)(model.parameters(), lr=1)
    settings = {key: value for key, value in optimizer.param_groups[0].items() if key not in ("params", "param_names")}
    fresh.param_groups[0].update(settings)
    return fresh


def scale_learning_rate(param_groups: Sequence[dict[str, Any]], factor: float) -> None:
    for group in param_groups:
        group.update({key: group[key] * factor for key in _RATES if group.get(key) is not None})
