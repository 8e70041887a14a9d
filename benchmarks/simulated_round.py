"""One negotiation cycle of a large job, through the real tree code, with a thread for each host and no network."""

import concurrent.futures
import marshal
import queue
import statistics
import time
from collections.abc import Sequence

from figures import ROUNDEL, Table
from horovod._control.match_rules import PLAIN
from horovod._core.engine.planner import RequestMatcher
from horovod._core.transport.tree import Neighbours, RankPositions, decode, neighbours_of

SIZES = (8, 64, 1024)
RANKS_PER_HOST = 4
REPEATS = 200


class SimulatedHost(Neighbours):
    """A host whose links are queues. It counts the frames that it sends and receives, and their bytes."""

    def __init__(self, number: int, inboxes: Sequence[queue.SimpleQueue[tuple[int, bytes]]]) -> None:
        parent, children = neighbours_of(number, len(inboxes))
        self.peers = children if parent is None else [*children, parent]
        self._number, self._inboxes = number, inboxes
        self.lengths: list[int] = []

    def send(self, peer: int, frame: bytes) -> None:
        self.lengths.append(len(frame))
        self._inboxes[peer].put((self._number, frame))

    def receive(self, peers: Sequence[int]) -> tuple[int, bytes]:
        peer, frame = self._inboxes[self._number].get()
        self.lengths.append(len(frame))
        return peer, frame


def layout_of(size: int) -> RankPositions:
    return RankPositions([range(first, first + RANKS_PER_HOST) for first in range(0, size, RANKS_PER_HOST)])


def busiest_host(messages: list[bytes]) -> tuple[int, int]:
    """Run a cycle in which each rank sends its message. Return the most frames, and bytes, on one host's links."""
    layout, count = layout_of(len(messages)), len(messages) // RANKS_PER_HOST
    inboxes: list[queue.SimpleQueue[tuple[int, bytes]]] = [queue.SimpleQueue() for _ in range(count)]
    hosts = [SimulatedHost(number, inboxes) for number in range(count)]

    def run(number: int) -> bool:
        here = messages[number * RANKS_PER_HOST :][:RANKS_PER_HOST]
        return list(layout.messages_of(hosts[number].spread(layout.table_of(number, here)), here[0])) == messages

    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        if not all(threads.map(run, range(count))):
            raise SystemExit(f"a host of the job of {len(messages)} ranks got the wrong messages")
    return max(len(host.lengths) for host in hosts), max(sum(host.lengths) for host in hosts)


def median_seconds(size: int, alike: bool) -> float:
    """Time what a rank does with a cycle's table. Unless ranks are `alike`, each adds a detail, as allgather does."""
    key, spec = ("allreduce", "layer.weight"), ("torch.float32", (1024, 1024), "cpu", 1, 1.0, 1.0)
    sent = [marshal.dumps((((key, spec, PLAIN, None if alike else rank),), key), 2) for rank in range(size)]
    layout, planner, own, times = layout_of(size), RequestMatcher(size), sent[0], []
    frame = marshal.dumps(RankPositions([range(size)]).table_of(0, sent))
    for _ in range(REPEATS):
        start = time.perf_counter()
        messages = layout.messages_of(decode(frame), own)
        is_matched = messages.count(own) == size or len(planner.advance([*map(marshal.loads, messages)])) == 1
        times.append(time.perf_counter() - start)
        if not is_matched:
            raise SystemExit(f"the request of {size} ranks was not matched")
    return statistics.median(times)


def measure_rounds() -> Table:
    return {
        f"{label} round, {size:,} ranks (us)": {ROUNDEL: median_seconds(size, alike) * 1e6}
        for label, alike in (("alike", True), ("unlike", False))
        for size in SIZES
    }
