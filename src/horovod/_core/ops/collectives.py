"""The collectives on tensors. Each takes a list, so a single tensor is a group of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import Operation, in_rank_order
from horovod._core.ops.recipe import Recipe, recipe_for
from horovod._core.ops.reduction import Reduction, reduction_of
from horovod._core.ops.tensors import DTYPES, form_facts, form_of, sources_of, targets_for
from horovod._core.transport import (
    CPU,
    Carried,
    Communicator,
    Mover,
    ReduceOp,
    StreamOrder,
    even_shares,
    flatten,
    payload_of,
)
from horovod._errors import ArgumentError


class TensorOperation(Operation):
    """Its result is a list of tensors."""

    sources: list[torch.Tensor]

    def _take(self, tensors: Sequence[Any], name: str | None, in_place: bool = False) -> str:
        """Check the caller's arguments, and return what to call this operation in an error."""
        if name is not None and type(name) is not str:
            if not isinstance(name, str):
                raise ArgumentError(f"{self.kind} needs a string as its name, and got {name!r}.")
            name = "".join(name)
        self.name = name or None
        what = f"{self.kind} '{name}'" if name else self.kind
        self.sources = sources = sources_of(tensors, what, in_place)
        if sources[0].is_cuda:
            self.order = StreamOrder.after_current([sources[0].device], sources)
        return what

    def _aim(self, in_place: bool, what: str) -> None:
        """Make the targets on the caller's thread, so that they belong to its stream."""
        self.targets = targets_for(self.sources, in_place, what)
        if self.order is not None and not in_place:
            self.order = StreamOrder.after_current([self.sources[0].device], [*self.sources, *self.targets])

    def _payload(self, communicator: Communicator, shares: Sequence[int] = ()) -> bytes | None:
        """The source's bytes, if they are few enough to ride along with the request.

        Where `shares` has each rank's number of rows, this rank's own stay behind.
        """
        first, start, stop = self.sources[0], 0, 0
        if shares and first.nbytes:
            row_bytes = first.nbytes // len(first)
            start = sum(shares[: communicator.rank]) * row_bytes
            stop = start + shares[communicator.rank] * row_bytes
        is_small = first.nbytes - (stop - start) <= communicator.rounds.payload_bytes
        return payload_of(first, start, stop) if is_small and len(self.sources) == 1 and first.is_cpu else None

    def _transport(self, communicator: Communicator, payloads: Sequence[Any]) -> Mover:
        """A second trip is needed only if some rank's source has not ridden along."""
        return (
            communicator.transport(self.sources[0].device) if None in payloads else Carried(communicator.rank, payloads)
        )

    def _need_rows(self, what: str) -> None:
        if any(source.ndim == 0 for source in self.sources):
            raise ArgumentError(f"{what} splits along the first dimension, which a scalar lacks. Use reshape(1).")

    def _row_forms(self) -> tuple[Any, ...]:
        return tuple((dtype, device, shape[1:]) for dtype, device, shape in map(form_of, self.sources))


def _reduction_facts(spec: tuple[int, float, float]) -> dict[str, str]:
    return {"the op": ReduceOp(spec[0]).name, "prescale_factor": str(spec[1]), "postscale_factor": str(spec[2])}


class Allreduce(TensorOperation):
    kind = "allreduce"
    recipe: Recipe | None = None

    def __init__(
        self, communicator: Communicator, tensors: Sequence[Any], name: str | None, reduction: Reduction, in_place: bool
    ) -> None:
        what = self._take(tensors, name, in_place)
        sources, first = self.sources, self.sources[0]
        self.reduction = reduction
        self._aim(in_place, what)
        if len(sources) == 1 and (recipe := recipe_for(communicator, reduction, first)):
            self.recipe, self.spec = recipe, recipe.spec
            if recipe.rides_along:
                self.detail = payload_of(first)
        else:
            reduction.check(sources, what)
            self.spec = reduction.spec, tuple(map(form_of, sources))

    @classmethod
    def neutral(cls, communicator: Communicator, spec: Any, device_for: Callable[[str], torch.device]) -> Allreduce:
        """The part of a rank that has nothing to add."""
        reduction = reduction_of(*spec[0])
        tensors = [
            torch.full(shape, reduction.neutral(DTYPES[dtype]), dtype=DTYPES[dtype], device=device_for(device))
            for dtype, device, shape in spec[1]
        ]
        return cls(communicator, tensors, None, reduction, in_place=True)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        if (recipe := self.recipe) is None:
            self.reduction.allreduce(communicator, self.sources, self.targets)
        elif recipe.rides_along:
            recipe.reduce_payloads(details, self.targets[0])
        else:
            recipe.reduce_over(communicator.transport(CPU), self.sources[0], self.targets[0])
        return self.targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec[1]) | _reduction_facts(spec[0])


class Broadcast(TensorOperation):
    kind = "broadcast"
    rule = STRICT

    def __init__(
        self,
        communicator: Communicator,
        tensors: Sequence[Any],
        name: str | None,
        root: tuple[int, int],
        in_place: bool,
        labels: Sequence[str] = (),
    ) -> None:
        """`root` is the root's rank, and its place in the process set."""
        what = self._take(tensors, name, in_place)
        self._aim(in_place, what)
        self.root = root[1]
        self.spec = root[0], tuple(map(form_of, self.sources)), tuple(labels)
        self.detail = self._payload(communicator) if communicator.rank == self.root else b""

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        transport = self._transport(communicator, in_rank_order(details))

        def move(source: torch.Tensor, target: torch.Tensor) -> None:
            if communicator.rank == self.root and source is not target:
                target.copy_(source)
            if target.numel():
                transport.broadcast(target, self.root)

        communicator.fuser.move_all(transport, move, self.sources, self.targets)
        return self.targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the root rank": str(spec[0])} | form_facts(spec[1], spec[2]) | {"the order": ", ".join(spec[2][:8])}


class Allgather(TensorOperation):
    kind = "allgather"
    rule = STRICT

    def __init__(self, communicator: Communicator, tensors: Sequence[Any], name: str | None) -> None:
        self._take(tensors, name)
        self.sources = [source if source.ndim else source.reshape(1) for source in self.sources]
        self.rows: list[list[int]] = []  # once it has run: for each tensor, what each rank gave
        self.spec = self._row_forms()
        self.detail = tuple([len(source) for source in self.sources]), self._payload(communicator)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        table, payloads = zip(*in_rank_order(details), strict=True)
        self.rows += map(list, zip(*table, strict=True))
        transport = self._transport(communicator, payloads)
        return [gather_rows(transport, source, rows) for source, rows in zip(self.sources, self.rows, strict=True)]

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec, shape_label="shape after the first dimension")


def gather_rows(transport: Mover, source: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    target = source.new_empty((sum(rows), *source.shape[1:]))
    if target.numel():
        width = math.prod(source.shape[1:])
        transport.allgather(flatten(source), target.view(-1), [row * width for row in rows])
    return target


class Alltoall(TensorOperation):
    """Its result is the tensor, and the rows that came from each rank."""

    kind = "alltoall"
    rule = STRICT

    def __init__(self, communicator: Communicator, tensor: Any, name: str | None, splits: Any) -> None:
        what = self._take([tensor], name)
        self._need_rows(what)
        self.spec = self._row_forms()
        shares = _checked_splits(splits, len(self.sources[0]), communicator.size, what)
        self.detail = shares, self._payload(communicator, shares)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        (source,), (table, payloads) = self.sources, zip(*in_rank_order(details), strict=True)
        received = [row[communicator.rank] for row in table]
        target, width = source.new_empty((sum(received), *source.shape[1:])), math.prod(source.shape[1:])
        if width and any(map(any, table)):
            counts = [[rows * width for rows in row] for row in table]
            self._transport(communicator, payloads).alltoall(flatten(source), target.view(-1), counts)
        return [target, torch.tensor(received, dtype=torch.int32, device="cpu")]

    facts = Allgather.facts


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


class Reducescatter(TensorOperation):
    kind = "reducescatter"
    rule = STRICT

    def __init__(
        self,
        communicator: Communicator,
        tensors: Sequence[Any],
        name: str | None,
        reduction: Reduction,
        rows: Sequence[Sequence[int]] = (),
    ) -> None:
        """`rows` says, for each tensor, how many each rank gets. By default the first ranks get the spare ones."""
        what = self._take(tensors, name)
        self._need_rows(what)
        if reduction.op == ReduceOp.Adasum:
            raise ArgumentError(f"{what} does not support op=Adasum. Use allreduce, and slice its result.")
        reduction.check(self.sources, what)
        self.reduction = reduction
        self.rows = rows or [even_shares(len(source), communicator.size) for source in self.sources]
        self.spec = reduction.spec, tuple(map(form_of, self.sources))
        if self.sources[0].dtype in reduction.direct_dtypes:  # any other is scaled or widened before it leaves
            self.detail = self._payload(communicator, self.rows[0])

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        transport, targets = self._transport(communicator, in_rank_order(details)), []
        for source, rows in zip(self.sources, self.rows, strict=True):
            target, width = source.new_empty((rows[communicator.rank], *source.shape[1:])), math.prod(source.shape[1:])
            self.reduction.reducescatter(transport, flatten(source), target.view(-1), [row * width for row in rows])
            targets.append(target)
        return targets

    facts = Allreduce.facts
