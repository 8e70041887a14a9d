"""Collectives through one of PyTorch's process groups."""

from __future__ import annotations

import abc
import concurrent.futures
import ctypes
import datetime
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from horovod._control.rpc import TICK_SECONDS
from horovod._core.transport.arithmetic import HALF_TYPES, ReduceOp, divide
from horovod._core.transport.base import COMPLETED, Transport, Work, as_bytes

T = TypeVar("T")

# timedelta.max would overflow. Stalls are found by the watchdog, so a transport needs no time-out.
NO_TIMEOUT = datetime.timedelta(days=365)
NO_ARITHMETIC = (torch.int16, torch.bool)

TORCH_OPS = {
    ReduceOp.Sum: dist.ReduceOp.SUM,
    ReduceOp.Min: dist.ReduceOp.MIN,
    ReduceOp.Max: dist.ReduceOp.MAX,
    ReduceOp.Product: dist.ReduceOp.PRODUCT,
}
_open: weakref.WeakSet[TorchGroup] = weakref.WeakSet()


def leak(thing: object) -> None:
    """Keep an object alive for good, so that its destructor never runs."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _leak_inherited_groups() -> None:
    # A group's destructor joins threads, which a forked child does not have.
    for transport in _open:
        leak(transport)


os.register_at_fork(after_in_child=_leak_inherited_groups)


def connect_interruptibly(connect: Callable[[], T], keep_waiting: Callable[[], None], is_daemon: bool) -> T:
    """Run `connect` on another thread, so that this one can give up.

    If a rank dies meanwhile, `connect` itself would wait until its time-out.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            outcome.set_result(connect())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse work once the main thread has returned.
    threading.Thread(target=run, name="roundel-connect", daemon=is_daemon).start()
    while not concurrent.futures.wait([outcome], TICK_SECONDS).done:
        keep_waiting()
    return outcome.result()


def split_divisor(dtype: torch.dtype, divisor: float) -> tuple[float, float]:
    """Return what to divide by before a sum, and after it. A half-precision sum may overflow where the mean fits."""
    return (divisor, 1) if dtype in HALF_TYPES else (1, divisor)


def allreduce_as_int32(transport: Transport, source: torch.Tensor, target: torch.Tensor, op: ReduceOp) -> None:
    wide = source.int()
    transport.allreduce(wide, wide, op)
    target.copy_(wide)


class GroupWork(Work):
    """The work objects that one collective got from a process group. `then` finishes the result once they are done."""

    def __init__(self, group: TorchGroup, handles: list[Any], then: Callable[[], object] | None = None) -> None:
        self._group, self._handles, self._then = group, handles, then

    def wait(self) -> None:
        handles, then, self._handles, self._then = self._handles, self._then, [], None
        for handle in handles:
            self._group.wait(handle)
        if then is not None:
            then()


class TorchGroup(Transport):
    """The base of Gloo and NCCL. Its collectives are asynchronous, so the blocking forms start one and wait for it."""

    fuse_below = 2**20
    fuse_bytes = 2**23
    part_bytes = 2**40  # a rank's part of an allgather is sent in pieces of at most this size

    def __init__(self, group: Any) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        _open.add(self)

    @abc.abstractmethod
    def wait(self, work: Any) -> None:
        """Wait for one of the process group's own work objects, and translate its errors."""

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        self.start_allreduce(source, target, op, divisor).wait()

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        self.start_broadcast(data, root).wait()

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        self.start_allgather(source, target, counts).wait()

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        self.start_alltoall(source, target, counts).wait()

    def start_allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> Work:
        if source.dtype in NO_ARITHMETIC:
            allreduce_as_int32(self, source, target, op)
            return COMPLETED
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)
        early, late = split_divisor(target.dtype, divisor)
        options = dist.AllreduceOptions()
        options.reduceOp = TORCH_OPS[op]
        handle = self._start(self._group.allreduce, options, [divide(target, early)])
        return GroupWork(self, [handle], None if late == 1 else lambda: divide(target, late))

    def start_broadcast(self, data: torch.Tensor, root: int) -> Work:
        return GroupWork(self, [self._start_broadcast(data, root)])

    def _start_broadcast(self, data: torch.Tensor, root: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._start(self._group.broadcast, options, [as_bytes(data)])

    def start_allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> Work:
        # Gloo's own allgather refuses uneven parts, and copies even ones twice.
        parts = target.split(list(counts))
        parts[self.rank].copy_(source)
        return self._broadcast_each(parts)

    def _broadcast_each(self, parts: Sequence[torch.Tensor]) -> Work:
        """Start to broadcast `parts[r]` from each rank r."""
        length = self.part_bytes // parts[0].itemsize
        handles = [
            self._start_broadcast(part[start : start + length], root)
            for start in range(0, max(map(len, parts)), length)
            for root, part in enumerate(parts)
            if start < len(part)
        ]
        return GroupWork(self, handles)

    def start_alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> Work:
        outgoing = [count * source.itemsize for count in counts[self.rank]]
        incoming = [row[self.rank] * source.itemsize for row in counts]
        arguments = (as_bytes(target), as_bytes(source), incoming, outgoing)
        return GroupWork(self, [self._start(self._group.alltoall_base, dist.AllToAllOptions(), *arguments)])

    def _start(self, collective: Any, options: Any, *arguments: Any) -> Any:
        options.timeout = NO_TIMEOUT
        return collective(*arguments, options)
