"""Writing new values into the objects that hold the old ones, since other code may hold those objects too."""

from __future__ import annotations

import types
from typing import Any

import torch

from horovod._core import overlaps_itself

_NEVER_WRITTEN = (type, types.FunctionType, types.MethodType, types.ModuleType, torch.Tensor)


class LiveOptimizer:
    """Takes the place of an optimizer inside a saved state, as in a scheduler that wraps another scheduler."""


def _has_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, _NEVER_WRITTEN)


def optimizers_inside(value: Any, seen: set[int] | None = None) -> list[torch.optim.Optimizer]:
    seen = set() if seen is None else seen
    if id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, torch.optim.Optimizer):
        return [value]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    members = [*members, *(vars(value).values() if _has_attributes(value) else ())]
    return [optimizer for member in members for optimizer in optimizers_inside(member, seen)]


def write_in_place(old: Any, new: Any, with_tensors: bool = False) -> Any:
    """Return `old` with the contents of `new`, or `new` itself where `old` cannot take them.

    Dicts, lists and plain objects are written in place, as are parameters. Other tensors are only `with_tensors`.
    """
    results: dict[int, Any] = {}  # by the id of each new object
    written: set[int] = set()  # an old object that stood in two places can take only one new value

    def visit(old: Any, new: Any) -> Any:
        if isinstance(new, LiveOptimizer):
            return old
        if id(new) in results:
            return results[id(new)]
        if old is new or type(old) is not type(new) or id(old) in written:
            return new
        if type(new) is tuple:
            return tuple(map(visit, old, new)) if len(old) == len(new) else new
        if isinstance(new, torch.Tensor):
            if not (with_tensors or isinstance(new, torch.nn.Parameter)) or not _can_take(old, new):
                return new
        elif not isinstance(new, dict | list) and not (_has_attributes(new) and _is_only_attributes(new)):
            return new
        written.add(id(old))
        results[id(new)] = old
        if isinstance(new, torch.Tensor):
            old.detach().copy_(new)
        elif isinstance(new, list):
            old[:] = [visit(old[at] if at < len(old) else None, item) for at, item in enumerate(new)]
        elif isinstance(new, dict):
            items = [(key, visit(old.get(key), item)) for key, item in new.items()]
            old.clear()
            for key, item in items:
                old[key] = item
        if _has_attributes(new):
            visit(vars(old), vars(new))
        return old

    return visit(old, new)


def _is_only_attributes(value: Any) -> bool:
    """Whether an object's attributes are all of its state. That of a random generator, for one, is elsewhere."""
    return type(value).__new__ is object.__new__ and not any(
        vars(kind).get("__slots__") for kind in type(value).__mro__
    )


def _can_take(old: torch.Tensor, new: torch.Tensor) -> bool:
    if old.layout is not torch.strided or new.layout is not torch.strided or old.is_inference():
        return False
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device) and not overlaps_itself(old)
