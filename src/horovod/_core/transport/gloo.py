"""Collectives through PyTorch's Gloo process group."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from horovod import _torch_private
from horovod._control.wire import TICK_SECONDS
from horovod._core.transport.arithmetic import HALF_TYPES, ReduceOp, divide
from horovod._core.transport.base import Transport, as_bytes
from horovod._core.transport.meeting import Meeting
from horovod._errors import HorovodInternalError

TORCH_OPS = {
    ReduceOp.Sum: dist.ReduceOp.SUM,
    ReduceOp.Min: dist.ReduceOp.MIN,
    ReduceOp.Max: dist.ReduceOp.MAX,
    ReduceOp.Product: dist.ReduceOp.PRODUCT,
}
NO_TIMEOUT = datetime.timedelta(days=365)  # timedelta.max overflows; finding a stall is not the transport's job

_CONNECT_TIMEOUT = datetime.timedelta(seconds=15)
_TICK = datetime.timedelta(seconds=TICK_SECONDS)
_UNUSED_TAG = 0x7EAD
_open: weakref.WeakSet[Gloo] = weakref.WeakSet()


def _leak(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _leak_inherited_groups() -> None:
    # A group's destructor joins threads, which a forked child does not have.
    for transport in _open:
        _leak(transport)


os.register_at_fork(after_in_child=_leak_inherited_groups)


class _BoardStore(dist.Store):
    """The store through which Gloo swaps addresses. Unlike a TCPStore it is authenticated, and can be interrupted."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._meeting = meeting

    def set(self, key: str, value: Any) -> None:
        self._meeting.post(f"gloo/{key}", bytes(value).hex())

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self._meeting.read(f"gloo/{key}"))

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        """get() waits."""


class Gloo(Transport):
    fuse_below = 2**20
    fuse_bytes = 2**23

    def __init__(self, meeting: Meeting) -> None:
        self.rank, self.size, self._meeting = meeting.index, meeting.size, meeting
        self._store = _BoardStore(meeting)  # the group does not keep the Python object alive
        address = meeting.client.address
        try:
            self._group = _torch_private.gloo_group(self._store, self.rank, self.size, address, _CONNECT_TIMEOUT)
        except RuntimeError as error:
            meeting.keep_waiting()
            raise HorovodInternalError(
                f"Gloo could not connect from {address} ({error}). If every rank is alive, open the firewall "
                "between the hosts, or choose another network with --network-interface."
            ) from None
        self._unfinished = 0
        _open.add(self)

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        if target.data_ptr() != source.data_ptr():
            target.copy_(source)
        if target.dtype in (torch.int16, torch.bool):  # Gloo has no arithmetic for these
            wide = target.int()
            self.allreduce(wide, wide, op)
            target.copy_(wide)
            return
        early = divisor if target.dtype in HALF_TYPES else 1  # their sum may overflow where their mean does not
        self.wait(self.start_allreduce(divide(target, early), op))
        divide(target, divisor / early)

    def start_allreduce(self, data: torch.Tensor, op: ReduceOp) -> Any:
        options = dist.AllreduceOptions()
        options.reduceOp = TORCH_OPS[op]
        return self._start(self._group.allreduce, options, [data])

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        self.wait(self.start_broadcast(data, root))

    def start_broadcast(self, data: torch.Tensor, root: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self._start(self._group.broadcast, options, [as_bytes(data)])

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        # Gloo's own allgather refuses uneven parts, and copies even ones twice.
        parts = target.split(list(counts))
        parts[self.rank].copy_(source)
        for work in [self.start_broadcast(part, root) for root, part in enumerate(parts) if len(part)]:
            self.wait(work)

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        outgoing = [count * source.itemsize for count in counts[self.rank]]
        incoming = [row[self.rank] * source.itemsize for row in counts]
        arguments = (as_bytes(target), as_bytes(source), incoming, outgoing)
        self.wait(self._start(self._group.alltoall_base, dist.AllToAllOptions(), *arguments))

    def _start(self, collective: Any, options: Any, *arguments: Any) -> Any:
        options.timeout = NO_TIMEOUT
        self._unfinished += 1
        return collective(*arguments, options)

    def wait(self, work: Any) -> None:
        # In slices, because no wait of Gloo's lets Ctrl-C through.
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # a time-out, or a fault that the last wait below reports
                work.wait(_TICK)
                break
            self._meeting.keep_waiting()
        try:
            work.wait()
        except RuntimeError as error:
            raise HorovodInternalError(f"a peer has exited, or its link broke ({error})") from None
        self._unfinished -= 1

    def close(self) -> None:
        if self._unfinished:
            # abort() does nothing, but a receive that times out closes the connections. A transfer in progress
            # still never ends, and dropping the group would wait for it.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    receive = self._group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    receive.wait(datetime.timedelta(milliseconds=1))
            _leak(self._group)
        del self._group
