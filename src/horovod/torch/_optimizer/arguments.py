"""Checking the arguments of DistributedOptimizer."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from horovod._counts import whole_count
from horovod._errors import ArgumentError


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def refuse_dtensors(parameters: Iterable[torch.Tensor]) -> None:
    if any(hasattr(parameter, "device_mesh") and hasattr(parameter, "placements") for parameter in parameters):
        raise ArgumentError(
            "DistributedOptimizer cannot take DTensor parameters, such as FSDP2's, whose gradients PyTorch reduces "
            "itself. Use the plain optimizer with them, or leave fully_shard() out."
        )


def name_parameters(optimizer: torch.optim.Optimizer, named_parameters: Iterable[Any] | None) -> dict[Any, str]:
    places = {
        parameter: f"param_groups[{group_number}][{number}]"
        for group_number, group in enumerate(optimizer.param_groups)
        for number, parameter in enumerate(group["params"])
    }
    if named_parameters is None:
        return places
    pairs = list(named_parameters.items() if isinstance(named_parameters, Mapping) else named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], torch.Tensor) for pair in pairs):
        raise ArgumentError("named_parameters must give (name, parameter) pairs, as model.named_parameters() does.")
    counts = collections.Counter(str(name) for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ArgumentError(
            f"named_parameters has duplicate names: {', '.join(repeated[:5])}. "
            "Give each model a prefix, as in model.named_parameters(prefix='encoder')."
        )
    names = {parameter: str(name) for name, parameter in reversed(pairs)}
    if missing := [
        f"{place} of shape {list(parameter.shape)}" for parameter, place in places.items() if parameter not in names
    ]:
        raise ArgumentError(
            f"named_parameters is missing {len(missing)} of the optimizer's parameters: {', '.join(missing[:5])}. "
            "Name them all, or leave named_parameters out."
        )
    return names


def read_groups(groups: Any) -> tuple[int, dict[int, int]]:
    """Return the number of groups asked for, or else each listed parameter's group by its id()."""
    if not isinstance(groups, list | tuple):
        return (whole_count(groups, "groups") if groups else 0), {}
    group_of: dict[int, int] = {}
    for number, group in enumerate(groups):
        for parameter in [None] if isinstance(group, torch.Tensor) else group:
            if not isinstance(parameter, torch.Tensor) or id(parameter) in group_of:
                raise ArgumentError(f"groups[{number}] must be a list of parameters that are in no other group.")
            group_of[id(parameter)] = number
    return 0, group_of
