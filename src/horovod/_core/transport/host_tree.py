"""The control channel between hosts. Messages are gathered inside each host, and then cross a tree of TCP connections.

Each host's first rank, its leader, is the host's node in [Note: Tree of hosts], and gives the result to the other
ranks, its followers, through shared memory. Gloo cannot serve, because a rank could not listen for a cycle without
starting one. A leader need not pass anything on while it is idle, because no cycle can complete without it.

[Note: Waking the tree]
A listening leader waits on its sockets, and cannot wait on a semaphore as well. So in a cycle for which some rank may
be listening, each follower sends its leader an empty frame over TCP, and each leader sends one to its neighbours. A
leader's followers wake when it enters the exchange in shared memory. Every empty frame is read before its cycle ends,
so none can start a cycle that nobody wants.
"""

from __future__ import annotations

import collections
import select
import socket
from collections.abc import Sequence

from horovod._control import rpc
from horovod._core.transport.base import ControlChannel
from horovod._core.transport.connections import accept, dial
from horovod._core.transport.rendezvous import Rendezvous
from horovod._core.transport.tree import Neighbours, RankPositions, decode, encode, neighbours_of

_WAKE_UP = b""
_NOTHING = b"-"  # A follower sends this while its leader gives out the table, since a message cannot be empty.


def connect_tree(rendezvous: Rendezvous, hosts: list[list[int]], local: ControlChannel) -> ControlChannel:
    """`hosts` lists the ranks that share memory, and `local` is the channel of this rank's own group."""
    me = rendezvous.index
    host = next(number for number, ranks in enumerate(hosts) if me in ranks)
    leader, *followers = hosts[host]
    links = _Links(rendezvous)
    channel: ControlChannel
    try:
        if me == leader:
            parent, children = neighbours_of(host, len(hosts))
            links.peers = [hosts[child][0] for child in children]
            accept(rendezvous, len(children) + len(followers), links.add)
            if parent is not None:
                dial(rendezvous, hosts[parent][0], links.add)
                links.peers.append(hosts[parent][0])
            channel = _Leader(links, local, RankPositions(hosts), host, followers)
        else:
            dial(rendezvous, leader, links.add)
            channel = _Follower(links, local, RankPositions(hosts), leader)
    except BaseException:
        links.close()
        raise
    channel.payload_bytes = _payload_bytes(rendezvous.size)
    # Through a transport, broadcast and alltoall need only one more hop, so the cycle before it would be half their
    # time. Between two small hosts, their payloads put few more bytes on the link than the transport would.
    # Above this size, signing and copying a payload costs more than the hop that it saves.
    channel.large_payload_bytes = 2**15 if len(hosts) == 2 and rendezvous.size <= 4 else 0
    return channel


def _payload_bytes(size: int) -> int:
    """Every payload reaches every host, so the limit falls with the job's size. A large job sends none inline."""
    return 2**16 if size == 2 else 2**16 // size**2


class _Links(Neighbours):
    """One rank's TCP connections, by the index of the rank at the other end."""

    peers: list[int]

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._rendezvous = rendezvous
        self.by_peer: dict[int, rpc.Link] = {}
        self._frames: dict[int, collections.deque[bytes]] = {}
        self._peer_of: dict[int, int] = {}  # by file descriptor
        self._wake_writer, self._wake_reader = socket.socketpair()
        self.is_woken = False
        self._poller = select.poll()
        self._poller.register(self._wake_reader, select.POLLIN)

    def add(self, peer: int, link: rpc.Link, early: Sequence[bytes]) -> None:
        self.by_peer[peer], self._frames[peer] = link, collections.deque(early)
        self._peer_of[link.socket.fileno()] = peer
        self._poller.register(link.socket, select.POLLIN)
        link.probe_when_idle(is_always_read=False)

    def send(self, peer: int, frame: bytes) -> None:
        try:
            self.by_peer[peer].send_frame(frame, lambda: self._wait_for_room(peer))
        except (BrokenPipeError, ConnectionResetError):
            raise self._rendezvous.lost(peer) from None

    def receive(self, peers: Sequence[int]) -> tuple[int, bytes]:
        while True:
            for peer in peers:
                frames = self._frames[peer]
                while frames:
                    if (frame := frames.popleft()) != _WAKE_UP:
                        return peer, frame
            self._poll()

    def take_wake_up(self, peer: int) -> None:
        while not self._frames[peer]:
            self._poll()
        self._frames[peer].popleft()

    def has_frame_from(self, peer: int) -> bool:
        return bool(self._frames[peer])

    def listen(self) -> None:
        while not self.is_woken and not any(self._frames.values()):
            self._poll()

    def wake(self) -> None:
        self._wake_writer.send(b"!")

    def close(self) -> None:
        for link in self.by_peer.values():
            link.close()
        self._wake_writer.close()
        self._wake_reader.close()

    def _wait_for_room(self, peer: int) -> None:
        """Keep receiving while the socket is full, since the peer may be stuck in a send of its own."""
        if self.by_peer[peer].wait(select.POLLIN | select.POLLOUT, rpc.TICK_SECONDS):
            self._read(peer)
        else:
            self._rendezvous.keep_waiting()

    def _poll(self) -> None:
        """Wait a moment for frames, and queue those that arrive."""
        events = self._poller.poll(rpc.TICK_SECONDS * 1000)
        for descriptor, _ in events:
            if (peer := self._peer_of.get(descriptor)) is None:
                self._wake_reader.recv(4096)
                self.is_woken = True
            else:
                self._read(peer)
        if not events:
            self._rendezvous.keep_waiting()

    def _read(self, peer: int) -> None:
        try:
            self._frames[peer].extend(self.by_peer[peer].receive_frames())
        except OSError:
            raise self._rendezvous.lost(peer) from None


class _Leader(ControlChannel):
    def __init__(
        self, links: _Links, local: ControlChannel, layout: RankPositions, host: int, followers: list[int]
    ) -> None:
        self._links, self._local, self._layout, self._host, self._followers = links, local, layout, host, followers

    def exchange(self, message: bytes, may_listen: bool = False) -> Sequence[bytes]:
        links, followers = self._links, self._followers
        # See [Note: Waking the tree]. A leader that waits for nobody sends its table at once, which wakes as well.
        if may_listen and (followers or len(links.peers) > 1):
            for peer in links.peers:
                if not links.has_frame_from(peer):
                    links.send(peer, _WAKE_UP)
        here = self._local.exchange(message)
        if may_listen:
            for follower in followers:
                links.take_wake_up(follower)
        table = links.spread(self._layout.table_of(self._host, here))
        if followers:
            self._local.exchange(encode(table))
        links.is_woken = False
        return self._layout.messages_of(table, message)

    def listen(self) -> None:
        self._links.listen()

    def wake(self) -> None:
        self._links.wake()

    def close(self) -> None:
        self._links.close()


class _Follower(ControlChannel):
    def __init__(self, links: _Links, local: ControlChannel, layout: RankPositions, leader: int) -> None:
        self._links, self._local, self._layout, self._leader = links, local, layout, leader

    def exchange(self, message: bytes, may_listen: bool = False) -> Sequence[bytes]:
        if may_listen:
            self._links.send(self._leader, _WAKE_UP)
        self._local.exchange(message)
        return self._layout.messages_of(decode(self._local.exchange(_NOTHING)[0]), message)

    def listen(self) -> None:
        self._local.listen()

    def wake(self) -> None:
        self._local.wake()

    def close(self) -> None:
        self._links.close()
