"""The two levels of a sum that treats the links between hosts differently from those inside a host.

Inside a host, the ranks add their tensors exactly, and each ends with one lane of the sum, which may be empty. The
ranks that hold the same lane on each host then exchange it among themselves. Last, each shares its lane inside its
host.
"""

from __future__ import annotations

import abc
import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from horovod._core.transport.arithmetic import ReduceOp, combine
from horovod._core.transport.base import COMPLETED, Transport, Work, even_shares, offsets

# The arguments are the source, the target, and the number of elements for each rank and from each rank.
StartAlltoall = Callable[[torch.Tensor, torch.Tensor, Sequence[int], Sequence[int]], Work]


class HostLevels(abc.ABC):
    """All ranks make the same calls. One whose lane is empty passes empty tensors to the exchanges between hosts."""

    host: int
    hosts: int

    @abc.abstractmethod
    def sum_inside_host(self, values: torch.Tensor, unit: int) -> slice:
        """Return this rank's lane, in whole units. `values` then has the host's sum there, and zeros elsewhere."""

    @abc.abstractmethod
    def share_inside_host(self, values: torch.Tensor, unit: int) -> None:
        """Fill the rest of `values` with the other lanes."""

    @abc.abstractmethod
    def start_alltoall(
        self, source: torch.Tensor, target: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int]
    ) -> Work:
        """The counts have an entry for each host."""

    def start_allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> Work:
        return self.start_alltoall(source.repeat(self.hosts), target, [len(source)] * self.hosts, counts)


class LevelsByFirstRanks(HostLevels):
    """For the CPU, where a host's first rank alone has links to the others, and so holds the only lane."""

    def __init__(self, inside: Transport, across: Transport | None, host: int, hosts: int) -> None:
        self._inside, self._across, self.host, self.hosts = inside, across, host, hosts

    def sum_inside_host(self, values: torch.Tensor, unit: int) -> slice:
        if self._inside.size > 1:
            self._inside.allreduce(values, values, ReduceOp.Sum)
        if self._across is None:
            values.zero_()
        return slice(0 if self._across is None else None)

    def share_inside_host(self, values: torch.Tensor, unit: int) -> None:
        self._inside.broadcast(values, 0)

    def start_alltoall(
        self, source: torch.Tensor, target: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int]
    ) -> Work:
        return COMPLETED if self._across is None else alltoall_on(self._across)(source, target, outgoing, incoming)

    def start_allgather(self, source: torch.Tensor, target: torch.Tensor, counts: Sequence[int]) -> Work:
        return COMPLETED if self._across is None else self._across.start_allgather(source, target, counts)


class LevelsByAlltoall(HostLevels):
    """For any group that has an alltoall. There are as many lanes as the smallest host has ranks."""

    def __init__(self, start: StartAlltoall, hosts: Sequence[Sequence[int]], rank: int) -> None:
        self._start, self._size = start, sum(map(len, hosts))
        self.host, self.hosts = next(number for number, ranks in enumerate(hosts) if rank in ranks), len(hosts)
        self._neighbours = hosts[self.host]
        self._holders = self._neighbours[: min(map(len, hosts))]
        self._lane = self._neighbours.index(rank)
        self._peers = [ranks[self._lane] for ranks in hosts] if rank in self._holders else []
        self._has_neighbours = self._size > len(hosts)

    def _lane_lengths(self, values: torch.Tensor, unit: int) -> list[int]:
        lengths = [count * unit for count in even_shares(len(values) // unit, len(self._holders))]
        return lengths + [0] * (len(self._neighbours) - len(lengths))

    def sum_inside_host(self, values: torch.Tensor, unit: int) -> slice:
        lengths = self._lane_lengths(values, unit)
        lane = slice(*offsets(lengths)[self._lane : self._lane + 2])
        if self._has_neighbours:
            parts = values.new_empty(len(lengths), lengths[self._lane])
            self._exchange(
                self._neighbours, values, parts.view(-1), lengths, [lengths[self._lane]] * len(lengths)
            ).wait()
            combine(parts.unbind(), values.zero_()[lane], ReduceOp.Sum)
        return lane

    def share_inside_host(self, values: torch.Tensor, unit: int) -> None:
        if self._has_neighbours:
            lengths = self._lane_lengths(values, unit)
            own = values.split(lengths)[self._lane]
            self._exchange(
                self._neighbours, own.repeat(len(lengths)), values, [len(own)] * len(lengths), lengths
            ).wait()

    def start_alltoall(
        self, source: torch.Tensor, target: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int]
    ) -> Work:
        return self._exchange(self._peers, source, target, outgoing, incoming)

    def _exchange(
        self,
        ranks: Sequence[int],
        source: torch.Tensor,
        target: torch.Tensor,
        outgoing: Sequence[int],
        incoming: Sequence[int],
    ) -> Work:
        """Run an alltoall of the whole group, in which this rank exchanges only with these ranks."""
        sent, received = dict(zip(ranks, outgoing, strict=False)), dict(zip(ranks, incoming, strict=False))
        if list(ranks) == sorted(ranks):
            return self._start(source, target, self._for_all(sent), self._for_all(received))
        # The hosts' ranks are interleaved unevenly, and an alltoall lays its parts out in the order of the ranks.
        sources = dict(zip(ranks, source.split(list(outgoing)), strict=True))
        arrived = torch.empty_like(target)
        in_order = torch.cat([sources[rank] for rank in sorted(ranks)])
        self._start(in_order, arrived, self._for_all(sent), self._for_all(received)).wait()
        parts = dict(zip(sorted(ranks), arrived.split([received[rank] for rank in sorted(ranks)]), strict=True))
        torch.cat([parts[rank] for rank in ranks], out=target)
        return COMPLETED

    def _for_all(self, counts: Mapping[int, int]) -> list[int]:
        return list(map(counts.get, range(self._size), itertools.repeat(0)))


def alltoall_on(transport: Transport) -> StartAlltoall:
    """The transport must be one between hosts, which reads only its own rank's row and column of the counts."""

    def start(source: torch.Tensor, target: torch.Tensor, outgoing: Sequence[int], incoming: Sequence[int]) -> Work:
        counts: list[Any] = [collections.defaultdict(int, {transport.rank: count}) for count in incoming]
        counts[transport.rank] = outgoing
        return transport.start_alltoall(source, target, counts)

    return start
