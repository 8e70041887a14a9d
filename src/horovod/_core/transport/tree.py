"""The shape of the tree of hosts, and the merging of messages in it. This module does no I/O.

[Note: Tree of hosts]
In a cycle, every rank must learn every rank's message. The hosts form a tree, and each link carries one table in each
direction, with the messages of all ranks on the sender's side. A host that has heard from all neighbours but one sends
to that one. Once it has heard from that one too, it knows everything, and sends to the others. No host is special, so
the tables meet wherever the last rank arrives, and two hosts simply swap theirs.

Ranks are given positions, host by host, so that each subtree holds a range of positions. A table lists runs of
positions that sent the same message. When all ranks send the same, a table therefore has one or two runs, however
large the job is.
"""

from __future__ import annotations

import abc
import itertools
import marshal
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from horovod._core.transport.base import even_shares, offsets

FAN_OUT = 4  # the most children that a host has
_SHARED_BELOW = 2**10  # Longer messages hold payloads, which are slow to hash and rarely equal.

Run = tuple[int, int, bytes]  # the first position, the position after the last, and the message sent from all of them
Table = list[Run]


def neighbours_of(host: int, hosts: int) -> tuple[int | None, list[int]]:
    """Return a host's parent and children. A subtree is a range of hosts, and the first of them is its root."""
    parent, root, stop = None, 0, hosts
    while True:
        bounds = sorted({root + 1 + start for start in offsets(even_shares(stop - root - 1, FAN_OUT))})
        if root == host:
            return parent, bounds[:-1]
        parent = root
        root, stop = next(subtree for subtree in itertools.pairwise(bounds) if host < subtree[1])


def merge(tables: Iterable[Table]) -> Table:
    """Combine tables that cover different positions, and join the runs that touch and have equal messages."""
    merged: Table = []
    for run in sorted(itertools.chain.from_iterable(tables)):
        if merged and (last := merged[-1])[1] == run[0] and last[2] == run[2]:
            merged[-1] = last[0], run[1], run[2]
        else:
            merged.append(run)
    return merged


def encode(table: Table) -> bytes:
    """Encode a table. A short message that fills several runs is written once, since marshal shares equal objects."""
    if len(table) > 1:
        shared = {run[2]: run[2] for run in table if len(run[2]) < _SHARED_BELOW}
        table = [(start, stop, shared[parts] if len(parts) < _SHARED_BELOW else parts) for start, stop, parts in table]
    return marshal.dumps(table, 4)


def decode(frame: bytes) -> Table:
    table: Table = marshal.loads(frame)
    return table


class Repeated(Sequence[bytes]):
    """One message that every rank sent. Unlike a list, it is made and counted in the same time at any length."""

    def __init__(self, message: bytes, length: int) -> None:
        self._message, self._length = message, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        found = range(self._length)[index]
        return Repeated(self._message, len(found)) if isinstance(found, range) else self._message

    def __iter__(self) -> Iterator[bytes]:
        return itertools.repeat(self._message, self._length)

    def count(self, value: Any) -> int:
        return self._length if value == self._message else 0


class RankPositions:
    """Converts between ranks and their positions. `hosts` lists the ranks of each host."""

    def __init__(self, hosts: Sequence[Sequence[int]]) -> None:
        ranks = [rank for members in hosts for rank in members]
        self._size, self._starts = len(ranks), offsets([len(members) for members in hosts])
        self._positions = None if ranks == sorted(ranks) else sorted(range(len(ranks)), key=ranks.__getitem__)

    def table_of(self, host: int, messages: Sequence[bytes]) -> Table:
        """Return the table for the messages of one host's ranks."""
        start = self._starts[host]
        if messages.count(messages[0]) == len(messages):
            return [(start, start + len(messages), messages[0])]
        return merge([[(at, at + 1, message) for at, message in enumerate(messages, start)]])

    def messages_of(self, table: Table, own: bytes) -> Sequence[bytes]:
        """Return every rank's message, from a table that covers all positions. `own` is the caller's message."""
        if len(table) == 1:
            return Repeated(own, self._size)  # Comparing an object with itself reads none of its bytes.
        messages: list[bytes] = []
        for start, stop, message in table:
            messages += [message] * (stop - start)
        return messages if self._positions is None else [*map(messages.__getitem__, self._positions)]


class Neighbours(abc.ABC):
    """A host's links to its parent and children, which are named by the numbers in `peers`."""

    peers: Sequence[int]

    @abc.abstractmethod
    def send(self, peer: int, frame: bytes) -> None: ...

    @abc.abstractmethod
    def receive(self, peers: Sequence[int]) -> tuple[int, bytes]:
        """Wait for the next frame from any of `peers`, and return its sender and the frame."""

    def spread(self, own: Table) -> Table:
        """Run this host's part of a cycle, and return the table of all ranks. See [Note: Tree of hosts]."""
        missing, heard = list(self.peers), {}
        while len(missing) > 1:
            peer, frame = self.receive(missing)
            missing.remove(peer)
            heard[peer] = decode(frame)
        known = merge([own, *heard.values()]) if heard else own
        self.send(missing[0], encode(known))
        rest = decode(self.receive(missing)[1])
        for peer in heard:
            self.send(peer, encode(merge([own, rest, *(table for other, table in heard.items() if other != peer)])))
        return merge([known, rest])
