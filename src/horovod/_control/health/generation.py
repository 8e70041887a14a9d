"""Watching one membership of a job for deadlocks, late ranks and lost ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from horovod._control import is_withdrawable
from horovod._control.health import diagnosis
from horovod._control.health.events import Event, Notice, Stuck
from horovod._control.health.status import NEXT_GENERATION, Status
from horovod._control.health.wait_graph import WaitGraph
from horovod._control.health.worker_state import WorkerState
from horovod._control.rpc import Reply

LOST, DEADLOCK, STALL = "lost", "deadlock", "stall"  # the reasons to abort

_RELEASE_SECONDS = 1.0
_DEADLOCK_SECONDS = 3.0
_CAUSE_SECONDS = 1.0


class StallLimits(NamedTuple):
    is_checked: bool
    warning: float  # 0 for none
    shutdown: float  # the same


class Generation:
    def __init__(
        self, key: str, members: Sequence[WorkerState], limits: StallLimits, publish: Callable[[Event], None]
    ) -> None:
        self.key, self.members = key, members
        self._limits, self._publish = limits, publish
        self.entered: set[int] = set()  # a worker's WorkerState speaks of this generation once it is here
        self._departures: list[WorkerState] = []
        self._questions: list[tuple[float, Reply]] = []
        self._warn_at = limits.warning
        self._quiet_until = 0.0

    def note_departure(self, member: WorkerState) -> None:
        if member not in self._departures:
            self._departures.append(member)

    def culprit(self) -> WorkerState | None:
        """The first to go of its own accord."""
        return next((member for member in self._departures if not member.is_innocent), None)

    def ask_cause(self, reply: Reply, now: float) -> None:
        self._questions.append((now + _CAUSE_SECONDS, reply))
        self.answer_questions(now)

    def answer_questions(self, now: float) -> None:
        culprit = self.culprit() if self._questions else None
        cause = culprit.fault().describe() if culprit and culprit.is_explained(now) else None
        while self._questions and (cause or self._questions[0][0] <= now):
            self._questions.pop(0)[1]({"value": cause})

    def abort(self, reason: str, text: str, rank: int | None = None) -> None:
        """Make the ranks raise. With `rank`, only in the process sets that it belongs to."""
        for member in self.members:
            member.send({"type": "abort", "key": self.key, "reason": reason, "text": text, "rank": rank})

    def review(self, now: float) -> None:
        self.answer_questions(now)
        if not self._limits.is_checked or now < self._quiet_until:
            return
        statuses = {
            rank: member.status
            for rank, member in enumerate(self.members)
            if member.worker in self.entered
            and not member.is_gone
            and now - member.heard_at <= diagnosis.SILENT_SECONDS
        }
        graph = WaitGraph(statuses, len(self.members))
        if stuck := graph.deadlocked(_DEADLOCK_SECONDS):
            self._give_up(DEADLOCK, diagnosis.explain_deadlock(self.members, stuck, now), [], now)
        elif stuck := graph.deadlocked(_RELEASE_SECONDS):
            self._release_soft_waits(stuck, statuses)
        else:
            self._check_lateness(graph, statuses, now)

    def _release_soft_waits(self, stuck: set[int], statuses: dict[int, Status]) -> None:
        """A planner sees its own process set only, and must be told of a member that is blocked in another."""
        groups = {wait.group for rank in stuck for wait in statuses[rank].waits if is_withdrawable(wait.rule)}
        for rank in stuck if groups else ():
            for group in groups - {wait.group for wait in statuses[rank].waits}:
                self.members[rank].send({"type": "release", "key": self.key, "group": group})

    def _check_lateness(self, graph: WaitGraph, statuses: dict[int, Status], now: float) -> None:
        limits = self._limits
        least = min(filter(None, (limits.warning, limits.shutdown)), default=float("inf"))
        longest = {rank: max(s.waits, key=lambda wait: wait.seconds) for rank, s in statuses.items() if s.waits}
        seconds = max((wait.seconds for wait in longest.values()), default=0.0)
        if not statuses:
            self._check_silence(now)
            return
        if seconds < least:
            self._warn_at = limits.warning
            return
        waits = {rank: wait for rank, wait in longest.items() if wait.seconds >= least / 2}
        late = graph.late(waits.values())
        if any(wait.key == NEXT_GENERATION for wait in waits.values()):
            late = {rank for rank in late if not self.members[rank].is_gone}
            if not late:  # the survivors are too few, which is for the launcher to report
                return
        if 0 < limits.shutdown <= seconds:
            ending = f"That is past the stall limit of {limits.shutdown:g} s."
            self._give_up(STALL, diagnosis.explain_stall(self.members, waits, late, now, ending), sorted(late), now)
        elif 0 < self._warn_at <= seconds:
            self._warn_at = 2 * seconds
            ending = f"The job gives up at {limits.shutdown:g} s." if limits.shutdown else "The job goes on."
            self._publish(Notice(diagnosis.explain_stall(self.members, waits, late, now, ending)))

    def _check_silence(self, now: float) -> None:
        """When no rank is heard from, none can say that it waits."""
        seconds = now - max(member.heard_at for member in self.members)
        if 0 < self._warn_at <= seconds:
            self._warn_at = 2 * seconds
            self._publish(Notice(diagnosis.explain_silence(self.members, seconds, now)))

    def _give_up(self, reason: str, text: str, late: list[int], now: float) -> None:
        self._quiet_until = now + _DEADLOCK_SECONDS  # until the heartbeats no longer show these waits
        self._publish(Stuck(text, reason == DEADLOCK, [self.members[rank].worker for rank in late]))
        self.abort(reason, text)
