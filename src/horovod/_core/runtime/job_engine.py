"""An engine for some ranks of a job, which connects through the coordinator and reports to the watchdog."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from time import monotonic
from typing import NamedTuple

from horovod._core.bootstrap import CoordinatorStore, Membership
from horovod._core.diagnostics import Watchdog
from horovod._core.engine import Engine, Operation, tracing
from horovod._core.transport import Communicator, Rendezvous
from horovod._errors import StallError
from horovod._settings import Settings


class JobContext(NamedTuple):
    """What all engines of one generation of a job share."""

    settings: Settings
    membership: Membership
    watchdog: Watchdog | None


class JobEngine(Engine):
    """It starts with the communicator of a single rank, until connect() replaces that."""

    def __init__(self, context: JobContext, ranks: Sequence[int], key: str, name: str) -> None:
        """`key` is unique to these members, and `name` comes from name_group()."""
        self.context, self.key, self.name = context, key, name
        self.timeout = math.inf  # the seconds for which an operation may wait
        self._is_connected = False
        self._oldest: tuple[Callable[[], Operation | None], float] = lambda: None, 0.0  # The reference is weak.
        super().__init__(tuple(ranks), lambda _: self._open_communicator(None))

    def rendezvous(self, purpose: str = "") -> Rendezvous | None:
        """Return the members' view of the coordinator's store, or None in a job that has no coordinator."""
        client, workers = self.context.membership.client, self.context.membership.workers
        if client is None:
            return None
        members = [workers[rank] for rank in self.ranks]
        return Rendezvous(CoordinatorStore(client), self.key + purpose, members, self.ranks, self._keep_waiting)

    def connect(self, orders_launches: bool = True) -> None:
        """Connect the transports. All members call this together."""
        watchdog = self.context.watchdog
        with watchdog.connecting() if watchdog else contextlib.nullcontext():
            communicator = self._open_communicator(self.rendezvous())
        communicator.devices.orders_launches = orders_launches
        self.communicator, self._control, self._is_connected = communicator, communicator.control, True

    def watch(self) -> None:
        if self.context.watchdog:
            self.context.watchdog.watch(self.name, self)

    def close(self) -> None:
        super().close()
        if self.context.watchdog:
            self.context.watchdog.unwatch(self)

    def forget_connections(self, cause: BaseException) -> None:
        """Fail without closing anything or waiting for a thread, as a forked child must."""
        self.failure, self._closed, self._lock = cause, True, threading.Lock()

    def timeout_error(self, operation: Operation, seconds: float) -> StallError:
        table = self.context.watchdog.describe_activity() if self.context.watchdog else ""
        return StallError(f"Timed out after {seconds:g} s in {operation.describe()}.\n{table}".rstrip())

    def _open_communicator(self, rendezvous: Rendezvous | None) -> Communicator:
        settings, membership, _ = self.context
        return Communicator(rendezvous, settings.transport, membership.is_elastic, tracing.instrument)

    def _timed_operations(self) -> Collection[Operation]:
        return self.pending.values()

    def _keep_waiting(self) -> None:
        self._check_timeout()
        super()._keep_waiting()
        _, membership, watchdog = self.context
        if watchdog and (membership.is_elastic or not self._is_connected):
            watchdog.check_generation(membership.key)
        if watchdog and not self._is_connected:
            watchdog.check(self.ranks)

    def _check_timeout(self) -> None:
        """Time the oldest operation from the first long wait in which it is seen, which costs the usual one nothing."""
        oldest = next(iter(list(self._timed_operations())), None)
        if oldest is None:
            return
        if oldest is not self._oldest[0]():
            self._oldest = weakref.ref(oldest), monotonic()
        elif not self.failure and monotonic() - self._oldest[1] > (limit := oldest.timeout or self.timeout):
            self.fail(self.timeout_error(oldest, limit))
