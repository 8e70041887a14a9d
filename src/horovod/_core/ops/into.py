"""Collectives that write into tensors of the caller, as those of torch.distributed do.

[Note: Checking the outputs]
A rank's outputs must fit what the other ranks send. That is checked after the requests have been matched, from what
they carry, so that every rank raises the same MismatchError and none is left waiting.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from horovod._control import STRICT
from horovod._core.engine import in_rank_order
from horovod._core.ops.alltoall import is_large_job
from horovod._core.ops.base import (
    Form,
    TensorOperation,
    form_facts,
    form_of,
    hash_repr,
    loose_form_of,
    sources_of,
    targets_for,
)
from horovod._core.ops.reduction import Reduction, reduction_facts
from horovod._core.transport import Communicator, StreamOrder, flatten, is_plain_memory
from horovod._errors import ArgumentError, MismatchError


class _IntoOperation(TensorOperation):
    rule = STRICT

    def _set_tensors(self, kind: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.kind = kind
        self.sources = sources_of(inputs, kind, in_place=False) if inputs else []
        self.targets = targets_for(sources_of(outputs, kind, in_place=True), True, kind) if outputs else []
        tensors = [*self.sources, *self.targets]
        if not tensors or tensors[0].device != tensors[-1].device:
            raise ArgumentError(f"{kind} needs one or more tensors, with its inputs and outputs on one device.")
        if not tensors[0].is_cpu:
            self.order = StreamOrder.after_current([tensors[0].device], tensors)

    def _refuse_misfits(self, details: dict[int, Any]) -> None:
        """Each detail is None, or says what is wrong with that rank's tensors."""
        if any(details.values()):
            rank, problem = min((rank, problem) for rank, problem in details.items() if problem)
            raise MismatchError(f"{self.describe()} cannot run: on rank {rank} of the group, {problem}.")

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec)


def _misfit(output: torch.Tensor, source: torch.Tensor, count: float) -> str | None:
    if output.dtype != source.dtype:
        return f"the output is {output.dtype} and the input is {source.dtype}, and they must be the same"
    if output.numel() != count:
        return f"the output has shape {list(output.shape)}, and the input {list(source.shape)} gives {count:g} elements"
    return None


@contextlib.contextmanager
def _flat_output(target: torch.Tensor, needs_copy: bool = False) -> Iterator[torch.Tensor]:
    """Yield a flat tensor for a transport to fill. It is the memory of `target` where that is possible."""
    if is_plain_memory(target) and not needs_copy:
        yield target.view(-1)
    else:
        yield (flat := target.new_empty(target.numel()))
        target.copy_(flat.view(target.shape))


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    start, other = first.data_ptr(), second.data_ptr()
    return start < other + second.nbytes and other < start + first.nbytes


class AllgatherInto(_IntoOperation):
    """Fills each output with all ranks' inputs, end to end. An input may be this rank's own part of its output."""

    def __init__(self, communicator: Communicator, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._set_tensors("all_gather", inputs, outputs)
        self.spec = tuple(map(form_of, self.sources))
        pairs = zip(self.targets, self.sources, strict=True)
        misfits = (_misfit(target, source, source.numel() * communicator.size) for target, source in pairs)
        self.detail = next(filter(None, misfits), None)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        self._refuse_misfits(details)
        transport = self._transport_on(communicator, self.sources[0].device)
        for source, target in zip(self.sources, self.targets, strict=True):
            if source.numel():
                flat = flatten(source)
                is_own_part = flat.data_ptr() == target.data_ptr() + communicator.rank * flat.nbytes
                with _flat_output(target, not is_own_part and _overlap(flat, target)) as output:
                    transport.allgather(flat, output, [source.numel()] * communicator.size)
        return self.targets


class AllgatherIntoLists(_IntoOperation):
    """Copies rank r's input `i` to `outputs[i][r]`. The ranks' inputs may differ in shape."""

    def __init__(self, communicator: Communicator, outputs: Sequence[Sequence[Any]], inputs: Sequence[Any]) -> None:
        size = communicator.size
        if len(outputs) != len(inputs) or any(len(output) != size for output in outputs):
            raise ArgumentError(f"all_gather needs a list of {size} outputs for each input, one for each rank.")
        self._set_tensors("all_gather", inputs, [tensor for output in outputs for tensor in output])
        self._parts = [self.targets[start : start + size] for start in range(0, len(self.targets), size)]
        forms = [tuple(map(loose_form_of, parts)) for parts in self._parts]
        self.spec = tuple(form for group in forms for form in (group[:1] if len(set(group)) == 1 else group))
        for source, expected in zip(self.sources, forms, strict=True):
            own = expected[communicator.rank]
            if loose_form_of(source) != own or any(form[0] != own[0] for form in expected):
                self.detail = f"the input is {_in_words(loose_form_of(source))}, and its output is {_in_words(own)}"

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        self._refuse_misfits(details)
        transport = self._transport_on(communicator, self.sources[0].device)
        for source, parts in zip(self.sources, self._parts, strict=True):
            if any(counts := [part.numel() for part in parts]):
                transport.allgather(flatten(source), joined := source.new_empty(sum(counts)), counts)
                _copy_to_parts(joined, parts)
        return self.targets


def _in_words(form: Form | None) -> str:
    return "nothing" if form is None else f"{form[0]} of shape {list(form[2])}"


def _copy_to_parts(joined: torch.Tensor, parts: Sequence[torch.Tensor]) -> None:
    for part, flat in zip(parts, joined.split([part.numel() for part in parts]), strict=True):
        part.copy_(flat.view(part.shape))


def _concatenate(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    whole = flatten(parts[0]) if len(parts) == 1 else _view_as_one(parts)
    return torch.cat([flatten(part) for part in parts]) if whole is None else whole


def _view_as_one(parts: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Return a flat view of tensors of one dtype, if they lie end to end in one storage, as split() leaves them."""
    filled = [part for part in parts if part.numel()]
    if not filled:
        return None
    storage, start = filled[0].untyped_storage().data_ptr(), filled[0].storage_offset()
    stop = start
    for part in filled:
        if part.storage_offset() != stop or part.untyped_storage().data_ptr() != storage or not is_plain_memory(part):
            return None
        stop += part.numel()
    return filled[0].as_strided([stop - start], [1])


class ReducescatterInto(_IntoOperation):
    """Fills each output with this rank's part of a reduction.

    Each input is either one tensor, which is cut into equal parts, or a list with one part for each rank.
    """

    def __init__(
        self, communicator: Communicator, outputs: Sequence[Any], inputs: Sequence[Sequence[Any]], reduction: Reduction
    ) -> None:
        size = communicator.size
        if len(outputs) != len(inputs) or {len(group) for group in inputs} not in ({1}, {size}):
            raise ArgumentError(f"reduce_scatter needs a list of {size} inputs for each output, one for each rank.")
        self._set_tensors("reduce_scatter", [tensor for group in inputs for tensor in group], outputs)
        reduction.check(self.sources, self.kind)
        width = len(inputs[0])
        self._parts = [self.sources[start : start + width] for start in range(0, len(self.sources), width)]
        self._reduction, self.spec = reduction, (reduction.spec, tuple(map(form_of, self.sources)))
        for target, parts in zip(self.targets, self._parts, strict=True):
            count = parts[communicator.rank].numel() if width > 1 else parts[0].numel() / size
            self.detail = self.detail or next(filter(None, (_misfit(target, part, count) for part in parts)), None)

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        self._refuse_misfits(details)
        transport = communicator.transport(self.sources[0].device)
        for target, parts in zip(self.targets, self._parts, strict=True):
            counts = [part.numel() for part in parts] if len(parts) > 1 else [target.numel()] * communicator.size
            source = _concatenate(parts)
            with _flat_output(target, _overlap(source, target)) as output:
                self._reduction.reducescatter(transport, source, output, counts)
        return self.targets

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return form_facts(spec[1]) | reduction_facts(spec[0])


class AlltoallInto(_IntoOperation):
    """Sends `outgoing[r]` to each rank r that it lists, and fills `incoming[r]` from rank r.

    It also serves gather and scatter, which list only the root on most ranks. To list every tensor in the requests
    would cost bytes as the cube of the group's size. So a request carries a balance: the sum of the hashes of what its
    rank sends, less those of what it expects. The balances add up to zero if everything fits.
    """

    def __init__(
        self, communicator: Communicator, kind: str, incoming: Mapping[int, Any], outgoing: Mapping[int, Any]
    ) -> None:
        self._set_tensors(kind, list(outgoing.values()), list(incoming.values()))
        if len({tensor.dtype for tensor in (*self.sources, *self.targets)}) != 1:
            raise ArgumentError(f"{kind} needs all of its inputs and outputs to have one dtype.")
        me, self._first = communicator.rank, (self.sources or self.targets)[0]
        self._sent = {(me, rank): loose_form_of(tensor) for rank, tensor in zip(outgoing, self.sources, strict=True)}
        self._expected = {
            (rank, me): loose_form_of(tensor) for rank, tensor in zip(incoming, self.targets, strict=True)
        }
        self._row, self._column = [0] * communicator.size, [0] * communicator.size
        for counts, ranks, tensors in ((self._row, outgoing, self.sources), (self._column, incoming, self.targets)):
            for rank, tensor in zip(ranks, tensors, strict=True):
                counts[rank] = tensor.numel()
        self.spec = form_of(self._first)[:2]
        balance = sum(map(hash_repr, self._sent.items())) - sum(map(hash_repr, self._expected.items()))
        self.detail = balance, any(self._row), None if is_large_job(communicator) else self._row

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        balances, have_data, rows = zip(*in_rank_order(details), strict=True)
        if sum(balances):
            raise self._explain(communicator)
        if any(have_data):
            counts: list[Any] = list(rows)
            if rows[0] is None:  # Only this rank's column and row are read.
                counts = [{communicator.rank: count} for count in self._column]
                counts[communicator.rank] = self._row
            source = _concatenate(self.sources) if self.sources else self._first.new_empty(0)
            transport, whole = self._transport_on(communicator, self._first.device), _view_as_one(self.targets)
            if whole is not None and not _overlap(source, whole):
                transport.alltoall(source, whole, counts)
            else:
                joined = self._first.new_empty(sum(self._column))
                transport.alltoall(source, joined, counts)
                if self.targets:
                    _copy_to_parts(joined, self.targets)
        return self.targets

    def _explain(self, communicator: Communicator) -> MismatchError:
        tables = communicator.allgather_object((self._sent, self._expected))
        sent, expected = (
            {pair: form for table in side for pair, form in table.items()} for side in zip(*tables, strict=True)
        )
        pair = min(pair for pair in sent | expected if sent.get(pair) != expected.get(pair))
        return MismatchError(
            f"The ranks disagree about {self.describe()}: rank {pair[0]} of the group sends "
            f"{_in_words(sent.get(pair))} to rank {pair[1]}, which expects {_in_words(expected.get(pair))}."
        )

    @classmethod
    def facts(cls, spec: Any) -> dict[str, str]:
        return {"the dtype": spec[0], "the device": spec[1]}
