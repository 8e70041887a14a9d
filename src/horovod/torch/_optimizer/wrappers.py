"""Optimizers that wrap others, as Lookahead and SAM do. Some never call the constructor of their base class."""

from __future__ import annotations

from typing import Any

import torch


def inner_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    """Those that it holds as attributes, alone or in a list, a tuple or a dict, and those that they hold in turn."""
    found = [optimizer]
    for holder in found:  # The list grows as the search goes on.
        for value in vars(holder).values():
            members = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            )
            for member in members:
                if isinstance(member, torch.optim.Optimizer) and not any(member is known for known in found):
                    found.append(member)
    return found[1:]


def takes_hooks(optimizer: Any) -> bool:
    """Whether it has the tables of hooks that the constructor of torch.optim.Optimizer makes."""
    try:
        optimizer.register_state_dict_pre_hook(lambda _: None).remove()
    except AttributeError:
        return False
    return True
