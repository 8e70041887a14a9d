"""Data and other state that differ by rank, in an elastic job of any framework."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from horovod._core import rank, size
from horovod._counts import whole_count
from horovod._errors import ArgumentError


class PerRank:
    """Marks a value of a state as each worker's own. It is saved and restored, and never replaced with rank 0's.

    The state's attribute is the value itself: `TorchState(reader=PerRank(reader)).reader` is `reader`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value


class ElasticStream:
    """Batches from a stream of rows, of which each is trained once, however the ranks change.

    `rows_from(position)` must give the same rows on every rank, from that one on. Each rank reads all of them and keeps
    its own, so decode a row after it has left the stream. Put the stream in the TorchState, and commit after the step.
    """

    def __init__(self, rows_from: Callable[[int], Iterable[Any]], batch_size: int) -> None:
        if not callable(rows_from):
            raise ArgumentError(f"ElasticStream needs a function from a position to the rows, not {rows_from!r}.")
        self._rows_from, self.batch_size = rows_from, whole_count(batch_size, "batch_size")
        self.position = 0  # the rows that all ranks together have been given; set it to 0 for another epoch

    def __iter__(self) -> Iterator[list[Any]]:
        """Every rank gets the same number of batches. Nothing is padded, so the last may be short or empty."""
        rows = iter(self._rows_from(self.position))
        while of_all_ranks := list(itertools.islice(rows, self.batch_size * size())):
            self.position += len(of_all_ranks)
            yield of_all_ranks[rank() :: size()]

    def state_dict(self) -> dict[str, int]:
        return {"version": 1, "position": self.position}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.position = state_dict["position"]
