"""A group of ranks that has both collectives and messages. Each process set and each process group has one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Sequence
from time import monotonic

from horovod._control import name_ranks
from horovod._core.runtime.job_engine import JobContext, JobEngine
from horovod._core.runtime.point_to_point import PointToPoint
from horovod._errors import HorovodInternalError


class Group(JobEngine):
    def __init__(self, context: JobContext, ranks: Sequence[int], key: str, name: str) -> None:
        super().__init__(context, ranks, key, name)
        self.own_rank = context.membership.placement.rank
        self._barriers = itertools.count()
        self.point_to_point = PointToPoint(self, self.ranks.index(self.own_rank))

    @property
    def engines(self) -> list[JobEngine]:
        """This engine, and those of its pairs."""
        return [self, *self.point_to_point.pairs]

    def finish_pending(self) -> None:
        """Wait for the collectives that nobody has waited for, since the other ranks need this one's part in them."""
        if hasattr(sys, "last_value") or sys.exc_info()[1]:  # After an error, the others may never make these calls.
            return
        for operation in list(self.pending.values()):
            with contextlib.suppress(RuntimeError):
                self.wait(operation)

    def monitored_barrier(self, seconds: float) -> None:
        """Wait for all members, or raise an error that names the late ones. It leaves the group usable."""
        if (rendezvous := self.rendezvous(f"#barrier{next(self._barriers)}")) is None:
            return
        client, deadline = self.context.membership.client, monotonic() + seconds

        def keep_waiting() -> None:
            self._keep_waiting()
            if client and monotonic() > deadline:
                arrived = client.ask("arrived", lambda: None, key=f"{rendezvous.key}/#")
                late = [
                    rank for rank, worker in zip(self.ranks, rendezvous.workers, strict=True) if worker not in arrived
                ]
                if arrived:  # Otherwise the answer is on its way.
                    cause = f"{name_ranks(late)} failed to pass monitored_barrier in {seconds:g} s"
                    client.tell("leave_scope", scope=f"{rendezvous.key}/", cause=cause)

        # One rank's timeout fails this barrier on every rank, since it leaves the store's scope of this topic.
        dataclasses.replace(rendezvous, keep_waiting=keep_waiting).gather("#", None)

    def disown(self) -> None:
        """In a forked child, make every call raise, and leave the parent's transports alone."""
        for engine in self.engines:
            engine.forget_connections(HorovodInternalError("a forked process cannot use its parent's process group"))

    def close(self) -> None:
        super().close()
        self.point_to_point.close()
        if client := self.context.membership.client:
            with contextlib.suppress(OSError):  # A peer that waits to connect a pair with this rank must give up.
                client.tell("leave_scope", scope=self.key, cause=f"rank {self.own_rank} has exited or shut down")
