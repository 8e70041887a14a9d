"""Copying CPU tensors straight between the ranks of a small group, over one TCP connection for each pair.

Gloo hands each collective to a worker thread, and sends nothing until the receiver has said that it is ready. After a
negotiation cycle every rank is known to be ready, so the calling thread can write to the sockets at once. The ends of
a connection prove that they know the job's secret. As with Gloo, the tensors' bytes are not signed.
"""

from __future__ import annotations

import ctypes
import select
import socket
from collections.abc import Callable, Sequence

import torch

from horovod._control import rpc
from horovod._core.transport.connections import accept, dial
from horovod._core.transport.rendezvous import Rendezvous

Parts = dict[int, memoryview]  # the bytes that have yet to go to each rank, or to come from it
_AnyBytes = ctypes.c_char * 2**48


class Direct:
    """Collectives that only copy. They follow [Note: Transport contract]. All ranks must construct it together."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous, self._rank = rendezvous, rendezvous.index
        self._peers = [peer for peer in range(rendezvous.size) if peer != self._rank]
        self._links: dict[int, rpc.Link] = {}
        try:
            self._connect()
        except BaseException:
            self.close()
            raise

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        if self._rank == root:
            self._transfer(dict.fromkeys(self._peers, _memory_of(data)), {})
        else:
            self._transfer({}, {root: _memory_of(data)})

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        own, incoming = _memory_of(source), _split(target, counts)
        incoming.pop(self._rank)[:] = own
        self._transfer(dict.fromkeys(self._peers, own), incoming)

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        me = self._rank
        outgoing, incoming = _split(source, counts[me]), _split(target, [row[me] for row in counts])
        incoming.pop(me)[:] = outgoing.pop(me)
        self._transfer(outgoing, incoming)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def _connect(self) -> None:
        def add(peer: int, link: rpc.Link, early: Sequence[bytes]) -> None:
            self._links[peer] = link
            link.probe_when_idle(is_always_read=False)

        for peer in range(self._rank):
            dial(self._rendezvous, peer, add)
        accept(self._rendezvous, len(self._peers) - self._rank, add)
        self._rendezvous.gather("connected", True)  # A rank that is still in accept() would read a tensor as frames.

    def _transfer(self, outgoing: Parts, incoming: Parts) -> None:
        """Send and receive at the same time, since a peer may not read until its own sends have found room."""
        while True:
            outgoing, incoming = self._advance(outgoing, socket.socket.send), self._advance(incoming, _receive)
            if not outgoing and not incoming:
                return
            poller = select.poll()
            for peer in outgoing.keys() | incoming.keys():
                events = select.POLLOUT * (peer in outgoing) | select.POLLIN * (peer in incoming)
                poller.register(self._links[peer].socket, events)
            if not poller.poll(rpc.TICK_SECONDS * 1000):
                self._rendezvous.keep_waiting()

    def _advance(self, parts: Parts, move: Callable[[socket.socket, memoryview], int]) -> Parts:
        """Move as much of each part as its socket allows without waiting, and return what is left."""
        left = {}
        for peer, part in parts.items():
            try:
                moved = move(self._links[peer].socket, part) if part else 0
            except BlockingIOError:
                moved = 0
            except OSError:
                raise self._rendezvous.lost(peer) from None
            if moved < len(part):
                left[peer] = part[moved:]
        return left


def _receive(connection: socket.socket, part: memoryview) -> int:
    if not (count := connection.recv_into(part)):
        raise ConnectionResetError("the peer closed the connection")
    return count


def _memory_of(flat: torch.Tensor) -> memoryview:
    if not flat.nbytes:  # An empty tensor may have no address.
        return memoryview(bytearray())
    # ctypes makes a new class for each length of array, so one long array is cut to size instead.
    return memoryview(_AnyBytes.from_address(flat.data_ptr())).cast("B")[: flat.nbytes]


def _split(flat: torch.Tensor, counts: Sequence[int]) -> Parts:
    memory, parts, start = _memory_of(flat), {}, 0
    for rank, count in enumerate(counts):
        parts[rank] = memory[start : (start := start + count * flat.itemsize)]
    return parts
