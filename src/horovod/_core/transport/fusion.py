"""Presenting a list of tensors to a transport as a few flat ones."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from horovod._core.transport.base import Transport, offsets
from horovod._torch_private import copy_each

Move = Callable[[torch.Tensor, torch.Tensor], None]


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the bytes behind a tensor are its values, in order. Conjugation and negation can be lazy."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def flatten(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor if is_plain_memory(tensor) else tensor.clone(memory_format=torch.contiguous_format)).view(-1)


def move_one(move: Move, source: torch.Tensor, target: torch.Tensor) -> None:
    """Run a collective that needs flat tensors on one of any layout."""
    if is_plain_memory(target):
        flat = target if target.ndim == 1 else target.view(-1)
        move(flat if source is target else flatten(source), flat)
    else:
        copy = source.clone(memory_format=torch.contiguous_format)
        move(copy.view(-1), copy.view(-1))
        target.copy_(copy)


@dataclasses.dataclass
class _Run:
    """Small tensors that travel together."""

    positions: list[int]
    flat: torch.Tensor
    views: list[torch.Tensor]


class Fuser:
    """Large tensors travel in place, small ones through one reused buffer.

    The grouping depends on shapes and types alone, so it is the same on every rank and in every run.
    """

    def __init__(self) -> None:
        self._buffers: dict[torch.device, torch.Tensor] = {}
        self._layout = functools.lru_cache(maxsize=256)(functools.partial(_lay_out, self._buffers))

    def move_all(
        self, transport: Transport, move: Move, sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]
    ) -> None:
        """Apply `move` to tensors that are all on one device."""
        if len(sources) == 1:
            move_one(move, sources[0], targets[0])
            return
        kinds = tuple([(tensor.dtype, tensor.shape) for tensor in sources])
        for run in self._layout(kinds, sources[0].device, transport.fuse_below, transport.fuse_bytes):
            if isinstance(run, int):
                move_one(move, sources[run], targets[run])
            else:
                copy_each(run.views, [sources[at] for at in run.positions])
                move(run.flat, run.flat)
                copy_each([targets[at] for at in run.positions], run.views)


def _lay_out(
    buffers: dict[torch.device, torch.Tensor],
    kinds: tuple[tuple[torch.dtype, torch.Size], ...],
    device: torch.device,
    fuse_below: int,
    fuse_bytes: int,
) -> list[int | _Run]:
    groups: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for position, (dtype, shape) in enumerate(kinds):
        length = shape.numel() * dtype.itemsize
        if length >= fuse_below:
            groups.append([position])
            continue
        group, used = filling.get(dtype, (None, 0))
        if group is None or used + length > fuse_bytes:
            group, used = [], 0
            groups.append(group)
        group.append(position)
        filling[dtype] = group, used + length

    def as_run(group: list[int]) -> _Run:
        if device not in buffers:
            buffers[device] = torch.empty(fuse_bytes, dtype=torch.uint8, device=device)
        dtype, shapes = kinds[group[0]][0], [kinds[position][1] for position in group]
        starts = offsets([shape.numel() for shape in shapes])
        flat = buffers[device].view(dtype)[: starts[-1]]
        return _Run(group, flat, [flat[starts[at] : starts[at + 1]].view(shape) for at, shape in enumerate(shapes)])

    with torch.inference_mode(False):
        return [group[0] if len(group) == 1 else as_run(group) for group in groups]
