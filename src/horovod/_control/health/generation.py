"""Watching one generation of a job for deadlocks, late ranks and lost ranks.

A generation is the set of workers from one hvd.init() or elastic reset to the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from horovod._control import is_withdrawable
from horovod._control.health import diagnosis
from horovod._control.health.events import Event, Notice, Stuck
from horovod._control.health.link_check import LinkCheck
from horovod._control.health.status import CONNECTING, NEXT_GENERATION, Status, ranks_of
from horovod._control.health.wait_graph import WaitGraph
from horovod._control.health.worker_state import WorkerState
from horovod._control.rpc import Reply

LOST, DEADLOCK, STALL = "lost", "deadlock", "stall"  # the reasons to abort

_RELEASE_SECONDS = 1.0
_DEADLOCK_SECONDS = 3.0
_CAUSE_SECONDS = 1.0
_TIMEOUT_LEAD_SECONDS = 1.0  # A wait is explained this long before its back end gives up and ends the process.
_SUSPECT_LINKS_SECONDS = 3.0  # The links are checked once every rank has waited this long.
_RECHECK_LINKS_SECONDS = 10.0
_FRESH_CHECK_SECONDS = 2.0
_UNUSUAL_STEPS = 5  # A pause is unusual only if this many steps would have fitted into it.


class StallLimits(NamedTuple):
    is_checked: bool
    warning: float  # seconds before a warning; 0 or inf for never
    shutdown: float  # seconds before giving up; 0 or inf for never


class Generation:
    def __init__(
        self, key: str, members: Sequence[WorkerState], limits: StallLimits, publish: Callable[[Event], None]
    ) -> None:
        self.key, self.members = key, members
        self._limits, self._publish = limits, publish
        # The workers that have entered. Until then, a worker's WorkerState describes its previous generation.
        self.entered: set[int] = set()
        self._departures: list[WorkerState] = []
        self._cause_requests: list[tuple[float, Reply]] = []
        self.excused_at = -math.inf  # Waiting before this time does not count as lateness.
        self._warn_at = limits.warning
        self._warned_of_idle = 0.0  # the length that the present pause had at the latest warning about it
        self._quiet_until = 0.0
        self._has_explained_timeout = False
        self.links: LinkCheck | None = None  # None unless the job is elastic
        self.is_aborted = False

    def note_departure(self, member: WorkerState) -> None:
        if member not in self._departures:
            self._departures.append(member)

    def first_failure(self) -> WorkerState | None:
        """Return the first worker that left for a reason of its own, and not because of another's failure."""
        return next((member for member in self._departures if not member.is_secondary_failure), None)

    def ask_cause(self, reply: Reply, now: float) -> None:
        self._cause_requests.append((now + _CAUSE_SECONDS, reply))
        self.answer_cause_requests(now)

    def answer_cause_requests(self, now: float) -> None:
        first_failure = self.first_failure() if self._cause_requests else None
        cause = first_failure.fault().describe() if first_failure and first_failure.is_explained(now) else None
        while self._cause_requests and (cause or self._cause_requests[0][0] <= now):
            self._cause_requests.pop(0)[1]({"value": cause})

    def abort(self, reason: str, text: str, rank: int | None = None) -> None:
        """Make the ranks raise. If `rank` is given, only the process sets that contain it are aborted."""
        self.is_aborted |= rank is None
        for member in self.members:
            member.send({"type": "abort", "key": self.key, "reason": reason, "text": text, "rank": rank})

    def review(self, now: float) -> None:
        self.answer_cause_requests(now)
        if self.links and self.links.is_running:
            self.links.review(now)
            if self.is_aborted:  # The heartbeats still show the waits that the check has ended.
                self._quiet_until = now + _DEADLOCK_SECONDS
            return
        if now < self._quiet_until:
            return
        statuses = {
            rank: member.status
            for rank, member in enumerate(self.members)
            if member.worker in self.entered
            and not member.is_gone
            and now - member.heard_at <= diagnosis.SILENT_SECONDS
        }
        if self._do_all_wait(statuses, _SUSPECT_LINKS_SECONDS) and not self._links_work(_RECHECK_LINKS_SECONDS, now):
            return
        graph = WaitGraph(statuses, len(self.members))
        if self._check_device_calls(graph, statuses, now) or not self._limits.is_checked:
            return
        if stuck := graph.deadlocked(_DEADLOCK_SECONDS):
            # A link that is cut in the middle of a cycle can leave its two ends in different operations.
            if self._links_work(_FRESH_CHECK_SECONDS, now):
                self._give_up(DEADLOCK, diagnosis.explain_deadlock(self.members, stuck, now), [], now)
        elif stuck := graph.deadlocked(_RELEASE_SECONDS):
            self._release_withdrawable_waits(stuck, statuses)
        else:
            self._check_lateness(graph, statuses, now)

    def _check_device_calls(self, graph: WaitGraph, statuses: dict[int, Status], now: float) -> bool:
        """Explain a call on a device that can never end, or that is about to time out. Return whether there is one.

        NCCL does not notice a peer that has left in good order, and its timeout names no rank.
        """
        for rank, status in statuses.items():
            for wait in status.waits:
                if not wait.call_number or wait.is_on_host:
                    continue
                if gone := self._left_before(wait.group, wait.call_number):
                    outcome = "That cannot end, since a rank has left the job without making the call."
                    explanation = diagnosis.explain_stall(self.members, {rank: wait}, gone, now, outcome)
                    self._give_up(STALL, explanation, [], now)
                    return True
                is_due = wait.timeout is not None and wait.seconds >= wait.timeout - _TIMEOUT_LEAD_SECONDS
                if is_due and not self._has_explained_timeout:
                    self._has_explained_timeout = True
                    outcome = f"The group's timeout is {wait.timeout:g} s."
                    late = graph.late([wait])
                    self._warn(diagnosis.explain_stall(self.members, {rank: wait}, late, now, outcome))
                    return True
        return False

    def _left_before(self, group: str, call_number: int) -> list[int]:
        """Return the members of a group that left the job in good order, before they had made that call."""
        leavers = [worker for worker in self._departures if worker.leave_reason and not worker.error]
        reached = {worker.rank: worker.status.reached.get(group, 0) for worker in leavers}
        return [rank for rank in ranks_of(group, len(self.members)) if reached.get(rank, call_number) < call_number]

    def _do_all_wait(self, statuses: dict[int, Status], seconds: float) -> bool:
        waiting = [status for status in statuses.values() if any(wait.seconds >= seconds for wait in status.waits)]
        return len(waiting) == len(self.members)

    def _links_work(self, max_age: float, now: float) -> bool:
        """Whether the links need no check. If they need one, it begins. See [Note: Checking the links]."""
        if self.links is None or self.is_aborted:
            return True
        is_connecting = any(wait.key == CONNECTING for member in self.members for wait in member.status.waits)
        return self.links.ensure_passed_since(now - max_age, now, is_connecting)

    def _release_withdrawable_waits(self, stuck: set[int], statuses: dict[int, Status]) -> None:
        """Tell planners about members that are blocked in another process set, which they cannot see by themselves."""
        groups = {wait.group for rank in stuck for wait in statuses[rank].waits if is_withdrawable(wait.rule)}
        if groups:
            for rank in stuck:
                for group in groups - {wait.group for wait in statuses[rank].waits}:
                    self.members[rank].send({"type": "release", "key": self.key, "group": group})

    def _check_lateness(self, graph: WaitGraph, statuses: dict[int, Status], now: float) -> None:
        limits = self._limits
        least = min(filter(None, (limits.warning, limits.shutdown)), default=math.inf)
        longest = {rank: max(s.waits, key=lambda wait: wait.seconds) for rank, s in statuses.items() if s.waits}
        seconds = max((wait.seconds for wait in longest.values()), default=0.0)
        seconds = min(seconds, now - self.excused_at)
        if not statuses:
            self._check_silence(now)
            return
        if seconds < least:
            self._warn_at = limits.warning
            self._check_progress(statuses, now)
            return
        waits = {rank: wait for rank, wait in longest.items() if wait.seconds >= least / 2}
        late = graph.late(waits.values())
        if any(wait.key == NEXT_GENERATION for wait in waits.values()):
            late = {rank for rank in late if not self.members[rank].is_gone}
            if not late:  # There are too few survivors, and the launcher reports that.
                return
        if 0 < limits.shutdown <= seconds:
            if self._do_all_wait(statuses, 0) and not self._links_work(_FRESH_CHECK_SECONDS, now):
                return
            outcome = f"That is past the stall limit of {limits.shutdown:g} s."
            self._give_up(STALL, diagnosis.explain_stall(self.members, waits, late, now, outcome), sorted(late), now)
        elif 0 < self._warn_at <= seconds:
            self._warn_at = 2 * seconds
            has_limit = 0 < limits.shutdown < math.inf
            outcome = f"The job gives up at {limits.shutdown:g} s." if has_limit else "The job goes on."
            self._warn(diagnosis.explain_stall(self.members, waits, late, now, outcome))

    def _check_progress(self, statuses: dict[int, Status], now: float) -> None:
        """Warn if no rank has finished a step or a collective for much longer than usual, though none waits."""
        seconds = min(now - self.excused_at, *(status.idle_seconds for status in statuses.values()))
        if seconds < self._warned_of_idle:
            self._warned_of_idle = 0.0
        if not 0 < self._limits.warning <= seconds or any(status.waits for status in statuses.values()):
            return
        usual_step = max(status.step_seconds or 0.0 for status in statuses.values())
        longest_pause = max(status.longest_pause for status in statuses.values())
        if seconds >= max(_UNUSUAL_STEPS * usual_step, 2 * longest_pause, 2 * self._warned_of_idle):
            self._warned_of_idle = seconds
            headline = f"no rank has finished a step or a collective for {seconds:.0f} s. The job goes on."
            self._warn(f"{headline}\n{diagnosis.activity_table(self.members, now)}")

    def _check_silence(self, now: float) -> None:
        """Warn if every rank is silent, since none of them can then report that it is waiting."""
        seconds = now - max(member.heard_at for member in self.members)
        if 0 < self._warn_at <= seconds:
            self._warn_at = 2 * seconds
            table = diagnosis.activity_table(self.members, now)
            self._warn(f"no rank has been heard from for {seconds:.0f} s. The job goes on.\n{table}")

    def _warn(self, text: str) -> None:
        self._publish(Notice(text, is_stall=True))

    def _give_up(self, reason: str, text: str, late: list[int], now: float) -> None:
        self._quiet_until = now + _DEADLOCK_SECONDS  # Skip the checks until the heartbeats no longer show these waits.
        self._publish(Stuck(text, reason == DEADLOCK, [self.members[rank].worker for rank in late]))
        self.abort(reason, text)
