"""Loading an optimizer's state without changing a bit of it."""

from __future__ import annotations

from typing import Any

import torch

from horovod.torch._optimizer.arguments import parameters_of


def load_exactly(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """load_state_dict() casts state to its parameter's dtype, after which this replica would drift from the rest."""
    optimizer.load_state_dict(saved)
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of(optimizer), strict=False):
        for key, value in saved["state"].get(number, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(key)
            if not isinstance(value, torch.Tensor) or not isinstance(loaded, torch.Tensor):
                if isinstance(value, str):  # which it takes for a sequence to cast
                    optimizer.state[parameter][key] = value
            elif value.shape == parameter.shape and not value.is_sparse and not parameter.is_contiguous():
                # Fused kernels need the parameter's layout.
                optimizer.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif loaded.dtype != value.dtype:
                optimizer.state[parameter][key] = value.to(loaded.device)
