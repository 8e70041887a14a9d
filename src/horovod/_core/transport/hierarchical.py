"""CPU tensors on several hosts: shared memory inside each, and Gloo between their first ranks."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from horovod._core.transport.arithmetic import ReduceOp
from horovod._core.transport.base import COMPLETED, Transport, Work
from horovod._core.transport.gloo import Gloo
from horovod._core.transport.host_levels import HostLevels, LevelsByFirstRanks
from horovod._core.transport.rendezvous import Rendezvous
from horovod._core.transport.torch_group import NO_ARITHMETIC, allreduce_as_int32, split_divisor

_CHUNK_BYTES = 2**18  # This is multiplied by the number of hosts, since Gloo's ring cuts a chunk into that many pieces.
_CHUNKS_IN_FLIGHT = 8  # With fewer, the link idles while Gloo's two ends confirm that they are ready.
_BROADCAST_BYTES = 2**22


class Hierarchical(Transport):
    """Each byte crosses a link once for each host, and not once for each rank. Hosts may differ in size."""

    fuse_below = Gloo.fuse_below
    fuse_bytes = Gloo.fuse_bytes

    def __init__(self, rendezvous: Rendezvous, hosts: list[list[int]], local: Transport) -> None:
        self.rank, self.size = rendezvous.index, rendezvous.size
        self._rendezvous, self._hosts, self._local = rendezvous, hosts, local
        self._host_of = {rank: number for number, ranks in enumerate(hosts) for rank in ranks}
        self._host = self._host_of[self.rank]
        self._by_host = [rank for ranks in hosts for rank in ranks]
        self._is_in_host_order = self._by_host == sorted(self._by_host)
        self._cross = None if local.rank else Gloo(rendezvous.among([ranks[0] for ranks in hosts], "first"))
        self._all_ranks: Gloo | None = None
        self.has_fixed_order = len(hosts) == 2  # Each host adds in rank order, and Gloo then adds just two values.

    def allreduce(self, source: torch.Tensor, target: torch.Tensor, op: ReduceOp, divisor: float = 1) -> None:
        if source.dtype in NO_ARITHMETIC:
            allreduce_as_int32(self, source, target, op)
            return
        early, late = split_divisor(source.dtype, divisor)
        length = _CHUNK_BYTES * len(self._hosts) // source.itemsize
        # This is a pipeline. While some chunks cross the link, the next is reduced inside the host, and the oldest is
        # broadcast inside the host.
        in_flight: collections.deque[tuple[torch.Tensor, Work]] = collections.deque()
        for part, chunk in zip(source.split(length), target.split(length), strict=True):
            self._local.allreduce(part, chunk, op, early)
            work = self._cross.start_allreduce(chunk, chunk, op, late) if self._cross else COMPLETED
            in_flight.append((chunk, work))
            if len(in_flight) == _CHUNKS_IN_FLIGHT:
                self._distribute(*in_flight.popleft())
        for chunk, work in in_flight:
            self._distribute(chunk, work)

    def levels(self) -> HostLevels:
        return LevelsByFirstRanks(self._local, self._cross, self._host, len(self._hosts))

    def _distribute(self, chunk: torch.Tensor, work: Work) -> None:
        """Wait for a chunk's reduction between the hosts, and give the result to this host's other ranks."""
        work.wait()
        self._local.broadcast(chunk, 0)

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        host = self._host_of[root]
        for chunk in data.split(_BROADCAST_BYTES // data.itemsize):
            if host == self._host:
                self._local.broadcast(chunk, self._hosts[host].index(root))
            if self._cross:
                self._cross.broadcast(chunk, host)
            if host != self._host:
                self._local.broadcast(chunk, 0)

    def allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> None:
        here, totals = self._counts_by_host(counts)
        gathered = target if self._is_in_host_order else torch.empty_like(target)
        own = gathered.split(totals)[self._host]
        self._local.allgather(source, own, here)
        if self._cross:
            self._cross.allgather(own, gathered, totals)
        self._local.broadcast(gathered, 0)
        if gathered is not target:
            parts = dict(zip(self._by_host, gathered.split([counts[rank] for rank in self._by_host]), strict=True))
            torch.cat([parts[rank] for rank in range(self.size)], out=target)

    def reducescatter(
        self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int], op: ReduceOp, divisor: float = 1
    ) -> None:
        here, totals = self._counts_by_host(counts)
        early, late = split_divisor(source.dtype, divisor)
        parts = source.split(list(counts))
        summed, own = torch.cat([parts[rank] for rank in self._by_host]), source.new_empty(sum(here))
        self._local.allreduce(summed, summed, op, early)
        if self._cross:
            self._cross.reducescatter(summed, own, totals, op, late)
        self._local.broadcast(own, 0)
        target.copy_(own.split(here)[self._local.rank])

    def _counts_by_host(self, counts: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the counts of this host's ranks, and each host's total."""
        by_host = [[counts[rank] for rank in ranks] for ranks in self._hosts]
        return by_host[self._host], [sum(host_counts) for host_counts in by_host]

    def alltoall(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[Sequence[int]]) -> None:
        # Every byte has one receiver, so going through the first ranks would only add copies.
        self._all_ranks = self._all_ranks or Gloo(self._rendezvous.among(range(self.size), "all"))
        self._all_ranks.alltoall(source, target, counts)

    def close(self) -> None:
        for part in (self._cross, self._all_ranks):
            if part is not None:
                part.close()
