"""Loading an optimizer's state in place, and without changing a bit of it."""

from __future__ import annotations

from typing import Any

import torch

from horovod.torch._in_place import write_in_place
from horovod.torch._optimizer.arguments import parameters_of

_SHARED = ("param_groups", "state")


def load_exactly(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Like load_state_dict(), but the optimizer keeps its groups, dicts and tensors, which a wrapper may share."""
    # A wrapper such as SAM shares its groups with an inner optimizer, and its own load may replace either's.
    holders = [optimizer, *(each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))]
    before = [(holder, name, vars(holder)[name]) for holder in holders for name in _SHARED if name in vars(holder)]
    optimizer.load_state_dict(saved)
    _undo_casts(optimizer, saved)
    loaded = tuple(vars(holder)[name] for holder, name, _ in before)
    results = write_in_place(tuple(old for _, _, old in before), loaded, with_tensors=True)
    for (holder, name, _), result in zip(before, results, strict=True):
        vars(holder)[name] = result


def _undo_casts(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """load_state_dict() casts state to its parameter's dtype, after which this replica would drift from the rest."""
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        for key, value in saved["state"].get(number, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(key)
            if not isinstance(value, torch.Tensor) or not isinstance(loaded, torch.Tensor):
                if isinstance(value, str):  # load_state_dict() takes a string for a sequence, and mangles it.
                    optimizer.state[parameter][key] = value
            elif value.shape == parameter.shape and not value.is_sparse and not parameter.is_contiguous():
                # Fused kernels need the parameter's layout.
                optimizer.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)
