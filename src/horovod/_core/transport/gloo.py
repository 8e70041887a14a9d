"""CPU tensors between hosts, through Gloo. In a small group, most blocking collectives use `Direct`."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

import torch

from horovod import _torch_private
from horovod._control.rpc import TICK_SECONDS
from horovod._core.transport.base import Work, as_bytes
from horovod._core.transport.direct import Direct
from horovod._core.transport.private_store import PrivateStore
from horovod._core.transport.rendezvous import Rendezvous
from horovod._core.transport.torch_group import NO_TIMEOUT, GroupWork, TorchGroup, connect_interruptibly, leak
from horovod._errors import HorovodInternalError

_CONNECT_TIMEOUT = datetime.timedelta(seconds=15)
_TICK = datetime.timedelta(seconds=TICK_SECONDS)
_UNUSED_TAG = 0x7EAD
_SMALL_GROUP = 4  # Up to this size, each rank sends its part of an allgather to every other, and not round a ring.
_FREE_PADDING_BYTES = 2**10  # Padding a part to this length costs less than a broadcast does.


class _AddressStore(PrivateStore):
    """The store through which Gloo exchanges addresses. It has no time limit, since the watchdog names a late rank."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__(rendezvous)
        self.set_timeout(NO_TIMEOUT)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        """There is nothing to do, since get() waits."""


class Gloo(TorchGroup):
    # Gloo's "ready to receive" message queues behind the same rank's outgoing data. With long parts, the two directions
    # of a link would therefore take turns.
    part_bytes = 2**18

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self._store = _AddressStore(rendezvous)  # See [Note: Private store].
        self._unfinished: list[Any] = []
        is_small = rendezvous.size <= _SMALL_GROUP
        self._direct = Direct(rendezvous.among(range(rendezvous.size), "direct")) if is_small else None
        try:
            super().__init__(self._connect())
        except BaseException:
            self._close_direct()
            raise
        self.has_fixed_order = self.size == 2  # A ring starts each segment's sum at another rank, but a + b is b + a.

    def _connect(self) -> Any:
        rendezvous, address = self._rendezvous, self._rendezvous.store.address

        def connect() -> Any:
            try:
                return _torch_private.gloo_group(
                    self._store, rendezvous.index, rendezvous.size, address, _CONNECT_TIMEOUT
                )
            except RuntimeError as error:
                rendezvous.keep_waiting()
                raise HorovodInternalError(
                    f"Gloo could not connect from {address} ({error}). If every rank is alive, open the firewall "
                    "between the hosts, or choose another network with --network-interface."
                ) from None

        return connect_interruptibly(connect, rendezvous.keep_waiting, is_daemon=False)

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        # Among more ranks, Gloo's tree puts fewer bytes on the root's link.
        if self._direct and self.size == 2:
            self._direct.broadcast(data, root)
        else:
            super().broadcast(data, root)

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        if self._direct:
            self._direct.allgather(source, target, counts)
        else:
            super().allgather(source, target, counts)

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        if self._direct:
            self._direct.alltoall(source, target, counts)
        else:
            super().alltoall(source, target, counts)

    def start_allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> Work:
        if self.size <= _SMALL_GROUP or not target.numel():
            return super().start_allgather(source, target, counts)
        if min(counts) == max(counts):
            return GroupWork(self, [self._start_even_allgather(source, target)])
        # Gloo's own allgather needs even parts, so they are padded. The padding is limited to twice the mean, and the
        # few parts that are longer send their rest by broadcast.
        width = min(max(counts), max(2 * len(target) // self.size, _FREE_PADDING_BYTES // source.itemsize))
        parts, own, padded = target.split(list(counts)), source.new_zeros(width), source.new_empty(self.size, width)
        own[: len(source)].copy_(source[:width])
        parts[self.rank][width:].copy_(source[width:])
        handles = [self._start_even_allgather(own, padded.view(-1))]
        handles += [self._start_broadcast(part[width:], root) for root, part in enumerate(parts) if len(part) > width]

        def remove_padding() -> None:
            for part, row in zip(parts, padded, strict=True):
                part[:width].copy_(row[: len(part)])

        return GroupWork(self, handles, remove_padding)

    def _start_even_allgather(self, source: torch.Tensor, target: torch.Tensor) -> Any:
        allgather, options = _torch_private.flat_allgather(self._group)
        return self._start(allgather, options, as_bytes(target), as_bytes(source))

    def start_alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> Work:
        # Two ranks split long parts for the reason given at `part_bytes`. More ranks need not, because other
        # connections fill the link while one waits.
        if self.size != 2 or min(counts[0][1], counts[1][0]) * source.itemsize <= self.part_bytes:
            return super().start_alltoall(source, target, counts)
        me = self.rank
        outgoing, incoming = source.split(list(counts[me])), target.split([row[me] for row in counts])
        incoming[me].copy_(outgoing[me])
        return self._broadcast_each([outgoing[1 - me] if root == me else incoming[root] for root in range(2)])

    def _start(self, collective: Any, options: Any, *arguments: Any) -> Any:
        self._unfinished.append(work := super()._start(collective, options, *arguments))
        return work

    def wait(self, work: Any) -> None:
        # Wait in short slices, because none of Gloo's waits lets Ctrl-C through.
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # This is a time-out, or a fault that the last wait below reports.
                work.wait(_TICK)
                break
            self._rendezvous.keep_waiting()
        try:
            work.wait()
        except RuntimeError as error:
            raise HorovodInternalError(f"a peer has exited, or its link broke ({error})") from None
        self._unfinished.remove(work)

    def _close_direct(self) -> None:
        if self._direct:
            self._direct.close()

    def close(self) -> None:
        self._close_direct()
        if self._unfinished:
            # abort() does nothing, but a receive that times out closes the connections. A transfer in progress
            # may still never end, and dropping the group would wait for it.
            for peer in set(range(self.size)) - {self.rank}:
                with contextlib.suppress(RuntimeError):
                    receive = self._group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    receive.wait(datetime.timedelta(milliseconds=1))
            if not all(map(_ends_soon, self._unfinished)):
                leak(self._group)
            self._unfinished.clear()
        del self._group


def _ends_soon(work: Any) -> bool:
    with contextlib.suppress(RuntimeError):
        work.wait(_TICK)
    return bool(work.is_completed())
