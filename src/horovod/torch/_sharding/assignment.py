"""Which rank steps which rows of each parameter. It is pure, so that every rank computes the same answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

_TOLERATED_IMBALANCE = 1.05
_LEAST_PIECE = 2**14  # elements; a smaller piece would cost more to send than it saves
# Pieces start at multiples of this many elements. Vectorized kernels then treat each element as they do in the whole
# tensor, which keeps the bits the same.
_ALIGNMENT = 64


class ParameterInfo(NamedTuple):
    name: str
    rows: int  # 1 for a scalar
    row_length: int
    is_trained: bool
    can_split: bool
    memory: str | None = None  # a label that is the same for parameters whose memory overlaps

    @property
    def numel(self) -> int:
        return self.rows * self.row_length


Rows = tuple[int, int]  # the first row, and the one after the last
Assignment = dict[str, dict[int, Rows]]  # for each parameter's name, the rows of each rank that has any


def assign(groups: Sequence[Sequence[ParameterInfo]], ranks: Sequence[int]) -> Assignment:
    """Give out whole tensors by size, and split the largest only where the balance needs it.

    A group's assignment depends on the groups before it alone, so adding a group moves no state. Frozen tensors are
    balanced apart from the trained ones. Parameters that share memory stay whole and have one owner, since otherwise
    one owner's broadcast would overwrite the other's update.
    """
    assignment: Assignment = {}
    memory_owners: dict[str, int] = {}
    for is_trained in (True, False):
        loads = dict.fromkeys(ranks, 0)
        for group in groups:
            tensors = sorted(
                (entry for entry in group if entry.is_trained == is_trained), key=lambda t: (-t.numel, t.name)
            )
            splittable = [tensor for tensor in tensors if _splits(tensor, ranks)]
            for count in range(len(splittable) + 1):
                new_owners = dict(memory_owners)
                placed, new_loads = _place(tensors, set(splittable[:count]), loads, new_owners)
                if max(new_loads.values()) * len(ranks) <= _TOLERATED_IMBALANCE * sum(new_loads.values()):
                    break
            assignment, loads, memory_owners = assignment | placed, new_loads, new_owners
    return assignment


def _row_unit(tensor: ParameterInfo) -> int:
    return _ALIGNMENT // math.gcd(tensor.row_length, _ALIGNMENT)


def _splits(tensor: ParameterInfo, ranks: Sequence[int]) -> bool:
    return tensor.can_split and tensor.memory is None and _piece_count(tensor, len(ranks)) > 1


def _piece_count(tensor: ParameterInfo, size: int) -> int:
    return min(size, tensor.numel // _LEAST_PIECE, tensor.rows // _row_unit(tensor))


def _place(
    tensors: Sequence[ParameterInfo], split: set[ParameterInfo], before: dict[int, int], memory_owners: dict[str, int]
) -> tuple[Assignment, dict[int, int]]:
    placed: Assignment = {}
    loads = dict(before)
    for tensor in tensors:
        count, unit = _piece_count(tensor, len(loads)) if tensor in split else 1, _row_unit(tensor)
        bounds = [tensor.rows // unit * at // count * unit for at in range(count)] + [tensor.rows]
        lightest = sorted(sorted(loads, key=loads.__getitem__)[:count])
        if tensor.memory is not None:
            lightest = [memory_owners.setdefault(tensor.memory, lightest[0])]
        placed[tensor.name] = {rank: (bounds[at], bounds[at + 1]) for at, rank in enumerate(lightest)}
        for rank, (start, stop) in placed[tensor.name].items():
            loads[rank] += (stop - start) * tensor.row_length
    return placed, loads
