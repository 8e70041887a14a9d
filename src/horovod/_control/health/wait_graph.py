"""The wait-for graph of a job's ranks. It is computed only from the statuses of those with a recent heartbeat."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from horovod._control import can_shadow, is_withdrawable
from horovod._control.health.status import ANY_RANK, EVERY_KEY, OWN_GPU, Status, Wait, ranks_of


def waits_for_own_gpu(status: Status) -> Wait | None:
    return next((wait for wait in status.waits if wait.key == OWN_GPU), None)


class WaitGraph:
    def __init__(self, statuses: Mapping[int, Status], size: int) -> None:
        self._statuses, self._size = statuses, size
        self._missing: dict[tuple[str, str], frozenset[int]] = {}

    def missing_from(self, wait: Wait) -> frozenset[int]:
        """Return the ranks that have not yet joined the operation that this wait is for."""
        if wait.key == OWN_GPU:
            return frozenset()
        if (key := (wait.group, wait.key)) not in self._missing:
            members = ranks_of(wait.group, self._size)
            self._missing[key] = frozenset(rank for rank in members if not self._takes_part(rank, wait))
        return self._missing[key]

    def _takes_part(self, rank: int, wait: Wait) -> bool:
        if (status := self._statuses.get(rank)) is None:
            return False
        if wait.call_number:
            return status.reached.get(wait.group, 0) >= wait.call_number
        asked = status.asked.get(wait.group, ())
        return (
            wait.key in asked
            or EVERY_KEY in asked
            or any(
                own.group == wait.group and (own.key == wait.key or can_shadow(own.rule, wait.rule))
                for own in status.waits
            )
        )

    def deadlocked(self, seconds: float) -> set[int]:
        """The ranks that have been blocked for `seconds`, and that no running rank could ever release."""
        stuck = {rank for rank, status in self._statuses.items() if status.blocked_seconds >= seconds}
        while releasable := {
            rank for rank in stuck if not all(self._cannot_end(wait, stuck) for wait in self._statuses[rank].waits)
        }:
            stuck -= releasable
        return stuck

    def _cannot_end(self, wait: Wait, stuck: set[int]) -> bool:
        if wait.key == ANY_RANK:
            return stuck.issuperset(ranks_of(wait.group, self._size))
        if is_withdrawable(wait.rule) and not stuck.issuperset(ranks_of(wait.group, self._size)):
            return False  # The planner withdraws this request when the last member blocks.
        return not stuck.isdisjoint(self.missing_from(wait))

    def late(self, waits: Collection[Wait]) -> set[int]:
        """The ranks that hold these waits up, directly or through ranks that wait themselves."""
        if slow := {rank for rank, status in self._statuses.items() if waits_for_own_gpu(status)}:
            return slow
        direct: set[int] = set().union(*{self.missing_from(wait) for wait in waits})
        reached, frontier = set(direct), list(direct)
        while frontier:
            for wait in self._waits_of(frontier.pop()):
                frontier += (found := self.missing_from(wait) - reached)
                reached |= found
        return {rank for rank in reached if not self._waits_of(rank)} or direct

    def _waits_of(self, rank: int) -> Collection[Wait]:
        status = self._statuses.get(rank)
        if status is None:
            return ()
        if status.blocked_seconds:
            return status.waits
        return [wait for wait in status.waits if wait.call_number and self.missing_from(wait)]
