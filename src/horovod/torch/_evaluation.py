"""Evaluating on several ranks with the result of one process: a sampler that does not pad, and a weighted average."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any, SupportsFloat, TypeVar, overload

import numpy as np
import torch.distributed as dist
import torch.utils.data

from horovod._control import name_ranks
from horovod._core import (
    ProcessSet,
    check_process_set,
    engine_of,
    global_process_set,
    is_initialized,
    objects,
    unregistered_error,
)
from horovod._errors import ArgumentError, MismatchError
from horovod.torch._plain_gather import allgather_json

_Key = TypeVar("_Key", bound=Hashable)
_Entry = tuple[float, float]  # a value and its weight


class UnpaddedSampler(torch.utils.data.Sampler[int]):
    """Gives each row to exactly one rank, in order: rank r of n takes rows r, r + n, and so on.

    DistributedSampler repeats rows until all ranks have as many, which changes a metric. Here a rank may have one row
    fewer than another, or none, so the loop over the batches must run no collective.

    The ranks are Horovod's, or before hvd.init() those of torch.distributed's default group. They are read at each use,
    so the sampler follows an elastic reset.
    """

    def __init__(self, dataset: Sized, process_set: ProcessSet = global_process_set) -> None:
        if not isinstance(dataset, Sized):
            raise ArgumentError(f"UnpaddedSampler needs a dataset with a length; a {type(dataset).__name__} has none.")
        check_process_set(process_set)
        self.dataset, self.process_set = dataset, process_set

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows())

    def __len__(self) -> int:
        return len(self._rows())

    def _rows(self) -> range:
        if _uses_default_group(self.process_set, "UnpaddedSampler"):
            return range(dist.get_rank(), len(self.dataset), dist.get_world_size())
        rank, size = self.process_set.rank(), self.process_set.size()
        if rank is None or size is None:
            raise unregistered_error(self.process_set)
        return range(rank, len(self.dataset), size)


@overload
def average_metrics(
    metrics: Mapping[_Key, SupportsFloat],
    weight: SupportsFloat | Mapping[_Key, SupportsFloat] = ...,
    name: str | None = ...,
    process_set: ProcessSet = ...,
) -> dict[_Key, float]: ...


@overload
def average_metrics(
    metrics: SupportsFloat, weight: SupportsFloat = ..., name: str | None = ..., process_set: ProcessSet = ...
) -> float: ...


def average_metrics(
    metrics: Any, weight: Any = 1, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Return the weighted average over ranks of a number, or of each number in a dict. Every rank must call it.

    `weight` is how many rows or tokens this rank's value is the mean of: one number, or a dict with the same keys.
    A value with weight 0 is ignored, even if it is NaN. If all weights are 0, the average is NaN. The arithmetic is in
    float64, and every rank gets the same floats. If the keys differ between ranks, all raise MismatchError.

    The ranks are Horovod's, or before hvd.init() those of torch.distributed's default group.
    """
    own = _entries(metrics, weight)
    if _uses_default_group(process_set, "average_metrics"):
        ranks: Sequence[int] = range(dist.get_world_size())
        parts = _gather_over_default_group(own)
    else:
        parts, ranks = objects.allgather_object(own, name, process_set), engine_of(process_set).ranks
    _check_keys(dict(zip(ranks, parts, strict=True)))
    return {key: _mean([part[key] for part in parts]) for key in own} if isinstance(own, dict) else _mean(parts)


def _uses_default_group(process_set: ProcessSet, call: str) -> bool:
    if is_initialized() or process_set is not global_process_set:
        return False
    if not dist.is_initialized():
        raise ArgumentError(f"{call} needs a job. Call hvd.init() or torch.distributed.init_process_group() first.")
    return True


class _KeyText(str):
    """Stands for a key that only other ranks have, in an error's message."""

    __repr__ = str.__str__


def _gather_over_default_group(own: _Entry | dict[Any, _Entry]) -> list[Any]:
    if not isinstance(own, dict):
        return allgather_json(own)
    keys = {_text_of(key): key for key in own}
    return [
        {keys.get(text, _KeyText(text)): entry for text, entry in part.items()} if isinstance(part, dict) else part
        for part in allgather_json({text: own[key] for text, key in keys.items()})
    ]


def _text_of(key: Any) -> str:
    """Equal keys need the same text, though one may be NumPy's, and the order of a set differs between processes."""
    if isinstance(key, tuple):
        return f"({', '.join(map(_text_of, key))})"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(_text_of, key)))}}}"
    return repr(key.item() if isinstance(key, np.generic) else key)


def _entries(metrics: Any, weight: Any) -> _Entry | dict[Any, _Entry]:
    if not isinstance(metrics, Mapping):
        return _entry(metrics, weight, "")
    weights = weight if isinstance(weight, Mapping) else dict.fromkeys(metrics, weight)
    if weights.keys() != metrics.keys():
        raise ArgumentError(
            f"average_metrics got weights for {list(weights)} and metrics for {list(metrics)}. "
            "Give a weight for each metric, or one number for all."
        )
    return {key: _entry(value, weights[key], f" of {key!r}") for key, value in metrics.items()}


def _entry(value: Any, weight: Any, of_key: str) -> _Entry:
    value, weight = _number(value, f"the value{of_key}"), _number(weight, f"the weight{of_key}")
    if not 0 <= weight < math.inf:
        raise ArgumentError(f"average_metrics needs the weight{of_key} to be finite and at least 0, not {weight}.")
    return value, weight


def _number(given: Any, what: str) -> float:
    shape = getattr(given, "shape", None)  # Tensors and NumPy's values have one.
    value = given.item() if shape is not None and math.prod(shape) == 1 else given
    if not isinstance(value, numbers.Real):
        found = f"a {type(value).__name__}" + (
            f" of shape {list(shape)}" if shape is not None and value is given else ""
        )
        raise ArgumentError(f"average_metrics needs {what} to be one real number, not {found}.")
    return float(value)


def _check_keys(parts: Mapping[int, _Entry | dict[Any, _Entry]]) -> None:
    groups: dict[frozenset[Any] | None, list[int]] = {}
    for rank, part in parts.items():
        groups.setdefault(frozenset(part) if isinstance(part, dict) else None, []).append(rank)
    if len(groups) > 1:
        found = "; ".join(
            f"{'one number' if keys is None else f'the keys {sorted(keys, key=repr)}'} on {name_ranks(ranks)}"
            for keys, ranks in groups.items()
        )
        raise MismatchError(
            f"average_metrics got {found}. Pass the same keys on every rank, with weight 0 where a rank has no value."
        )


def _mean(entries: Sequence[_Entry]) -> float:
    counted = [(value, weight) for value, weight in entries if weight]
    total = sum(weight for _, weight in counted)
    return sum(value * weight for value, weight in counted) / total if counted else math.nan
