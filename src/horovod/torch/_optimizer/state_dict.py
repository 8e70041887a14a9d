"""Saving all of an optimizer's state, and loading it in place without changing a bit of it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from horovod._errors import ArgumentError
from horovod._torch_private import map_leaves
from horovod.torch._in_place import write_in_place
from horovod.torch._optimizer.arguments import parameters_of
from horovod.torch._optimizer.wrappers import inner_optimizers, takes_hooks

_SHARED = ("param_groups", "state")
_INNER = "roundel_inner_optimizers"  # Checkpoints hold this key.


def complete_state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's state_dict(), with that of each optimizer inside it, for load_exactly()."""
    saved, inner = optimizer.state_dict(), inner_optimizers(optimizer)
    if not inner:
        return saved
    state = saved.get("state")
    entries = set(map(id, state.values())) if isinstance(state, dict) else set()

    def is_included(each: torch.optim.Optimizer) -> bool:
        own = getattr(each, "state", None)
        return bool(own) and isinstance(own, dict) and entries.issuperset(map(id, own.values()))

    return {**saved, _INNER: [None if is_included(wrapped) else wrapped.state_dict() for wrapped in inner]}


def parameter_keys(saved: dict[str, Any]) -> list[Any]:
    """The key of each parameter in a state_dict(), in the order of the groups."""
    return [key for group in saved["param_groups"] for key in group["params"]]


def without_parameter_state(saved: dict[str, Any]) -> dict[str, Any]:
    """A state_dict() with only the entries that belong to no parameter, such as one count of steps for all."""
    keys = set(parameter_keys(saved))
    return saved | {"state": {key: entry for key, entry in saved["state"].items() if key not in keys}}


def load_exactly(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Like load_state_dict(), but the optimizer keeps its groups, dicts and tensors, which a wrapper may share."""
    holders = [optimizer, *inner_optimizers(optimizer)]
    inner_saved = saved.get(_INNER, [None] * (len(holders) - 1))
    if len(inner_saved) != len(holders) - 1:
        raise ArgumentError(
            f"The saved optimizer wrapped {len(inner_saved)} others, and this {type(optimizer).__name__} wraps "
            f"{len(holders) - 1}. Build it as it was built then."
        )
    # A wrapper such as SAM shares its groups with an inner optimizer, and its own load may replace either's.
    before = [(holder, name, vars(holder)[name]) for holder in holders for name in _SHARED if name in vars(holder)]
    with contextlib.ExitStack() as stack:
        for holder in filter(takes_hooks, holders):
            stack.enter_context(_without_casts(holder))
        optimizer.load_state_dict({key: value for key, value in saved.items() if key != _INNER})
        for holder, its_saved in zip(holders[1:], inner_saved, strict=True):
            if its_saved is not None:
                holder.load_state_dict(its_saved)
    for holder, name, old in before:
        vars(holder)[name] = write_in_place(old, vars(holder)[name], with_tensors=True)


@contextlib.contextmanager
def _without_casts(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """PyTorch's load_state_dict() casts state to its parameter's dtype, and rebuilds whatever can be iterated.

    The replica would then drift from the rest. Hooks undo that, since a subclass may call the method with other keys.
    """
    entries: list[tuple[torch.Tensor, Any]] = []

    def note_entries(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        state = dict(saved["state"])
        entries.clear()
        for key, parameter in zip(parameter_keys(saved), parameters_of(optimizer), strict=False):
            if key in state:
                entries.append((parameter, state[key]))
                state[key] = _safe_to_rebuild(state[key])
        return {**saved, "state": state}

    def put_back(_: Any) -> None:
        for parameter, entry in entries:
            optimizer.state[parameter] = _exact_entry(entry, optimizer.state[parameter], parameter)

    with optimizer.register_load_state_dict_pre_hook(note_entries):  # noqa: SIM117
        with optimizer.register_load_state_dict_post_hook(put_back, prepend=True):
            yield


def _safe_to_rebuild(value: Any) -> Any:
    """Leave out what PyTorch would fail to rebuild from its items, such as a named tuple or a NumPy array."""
    if isinstance(value, dict):
        return {key: _safe_to_rebuild(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_safe_to_rebuild, value))
    return value if isinstance(value, torch.Tensor) or not isinstance(value, Iterable) else None


def _exact_entry(saved: Any, loaded: Any, parameter: torch.Tensor) -> Any:
    """What the load has added stays, as does a number that it has turned into a tensor."""
    moved = functools.partial(_on_device_of, parameter)
    if type(saved) is not dict:
        return map_leaves(moved, saved)
    for key, value in saved.items():
        if isinstance(value, torch.Tensor) and isinstance(loaded.get(key), torch.Tensor):
            loaded[key] = _exact_tensor(value, loaded[key], parameter)
        elif isinstance(value, Iterable) and key in loaded:
            loaded[key] = map_leaves(moved, value)
    return loaded


def _on_device_of(parameter: torch.Tensor, value: Any) -> Any:
    return value.to(parameter.device) if isinstance(value, torch.Tensor) else value


def _exact_tensor(saved: torch.Tensor, loaded: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    if saved.shape == parameter.shape and not saved.is_sparse and not parameter.is_contiguous():
        return torch.empty_like(parameter, dtype=saved.dtype).copy_(saved)  # Fused kernels need the parameter's layout.
    return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
