"""Comparing the ranks' weights and settings, and repairing weights that differ only by rounding.

[Note: Replicas]
At the steps that SampleSeries chooses, the ranks exchange one digest of some weights, which costs one small message.
If those differ, they compare a digest of every weight, and one rank sends the others its values of those that differ.
Unlike processors round an optimizer's arithmetic differently, so a difference that rounding can explain is overwritten.
Any other raises on every rank. A rank that waits in join() takes part in these exchanges, and is not compared.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from horovod._control import grouped, name_ranks
from horovod._control.health import mistakes
from horovod._core.diagnostics.digests import Digests
from horovod._core.engine import Engine
from horovod._core.ops import SUM, Allreduce, ReplicaVote

Weights = dict[str, torch.Tensor]  # by name, detached from autograd

_ROUNDINGS_IN_A_STEP = 4  # the most by which one update may differ, in units of the last place
_SETTINGS_TOLERANCE = 1e-6


class Replica(NamedTuple):
    """How to reach one rank's copy of a model."""

    read: Callable[[slice], Weights]  # It returns that slice of the weights, which have the same order on every rank.
    write: Callable[[str, torch.Tensor], object] | None  # It overwrites one weight, where that is possible.
    fix: str  # what to do if the replicas differ, in the words of the script's framework


class Difference(NamedTuple):
    text: str
    is_rounding: bool


def vote(engine: Engine, value: Any) -> dict[int, Any]:
    """Return the value of each rank that has not joined, by its hvd.rank(). It is empty if all sent the same."""
    return {engine.ranks[at]: answer for at, answer in engine.run(ReplicaVote(value)).items()}


def wait_for(engine: Engine, digests: Digests) -> None:
    if not digests.have_arrived():
        engine.wait_for_devices()  # Unlike a wait inside CUDA, this ends if a rank is lost.
    while not digests.have_arrived():
        time.sleep(1e-4)


def examine(engine: Engine, replica: Replica, steps: int) -> Difference | None:
    """Compare all weights, and repair what rounding in this many steps can explain. All ranks call this together."""
    weights = replica.read(slice(None))
    wait_for(engine, digests := Digests(list(weights.values())))
    tables = vote(engine, dict(zip(weights, digests.digests, strict=True)))
    if not tables:
        return None
    shared = [name for name in tables[min(tables)] if all(name in table for table in tables.values())]
    names = [name for name in shared if len({table[name] for table in tables.values()}) > 1]
    if not names:
        return None
    holders = grouped((tuple(tables[rank][name] for name in names), rank) for rank in sorted(tables))
    source = max(holders.values(), key=len)[0]  # the first rank of the largest group that agrees

    far = []
    for name in names:
        values = _values_of_rank(engine, source, weights[name])
        if not _is_within_rounding(weights[name], values, steps):
            far.append(name)
        elif replica.write is not None:
            replica.write(name, values)
    far_on_any = {name for names in vote(engine, far).values() for name in names}
    if far_on_any:
        return Difference(_describe([name for name in names if name in far_on_any], tables), is_rounding=False)
    outcome = f"Rank {source}'s values are copied to the others" if replica.write else "They are left as they are"
    return Difference(f"{_describe(names, tables)} {outcome}.", is_rounding=True)


def _values_of_rank(engine: Engine, source: int, weight: torch.Tensor) -> torch.Tensor:
    """This is a sum of bytes to which the other ranks add zeros, since a rank in join() cannot receive a broadcast."""
    values = torch.zeros_like(weight, memory_format=torch.contiguous_format)
    if engine.ranks[engine.communicator.rank] == source:
        values.copy_(weight)
    engine.run(Allreduce(engine.communicator, [values.view(-1).view(torch.uint8)], "replica", SUM, in_place=True))
    return values


def _is_within_rounding(own: torch.Tensor, other: torch.Tensor, steps: int) -> bool:
    """An update's rounding depends on the size of the whole tensor too, since an element may be close to zero."""
    if not (own.is_floating_point() or own.is_complex()):
        return torch.equal(own, other)
    # Half precision is too coarse to allow for every step: an update is computed in float32, and rarely rounds apart.
    roundings = _ROUNDINGS_IN_A_STEP * (steps + 3) if own.itemsize >= 4 else 2
    tolerance, wide = roundings * torch.finfo(own.dtype).eps, torch.promote_types(own.dtype, torch.float32)
    own, other = own.to(wide), other.to(wide)
    size = other.abs().nan_to_num_(0.0, 0.0).mean().item()
    return torch.allclose(own, other, tolerance, tolerance * size, equal_nan=True)


def _describe(names: list[str], tables: Mapping[int, Mapping[str, int]]) -> str:
    holders = grouped((tables[rank][names[0]], rank) for rank in sorted(tables))
    most, *rest = sorted(holders.values(), key=len, reverse=True)
    others = [rank for ranks in rest for rank in ranks]
    if len(most) > len(others):
        text = f"{names[0]!r} on {name_ranks(others)} is not what {name_ranks(most)} hold."
    else:
        text = f"{names[0]!r} is not the same on {name_ranks(most + others)}."
    more = len(names) - 1
    return f"{text} {more} more {'differ' if more > 1 else 'differs'} too." if more else text


def describe_unequal_settings(settings: Mapping[int, Mapping[str, Any]]) -> str:
    """Name the settings that differ between ranks by more than rounding. Return nothing if there are none."""
    differences = {}
    for name in dict.fromkeys(name for setting in settings.values() for name in setting):
        values = {rank: of_rank[name] for rank, of_rank in sorted(settings.items()) if name in of_rank}
        first = next(iter(values.values()))
        if not all(_are_close(value, first) for value in values.values()):
            differences[name] = grouped((repr(value), rank) for rank, value in values.items())
    return mistakes.describe_settings(differences) if differences else ""


def _are_close(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_SETTINGS_TOLERANCE) or repr(first) == repr(second)
    return bool(first == second)
