"""Saving and restoring, in place, the objects that a PerRank marks as each worker's own."""

from __future__ import annotations

import random
from typing import Any

import torch

from horovod.torch._in_place import write_in_place
from horovod.torch._optimizer import complete_state_dict, load_exactly
from horovod.torch.elastic._handlers import StateDictHandler, abandon_step, has_state_dict, load_buffers, read_buffers

_COLLECTIONS = (list, tuple, dict)
_BUFFERS = "roundel.buffers"  # In a PerRank module's saved state, this key holds what its state_dict() leaves out.


class PerRankHandler(StateDictHandler):
    """For a PerRank value that is changed in place.

    That is a random generator, a parameter, anything with a state_dict(), or a list, tuple or dict of only those.
    """

    def restore(self) -> None:
        self.sync()
        super().restore()

    def sync(self) -> None:
        for value in self.objects():
            if isinstance(value, torch.optim.Optimizer):
                abandon_step(value)

    def objects(self) -> list[Any]:
        return _objects_in(self.value)

    def _read(self) -> Any:
        return _read_own(self.value)

    def _load(self, state: Any) -> None:
        _load_own(self.value, state)

    @staticmethod
    def fits(value: Any) -> bool:
        if type(value) in _COLLECTIONS:  # A collection of generators alone is copied whole, so that it may grow.
            objects = _objects_in(value)
            return all(map(PerRankHandler.fits, objects)) and not all(map(_is_generator, objects))
        return _is_generator(value) or isinstance(value, torch.nn.Parameter) or has_state_dict(value)


def _is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator | random.Random) or hasattr(value, "bit_generator")


def _objects_in(value: Any) -> list[Any]:
    if type(value) not in _COLLECTIONS:
        return [value]
    return [found for item in (value.values() if type(value) is dict else value) for found in _objects_in(item)]


def _read_own(value: Any) -> Any:
    if type(value) in _COLLECTIONS:
        # One of modules and parameters is copied whole, since it may change its length, as a pool of snapshots does.
        is_copied = all(isinstance(member, torch.nn.Module | torch.nn.Parameter) for member in _objects_in(value))
        return value if is_copied else list(map(_read_own, _objects_in(value)))
    if isinstance(value, torch.nn.Parameter):
        return value.detach()
    if isinstance(value, torch.optim.Optimizer):
        return complete_state_dict(value)
    if isinstance(value, torch.Generator | random.Random):
        return value.get_state() if isinstance(value, torch.Generator) else value.getstate()
    if hasattr(value, "bit_generator"):  # NumPy's Generator
        return value.bit_generator.state
    state = value.state_dict()
    if buffers := read_buffers(value):
        state[_BUFFERS] = buffers
    return state


def _load_own(value: Any, state: Any) -> None:
    if type(value) in _COLLECTIONS:
        if all(map(PerRankHandler.fits, _objects_in(state))):  # It is a copy, as it always is in format 1.
            _take_copy(value, state)
            return
        for member, its_state in zip(_objects_in(value), state, strict=True):
            _load_own(member, its_state)
    elif isinstance(value, torch.nn.Parameter):
        value.detach().copy_(state.detach())
    elif isinstance(value, torch.optim.Optimizer):
        load_exactly(value, state)
    elif isinstance(value, torch.Generator | random.Random):
        (value.set_state if isinstance(value, torch.Generator) else value.setstate)(state)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = state
    else:
        buffers = state.pop(_BUFFERS, {}) if isinstance(value, torch.nn.Module) else {}
        value.load_state_dict(write_in_place(value.state_dict(), state))
        load_buffers(value, buffers)


def _take_copy(value: Any, copied: Any) -> Any:
    """Return `value` with the contents of `copied`, or `copied` itself where those do not fit."""
    if type(value) is not type(copied):
        return copied
    if type(value) is dict:
        merged = {key: _take_copy(value.get(key), item) for key, item in copied.items()}
        value.clear()
        value.update(merged)
    elif type(value) in _COLLECTIONS:
        members = [_take_copy(value[at] if at < len(value) else None, item) for at, item in enumerate(copied)]
        if type(value) is tuple:
            return tuple(members)
        value[:] = members
    elif _shapes_of(value) == _shapes_of(copied):
        _load_own(value, _read_own(copied))
    else:
        return copied
    return value


def _shapes_of(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return {name: getattr(entry, "shape", None) for name, entry in value.state_dict().items()}
    return getattr(value, "shape", None)
