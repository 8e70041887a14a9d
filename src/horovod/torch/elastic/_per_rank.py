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
        return list(map(_read_own, _objects_in(value)))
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
        # Format 1 of a checkpoint holds such a collection itself, with copies of its objects.
        is_copy = all(map(PerRankHandler.fits, _objects_in(state))) and bool(_objects_in(state))
        for member, its_state in zip(_objects_in(value), _read_own(state) if is_copy else state, strict=True):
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
