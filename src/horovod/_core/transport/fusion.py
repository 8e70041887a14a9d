"""Presenting a list of tensors to a transport as a few flat ones."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._core.transport.base import Mover
from horovod._core.transport.staging_area import MOST_TENSORS, Parcel, StagingArea

Move = Callable[[torch.Tensor, torch.Tensor], None]
_dtype_of = operator.attrgetter("dtype")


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


class Fuser:
    """Large tensors travel in place, small ones through one reused buffer.

    The grouping depends on sizes and types alone, so it is the same on every rank and in every run.
    """

    def __init__(self) -> None:
        areas = functools.cache(StagingArea)
        self._layout = functools.lru_cache(maxsize=256)(functools.partial(_lay_out, areas))

    def move_all(
        self,
        transport: Mover,
        move: Move,
        sources: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor],
        move_each: Callable[[list[torch.Tensor]], None] | None = None,
    ) -> None:
        """Apply `move` to tensors that are all on one device.

        `move_each`, if given, takes all the large tensors of one dtype in one call, and works in place.
        """
        if len(sources) == 1:
            move_one(move, sources[0], targets[0])
            return
        # Not shapes, whose making would set off the garbage collector.
        kinds = tuple(map(_dtype_of, sources)), tuple(map(torch.Tensor.numel, sources))
        trips = self._layout(*kinds, sources[0].device, transport.fuse_below, transport.fuse_bytes)
        for pick, parcel in trips:  # all first, since moving one pushes the tensors' records out of the cache
            if parcel is not None:
                parcel.aim_at(pick(sources))
        if move_each is not None:
            _move_together(move_each, [(pick(sources), pick(targets)) for pick, parcel in trips if parcel is None])
        for pick, parcel in trips:
            if parcel is None:
                if move_each is None:
                    move_one(move, pick(sources), pick(targets))
                continue
            parcel.pack(pick(sources))
            move(parcel.flat, parcel.flat)
            if targets is not sources:
                parcel.aim_at(pick(targets))
            parcel.unpack(pick(targets))


def _move_together(
    move_each: Callable[[list[torch.Tensor]], None], pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> None:
    """Every rank must make the same calls, so a tensor with another layout is copied, and not moved by itself."""
    for dtype in dict.fromkeys(source.dtype for source, _ in pairs):
        alike = [(source, target) for source, target in pairs if source.dtype == dtype and source.numel()]
        flats = [
            (target if source is target else target.copy_(source)).view(-1)
            if is_plain_memory(target)
            else source.clone(memory_format=torch.contiguous_format).view(-1)
            for source, target in alike
        ]
        if flats:
            move_each(flats)
        for flat, (_, target) in zip(flats, alike, strict=True):
            if not is_plain_memory(target):
                target.copy_(flat.view(target.shape))


def _lay_out(
    area_for: Callable[[torch.device, int], StagingArea],
    dtypes: tuple[torch.dtype, ...],
    counts: tuple[int, ...],
    device: torch.device,
    fuse_below: int,
    fuse_bytes: int,
) -> list[tuple[Callable[[Sequence[torch.Tensor]], Any], Parcel | None]]:
    """For each trip, how to pick its tensor or tensors from the list, and the parcel of those that share one."""
    groups: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for position, dtype in enumerate(dtypes):
        length = counts[position] * dtype.itemsize
        if length >= fuse_below:
            groups.append([position])
            continue
        group, used = filling.get(dtype, (None, 0))
        if group is None or used + length > fuse_bytes or len(group) == MOST_TENSORS:
            group, used = [], 0
            groups.append(group)
        group.append(position)
        filling[dtype] = group, used + length

    def parcel_for(group: list[int]) -> Parcel:
        return Parcel(area_for(device, fuse_bytes), dtypes[group[0]], [counts[position] for position in group])

    with torch.inference_mode(False):
        return [(operator.itemgetter(*group), parcel_for(group) if len(group) > 1 else None) for group in groups]
