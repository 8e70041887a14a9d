"""One order of GPU launches across all process sets.

NCCL can deadlock when two ranks launch the kernels of different communicators in different orders, and each process
set runs on a thread of its own. So a process has one launch lock, and a set launches only once all of its members
hold theirs. The moments at which they do put the launches of the whole job into one order.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from horovod._control.rpc import TICK_SECONDS

_lock = threading.Lock()


class LaunchTurn:
    """One process set's claim on its members' launch locks. `allgather_object` gathers a value from every member."""

    def __init__(
        self, rank: int, allgather_object: Callable[[Any], list[Any]], keep_waiting: Callable[[], None]
    ) -> None:
        self._rank, self._allgather_object, self._keep_waiting = rank, allgather_object, keep_waiting
        self._is_held = False

    def acquire(self) -> None:
        """Take the lock on all members, which must call this together. It takes one exchange if no lock is held."""
        self._is_held = _lock.acquire(blocking=False)
        holders = self._allgather_object(self._is_held)
        if all(holders):
            return
        # Locks that are waited for are taken in rank order, so two sets never wait for each other.
        first = holders.index(False)
        if self._rank > first:
            self.release()
        for rank in range(first, len(holders)):
            while rank == self._rank and not self._is_held:
                self._keep_waiting()
                self._is_held = _lock.acquire(timeout=TICK_SECONDS)
            self._allgather_object(None)

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            _lock.release()
