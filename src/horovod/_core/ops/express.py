"""A quick start for an allreduce that is like an earlier one, since checking and describing it cost the most."""

from __future__ import annotations

from ctypes import string_at
from typing import Any

import torch

from horovod._core.ops.collectives import Allreduce
from horovod._core.ops.recipe import Recipe
from horovod._core.transport import Communicator


class _Repeat(Allreduce):
    def __init__(self, recipe: Recipe, source: torch.Tensor, target: torch.Tensor, name: str | None) -> None:
        self.recipe, self.reduction, self.spec, self.name = recipe, recipe.reduction, recipe.spec, name
        self.sources, self.targets = [source], [target]
        if recipe.rides_along:
            self.detail = string_at(source.data_ptr(), recipe.nbytes)


def repeat(communicator: Communicator, tensor: Any, name: Any, op: Any, in_place: bool) -> Allreduce | None:
    """The operation, if the tensor is a plain one, and its op, dtype and shape have a recipe."""
    if type(tensor) is not torch.Tensor or not (name is None or type(name) is str):
        return None
    try:
        recipe = communicator.recipes.get((op, tensor.dtype, tensor.shape))
        if recipe is None or not tensor.is_cpu or not tensor.is_contiguous():
            return None
    except (TypeError, RuntimeError):  # a bad op, or a sparse or nested tensor
        return None
    if tensor.requires_grad or tensor.is_neg() or tensor.is_inference() or not tensor.data_ptr():
        return None
    if not in_place and torch.is_inference_mode_enabled():
        return None
    return _Repeat(recipe, tensor, tensor if in_place else torch.empty_like(tensor), name or None)
