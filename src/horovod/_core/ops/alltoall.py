"""Alltoall: every rank sends some of its rows to each rank.

In a small job, each request carries its rank's splits, so that every rank knows them all. That costs bytes as the cube
of the job's size. In a large job on several hosts, a request therefore carries only the common value of even splits.
If any rank's are uneven, the ranks first send each other one count each.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import in_rank_order
from horovod._core.ops.base import TensorOperation, form_facts
from horovod._core.transport import CPU, Communicator, flatten
from horovod._errors import ArgumentError

_MOST_RANKS_TO_SHARE_SPLITS = 8


def is_large_job(communicator: Communicator) -> bool:
    return communicator.size > _MOST_RANKS_TO_SHARE_SPLITS and not communicator.is_one_host


class Alltoall(TensorOperation):
    """Its result is the received tensor, and the number of rows that came from each rank."""

    kind = "alltoall"
    rule = STRICT
    has_large_payloads = True

    def __init__(self, communicator: Communicator, tensor: Any, name: str | None, splits: Any) -> None:
        what = self._set_sources([tensor], name)
        self._refuse_scalars(what)
        self.spec = self._row_forms()
        self._shares = shares = _checked_splits(splits, len(self.sources[0]), communicator.size, what)
        self._is_large_job = is_large_job(communicator)
        if self._is_large_job:
            self.detail = shares[0] if shares.count(shares[0]) == len(shares) else None
        else:
            self.detail = shares, self._payload(communicator, shares)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        if self._is_large_job:
            return self._execute_in_large_job(communicator, in_rank_order(details))
        (source,), (table, payloads) = self.sources, zip(*in_rank_order(details), strict=True)
        received = [row[communicator.rank] for row in table]
        target, width = source.new_empty((sum(received), *source.shape[1:])), math.prod(source.shape[1:])
        if width and any(map(any, table)):
            counts = [[rows * width for rows in row] for row in table]
            self._transport(communicator, payloads).alltoall(flatten(source), target.view(-1), counts)
        return [target, torch.tensor(received, dtype=torch.int32, device="cpu")]

    def _execute_in_large_job(self, communicator: Communicator, received: list[Any]) -> list[torch.Tensor]:
        """`received` has the rows that each rank sends to every rank, or None where its splits are uneven."""
        (source,), me, size = self.sources, communicator.rank, communicator.size
        if None in received:
            outgoing = torch.tensor(self._shares, dtype=torch.int64, device=CPU)
            communicator.transport(CPU).alltoall(outgoing, incoming := torch.empty_like(outgoing), [[1] * size] * size)
            received = incoming.tolist()
        target, width = source.new_empty((sum(received), *source.shape[1:])), math.prod(source.shape[1:])
        if width:
            counts: list[Any] = [{me: rows * width} for rows in received]  # Only this rank's column and row are read.
            counts[me] = [rows * width for rows in self._shares]
            communicator.transport(source.device).alltoall(flatten(source), target.view(-1), counts)
        return [target, torch.tensor(received, dtype=torch.int32, device="cpu")]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec, shape_label="shape after the first dimension")


def _checked_splits(splits: Any, rows: int, size: int, what: str) -> tuple[int, ...]:
    values = [] if splits is None else splits.tolist() if hasattr(splits, "tolist") else splits
    if not isinstance(values, list | tuple) or not all(hasattr(value, "__index__") for value in values):
        raise ArgumentError(f"{what} needs splits to be one whole number for each rank, and got {splits!r}.")
    if not values:
        if rows % size:
            raise ArgumentError(f"{what} cannot share {rows} rows evenly between {size} ranks. Pass splits.")
        return (rows // size,) * size
    values = [int(value) for value in values]
    if len(values) != size or min(values) < 0 or sum(values) != rows:
        raise ArgumentError(
            f"{what} got splits {values}. It needs {size} counts, none negative, "
            f"that add up to the tensor's {rows} rows."
        )
    return tuple(values)
