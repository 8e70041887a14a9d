"""Keeping sharded state through the loss of a worker.

[Note: Committed shards]
Before an elastic commit saves anything else, each rank serializes its share and sends a copy to a partner, on another
host if there is one. So if any rank has saved a commit, every rank holds that commit's pieces. A failure inside
commit() can leave the ranks at different commits, so a version is dropped only once no rank's commit names it.
"""

from __future__ import annotations

import pickle
from collections import ChainMap
from collections.abc import Sequence

from horovod._core import Communicator, own_host
from horovod.torch._sharding import pieces
from horovod.torch._sharding.assignment import Rows
from horovod.torch._sharding.pieces import HeldPieces


def partners(hosts: Sequence[str]) -> list[int]:
    """For each rank, the one that keeps the copy of its share. Equal hosts each back up the one before."""
    members: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        members.setdefault(host, []).append(rank)
    groups = list(members.values()) if len(members) > 1 else [[rank] for rank in range(len(hosts))]
    found: dict[int, int] = {}
    for at, group in enumerate(groups):
        others = [rank for later in groups[at + 1 :] + groups[:at] for rank in later] or group
        found |= {rank: others[place % len(others)] for place, rank in enumerate(group)}
    return [found[rank] for rank in range(len(hosts))]


class CommittedShards:
    """The serialized pieces that this rank keeps on the CPU, by version. See [Note: Committed shards]."""

    def __init__(self) -> None:
        self._versions: dict[int, ChainMap[tuple[str, Rows], bytes]] = {}  # its own first, and then others'
        self._replicated = self._saved = -1
        self.copied_ranks: dict[int, list[int]] = {}  # for each version, the other ranks whose pieces are here

    def pieces_of(self, version: int) -> HeldPieces:
        return self._versions.get(version, {})

    def own(self, version: int) -> HeldPieces:
        return self._versions[version].maps[0]

    def save(self, held_pieces: HeldPieces, version: int) -> None:
        """Keep this version beside the last commit. It never communicates."""
        if version != self._replicated:
            self._versions[version] = ChainMap(_serialized(held_pieces))

    def confirm(self, version: int) -> None:
        """Make a version that has been saved this rank's commit."""
        if self._replicated < 0:  # in a fixed job, no other rank relies on an older one
            self._versions = {version: self._versions[version]}
        self._saved = version

    def replicate(self, communicator: Communicator, held_pieces: HeldPieces, version: int, is_whole: bool) -> int:
        """A collective, which returns the version that the present state now has on every rank."""
        own = (version, self._saved, version == self._replicated, is_whole, own_host())
        versions, saved, are_replicated, are_whole, hosts = zip(*communicator.allgather_object(own), strict=True)
        self._versions = {number: held for number, held in self._versions.items() if number in (*saved, *versions)}
        if all(are_replicated):
            return version
        version = max(*versions, *saved) + 1
        if all(are_whole):  # each rank's own commit has all of it
            return version
        held, partner_of, me = ChainMap(_serialized(held_pieces)), partners(hosts), communicator.rank
        sent = bytearray(pickle.dumps(held.maps[0]))
        lengths = communicator.allgather_object(len(sent))
        counts = [
            [length * (to == partner) for to in range(len(hosts))]
            for length, partner in zip(lengths, partner_of, strict=True)
        ]
        received = bytearray(sum(row[me] for row in counts))
        communicator.transport_for_pickles().alltoall(pieces.as_tensor(sent), pieces.as_tensor(received), counts)
        start = 0
        for length in [row[me] for row in counts if row[me]]:
            held.maps.append(pickle.loads(memoryview(received)[start : start + length]))
            start += length
        self._versions[version], self._replicated = held, version
        self.copied_ranks = {number: ranks for number, ranks in self.copied_ranks.items() if number in self._versions}
        self.copied_ranks[version] = [rank for rank, partner in enumerate(partner_of) if partner == me]
        communicator.allgather_object(None)  # no rank may save this commit before every rank holds its copies
        return version


def _serialized(held_pieces: HeldPieces) -> dict[tuple[str, Rows], bytes]:
    return {key: piece if isinstance(piece, bytes) else pieces.serialize(piece) for key, piece in held_pieces.items()}
