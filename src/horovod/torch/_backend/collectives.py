"""The calls of torch.distributed on CPU tensors, as operations for a group's engine. Ranks count within the group.

[Note: Order of calls]
Calls on one tensor take effect in the order in which they were made, even if nobody waits in between. So the back end's
operations are never batched, and one that may run later than its call carries no inline payload, which would be a copy
of the tensor as it was before the earlier calls.
"""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from horovod import _torch_private
from horovod._core import (
    OBJECT_TAG,
    AllgatherInto,
    AllgatherIntoLists,
    Allreduce,
    AlltoallInto,
    Barrier,
    Broadcast,
    Communicator,
    Group,
    Operation,
    Reduce,
    ReducescatterInto,
    SparseAllreduce,
    TensorOperation,
    loose_form_of,
)
from horovod._errors import ArgumentError
from horovod.torch._backend.arguments import (
    lists_in,
    one_for_each_rank,
    only_tensor,
    op_in,
    reduction_for,
    root_rank_of,
    split_rows,
    tensors_in,
)
from horovod.torch._backend.futures import Name, running_callback
from horovod.torch._backend.objects import is_part_of_object_call
from horovod.torch._backend.work import CombinedWork, FinishedWork, Work


class _SparseAllreduceInPlace(SparseAllreduce):
    target: torch.Tensor

    def execute(self, communicator: Communicator, details: dict[int, Any]) -> list[torch.Tensor]:
        self._tensor = self.target  # The constructor's copy lacks the results of earlier calls.
        self.target.copy_(super().execute(communicator, details)[0])
        return [self.target]


def _refuse_gpu() -> NoReturn:
    raise ArgumentError(
        'This group has no back end for CUDA tensors. Ask for "roundel" with a PyTorch that has NCCL, or for '
        '"cpu:roundel,cuda:gloo".'
    )


class Collectives(_torch_private.BackendAliases):
    """The methods that PyTorch calls on a process group, and on the back end of each of its devices."""

    def attach(self, group: Group) -> None:
        self._group, self._rank, self._size = group, group.ranks.index(group.own_rank), len(group.ranks)
        self._coalesced: list[Work] | None = None
        self._crosses_hosts = not group.communicator.is_one_host
        # On one host a transfer takes a core from the backward pass, so overlapping the two gains nothing.
        overlap = group.context.settings.overlap
        self._defers = overlap == "never" or (overlap == "auto" and group.communicator.is_one_host)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        is_idle = not self._group.pending
        tensors, communicator, op = tensors_in(tensors), self._group.communicator, op_in(op or opts)
        tensor = only_tensor(tensors, "all_reduce")
        reduction = reduction_for(op, tensors, "all_reduce")
        if not getattr(tensor, "is_sparse", False):
            operation = Allreduce(communicator, tensors, None, reduction, True)
            return self._start_with_payload(operation, tensors, opts, is_idle)
        sparse = _SparseAllreduceInPlace(tensor, None, reduction)
        sparse.target = tensor
        return self._start(sparse, tensors, opts)

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        is_idle, tensors = not self._group.pending, tensors_in(tensors)
        reduction = reduction_for(op_in(opts), tensors, "all_reduce_coalesced")
        operation = Allreduce(self._group.communicator, tensors, None, reduction, True)
        return self._start_with_payload(operation, tensors, opts, is_idle)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, root: int | None = None) -> Work:
        is_idle = not self._group.pending
        tensors, index = [only_tensor(tensors, "reduce")], root_rank_of(root or opts, self._size, "reduce")
        reduction = reduction_for(op or getattr(opts, "reduceOp", op_in(None)), tensors, "reduce")
        operation = Reduce(self._group.communicator, tensors, None, reduction, (self._group.ranks[index], index), True)
        return self._start_with_payload(operation, tensors, opts, is_idle)

    def broadcast(self, tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        is_idle = not self._group.pending
        tensors, index = [only_tensor(tensors, "broadcast")], root_rank_of(root or opts, self._size, "broadcast")
        operation = Broadcast(self._group.communicator, tensors, None, (rank := self._group.ranks[index], index), True)
        operation.spec = rank, (loose_form_of(operation.sources[0]),), ()
        return self._start_with_payload(operation, tensors, opts, is_idle)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs = lists_in(output_tensors)
        operation = AllgatherIntoLists(self._group.communicator, outputs, tensors_in(input_tensors))
        return self._start(operation, [tensor for output in outputs for tensor in output], opts)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any = None) -> Work:
        """This call lists its outputs by rank first, and allgather() by input first."""
        by_rank = one_for_each_rank(output_lists, self._size, "all_gather_coalesced").values()
        if any(len(outputs) != len(input_list) for outputs in by_rank):
            raise ArgumentError(
                f"all_gather_coalesced needs {len(input_list)} outputs for each rank, one for each input."
            )
        return self.allgather(list(zip(*by_rank, strict=True)), input_list, opts)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        outputs = tensors_in(output)
        return self._start(AllgatherInto(self._group.communicator, outputs, tensors_in(input)), outputs, opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, op: Any = None) -> Work:
        inputs = lists_in(input_tensors)
        for group in inputs:
            one_for_each_rank(group, self._size, "reduce_scatter")
        return self._reduce_scatter(tensors_in(output_tensors), inputs, opts, op_in(op or opts))

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        return self._reduce_scatter(tensors_in(output), [[tensor] for tensor in tensors_in(input)], opts, op_in(opts))

    def _reduce_scatter(self, outputs: list[Any], inputs: list[list[Any]], opts: Any, op: Any) -> Work:
        reduction = reduction_for(op, outputs, "reduce_scatter")
        return self._start(ReducescatterInto(self._group.communicator, outputs, inputs, reduction), outputs, opts)

    all_gather_single_coalesced = allgather_into_tensor_coalesced = all_gather_single
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter_single

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        index, incoming = root_rank_of(root or opts, self._size, "gather"), {}
        if index == self._rank:
            incoming = one_for_each_rank((lists_in(output_tensors) or [[]])[0], self._size, "gather")
        return self._exchange("gather", incoming, {index: only_tensor(input_tensors, "gather")}, opts)

    def gather_single(self, output: Any, input: Any, opts: Any = None) -> Work:
        index, incoming = root_rank_of(opts, self._size, "gather"), {}
        (output,), (input,) = tensors_in(output), tensors_in(input)
        if index == self._rank:
            if output.numel() != self._size * input.numel() or not output.is_contiguous():
                raise ArgumentError(f"gather needs a contiguous output with {self._size} times the input's elements.")
            incoming = dict(enumerate(output.detach().view(self._size, *input.shape)))
        return self._exchange("gather", incoming, {index: input}, opts, [output])

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, root: int | None = None) -> Work:
        index, outgoing = root_rank_of(root or opts, self._size, "scatter"), {}
        if index == self._rank:
            outgoing = one_for_each_rank((lists_in(input_tensors) or [[]])[0], self._size, "scatter")
        return self._exchange("scatter", {index: only_tensor(output_tensors, "scatter")}, outgoing, opts)

    def alltoall(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        incoming = one_for_each_rank(tensors_in(output_tensors), self._size, "all_to_all")
        outgoing = one_for_each_rank(tensors_in(input_tensors), self._size, "all_to_all")
        return self._exchange("all_to_all", incoming, outgoing, opts)

    def all_to_all_single(
        self, output: Any, input: Any, output_split_sizes: Any, input_split_sizes: Any, opts: Any = None
    ) -> Work:
        (output,), (input,) = tensors_in(output), tensors_in(input)
        incoming = split_rows(output, output_split_sizes, self._size, "all_to_all_single")
        outgoing = split_rows(input, input_split_sizes, self._size, "all_to_all_single")
        return self._exchange("all_to_all", incoming, outgoing, opts, [output])

    alltoall_base = all_to_all_single

    def _exchange(
        self, kind: str, incoming: dict[int, Any], outgoing: dict[int, Any], opts: Any, outputs: Sequence[Any] = ()
    ) -> Work:
        operation = AlltoallInto(self._group.communicator, kind, incoming, outgoing)
        return self._start(operation, list(outputs or incoming.values()), opts)

    def barrier(self, opts: Any = None, timeout: datetime.timedelta | None = None) -> Work:
        operation = Barrier()
        if (seconds := (timeout or getattr(opts, "timeout", datetime.timedelta())).total_seconds()) > 0:
            operation.timeout = seconds
        return self._start(operation, [], opts)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every rank that has arrived names all that have not, so `wait_all_ranks` changes nothing."""
        timeout = getattr(timeout, "timeout", timeout)
        self._group.monitored_barrier(self._group.timeout if timeout is None else timeout.total_seconds())

    def send(self, tensors: Any, dst: int, tag: int = 0) -> Work:
        return self._send_or_receive(only_tensor(tensors, "send"), dst, tag, True)

    def recv(self, tensors: Any, src: int, tag: int = 0) -> Work:
        return self._send_or_receive(only_tensor(tensors, "recv"), src, tag, False)

    def _send_or_receive(self, tensor: Any, peer: int, tag: int, is_send: bool) -> Work:
        if not getattr(tensor, "is_cpu", True):
            _refuse_gpu()
        if self._crosses_hosts and is_part_of_object_call(tensor):
            tag = OBJECT_TAG
        pair, operation = self._group.point_to_point.prepare(tensor, peer, tag, is_send)
        if _torch_private.is_in_blocking_send_or_recv():
            pair.run(operation)
            return FinishedWork(pair, operation, [tensor], self._group)
        pair.submit(operation)
        return self._record(Work(pair, operation, [tensor], self._group))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        tensor, engine = only_tensor(tensors, "recv"), self._group.point_to_point
        if not getattr(tensor, "is_cpu", True):
            _refuse_gpu()
        if self._crosses_hosts and is_part_of_object_call(tensor):
            tag = OBJECT_TAG
        return self._record(Work(engine, engine.receive_from_any(tensor, tag), [tensor], self._group))

    recvAnysource = recv_anysource

    def start_coalescing(self, *_: Any) -> None:
        self._coalesced = []

    def end_coalescing(self, *_: Any) -> CombinedWork:
        works, self._coalesced = self._coalesced or [], None
        return CombinedWork(works)

    def _start_with_payload(self, operation: Operation, outputs: list[Any], opts: Any, was_idle: bool) -> Work:
        """Start an operation whose detail is an inline payload. See [Note: Order of calls].

        `was_idle` says that nothing was pending before the payload was copied. An earlier call may have ended since.
        """
        if not was_idle or getattr(opts, "asyncOp", True):
            operation.detail = None
        return self._start(operation, outputs, opts)

    def _start(self, operation: Operation, outputs: list[Any], opts: Any) -> Work:
        """Run or submit an operation, as its options ask."""
        # In PyTorch 2.7 most options lack asyncOp, and the caller of a blocking call waits for its Work.
        group, is_async = self._group, getattr(opts, "asyncOp", True)
        if operation.order is not None:
            _refuse_gpu()
        operation.batch, operation.can_linger = None, False
        if self._crosses_hosts and isinstance(operation, TensorOperation):
            operation.holds_pickles = is_part_of_object_call((operation.sources or operation.targets)[0])
            if operation.holds_pickles:
                operation.kind += " of objects"  # A checked call must never be matched with an unchecked one.
        origin: Group | Name = group
        if running_callback.names is not None:
            origin = next(running_callback.names)
            operation.name = origin.for_call_in(group)
        if is_async:
            if self._defers and _torch_private.current_graph_task() >= 0:
                operation.can_linger = operation.is_deferred = True
            group.submit(operation)
            return self._record(Work(group, operation, outputs, origin))
        group.run(operation)
        return FinishedWork(group, operation, outputs, origin)

    def _record(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work
