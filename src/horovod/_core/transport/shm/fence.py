"""A barrier between the ranks that share a segment."""

from __future__ import annotations

import os
import struct
import time

from horovod._control.rpc import TICK_SECONDS
from horovod._core.transport.shm.segment import Segment

_COUNT = struct.Struct("q")
_QUICK_TRIES = range(60)  # These take a few microseconds, the most by which a peer in step lags.
_LONGEST_SPIN = 1e-3
_SHORTEST_SPIN = 2e-5


class Fence:
    """Each rank posts once to every peer's semaphore, and waits on its own once for each peer.

    The semaphores also act as memory barriers. What a rank writes before fence k, its peers may read until they reach
    fence k + 1. Two sets of buffers, chosen by `side`, are therefore enough.
    """

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        index = segment.rendezvous.index
        self._own = segment.semaphores[index]
        self._take = self._own.acquire
        self._gives = [semaphore.release for peer, semaphore in enumerate(segment.semaphores) if peer != index]
        self._passed = 0
        self._wakes = 0
        self._spin = _LONGEST_SPIN
        self.side = 0  # the buffer to write before the next fence

    @staticmethod
    def header_bytes(size: int) -> int:
        return _COUNT.size * size

    def cross(self) -> None:
        take = self._take
        for give in self._gives:
            give()
        while self._wakes:
            self._wakes -= 1
            take()
        for _ in self._gives:
            for _try in _QUICK_TRIES:
                if take(False):
                    break
            else:
                self._wait()
        self._passed += 1
        self.side ^= 1

    def listen(self) -> None:
        self._wait()
        self._own.release()

    def wake(self) -> None:
        self._wakes += 1
        self._own.release()

    def close(self) -> None:
        # Record the fences passed. A peer that is still at one of them must not treat this rank's exit as a fault.
        _COUNT.pack_into(self._segment.memory, _COUNT.size * self._segment.rendezvous.index, self._passed)
        self._segment.leave()

    def _wait(self) -> None:
        take, clock = self._take, time.perf_counter
        start = clock()
        deadline = start + self._spin
        while clock() < deadline:
            if take(False):
                return
            os.sched_yield()  # The peer may need this very core.
        while not take(True, TICK_SECONDS):
            self._check_peers()
        # Spin longer next time if a longer spin would have avoided this sleep, and shorter if not. Affinity masks and
        # core counts do not show reliably whether spinning pays.
        would_have_paid = clock() - start < 2 * _LONGEST_SPIN
        self._spin = min(_LONGEST_SPIN, self._spin * 4) if would_have_paid else max(_SHORTEST_SPIN, self._spin * 0.8)

    def _check_peers(self) -> None:
        segment = self._segment
        segment.rendezvous.keep_waiting()
        for peer in range(segment.rendezvous.size):
            if peer != segment.rendezvous.index and not segment.is_present(peer):
                (passed,) = _COUNT.unpack_from(segment.memory, _COUNT.size * peer)
                if passed <= self._passed:
                    raise segment.rendezvous.lost(peer)
