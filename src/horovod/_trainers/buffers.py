"""The part of a model that a forward pass can change: its buffers, and what its modules give as extra state."""

from __future__ import annotations

import collections
import contextlib
import copy
import math
from collections.abc import Iterator

import torch
from torch import nn

from horovod._core import global_process_set, hash_tensor, objects
from horovod._trainers.records import Pieces, Record, section
from horovod._trainers.values import SMALL, as_bytes, is_plain, pack


class Buffers:
    """A large buffer that all ranks began with, such as a table, is in no record until some rank changes it."""

    def __init__(self, model: nn.Module) -> None:
        """A collective."""
        self._model = model
        self._with_extra_state = {
            name: module
            for name, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self._large: dict[str, tuple[torch.Tensor, bytes]] = {}  # a copy of each on its device, and its piece
        large = {name: buffer for name, buffer in model.named_buffers() if is_plain(buffer) and buffer.numel() > SMALL}
        own = {name: hash_tensor(as_bytes(buffer)) for name, buffer in large.items()}
        everyone = objects.allgather_object(own, "the large buffers", global_process_set)
        alike = [name for name in large if all(other.get(name) == own[name] for other in everyone)]
        self._common = {name: large[name].detach().clone() for name in alike}

    def completed(self, records: list[Pieces]) -> list[Pieces]:
        """A checkpoint's weights have rank 0's buffers. So once one rank has changed a common one, all need theirs."""
        changed = [name for name in self._common if any(_key_of(name) in record for record in records)]
        unchanged = {_key_of(name): _joined({name: self._common[name]}) for name in changed}
        return [unchanged | record for record in records]

    def _is_common(self, name: str, buffer: torch.Tensor) -> bool:
        common = self._common.get(name)
        is_alike = common is not None and (common.shape, common.device) == (buffer.shape, buffer.device)
        return common is not None and is_alike and torch.equal(as_bytes(common), as_bytes(buffer))

    def pieces(self) -> Pieces:
        """Small buffers leave their device in one copy. A large one is often constant, and leaves only if it is not."""
        pieces, small = {}, collections.defaultdict(dict)  # type: ignore[var-annotated]
        for name, buffer in self._model.named_buffers():
            if is_plain(buffer) and buffer.numel() <= SMALL:
                small[buffer.device][name] = buffer
            elif is_plain(buffer) and not self._is_common(name, buffer):
                if name not in self._large or not torch.equal(self._large[name][0], as_bytes(buffer)):
                    self._large[name] = as_bytes(buffer).clone(), _joined({name: buffer})
                pieces[_key_of(name)] = self._large[name][1]
        pieces |= {f"buffers/small {number}": _joined(group) for number, group in enumerate(small.values())}
        extra = {name: module.get_extra_state() for name, module in self._with_extra_state.items()}
        return pieces | {f"extra state/{name}": pack(state) for name, state in extra.items()}

    @torch.no_grad()
    def restore(self, record: Record) -> None:
        for module, name, saved in self._saved_in(record):
            present = getattr(module, name, None)
            if present is not None and (present.shape, present.dtype) == (saved.shape, saved.dtype):
                present.copy_(saved)
            else:
                beside = next(self._model.parameters(), saved) if present is None else present
                setattr(module, name, saved.to(beside.device))
        self._set_extra_state(section(record, "extra state"))

    @contextlib.contextmanager
    def replaced_by(self, record: Record) -> Iterator[None]:
        """For a while, let the model have a record's values. A pass that is under way keeps the tensors that it has."""
        with contextlib.ExitStack() as undo:
            for module, name, saved in self._saved_in(record):
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, saved)
            extra = {name: copy.deepcopy(module.get_extra_state()) for name, module in self._with_extra_state.items()}
            undo.callback(self._set_extra_state, extra)
            self._set_extra_state(section(record, "extra state"))
            yield

    def _set_extra_state(self, states: dict[str, object]) -> None:
        for name, state in states.items():
            self._with_extra_state[name].set_extra_state(state)

    def _saved_in(self, record: Record) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
        present = dict(self._model.named_buffers())
        for path, common in self._common.items():
            if _key_of(path) not in record and path in present and not self._is_common(path, present[path]):
                owner, _, name = path.rpartition(".")
                yield self._model.get_submodule(owner), name, common.clone()
        for forms, data in section(record, "buffers").values():
            start = 0
            for path, type_name, shape in forms:
                dtype, (owner, _, name) = getattr(torch, type_name), path.rpartition(".")
                stop = start + math.prod(shape) * dtype.itemsize
                yield self._model.get_submodule(owner), name, data[start:stop].clone().view(dtype).view(shape)
                start = stop


def _key_of(large_buffer: str) -> str:
    return f"buffers/large {large_buffer}"


def _joined(buffers: dict[str, torch.Tensor]) -> bytes:
    forms = [(name, str(each.dtype).removeprefix("torch."), tuple(each.shape)) for name, each in buffers.items()]
    return pack((forms, torch.cat([as_bytes(each) for each in buffers.values()])))
