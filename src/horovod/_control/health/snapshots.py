"""Collecting every rank's stacks and latest calls at a stall or a failure, for the job's record.

The command goes out before any abort, on the same link. So a rank answers from where it was stuck, and not from the
code that handles the abort.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterable
from typing import Any

from horovod._control import grouped
from horovod._control.health.status import Snapshot
from horovod._control.health.worker_state import WorkerState

ANSWER_SECONDS = 1.0  # how long the end of a rank is put off for its answer
MOST_ROUNDS = 4  # the first and the latest
_MOST_BYTES = 1 << 20  # of one round's stacks, and again of its calls
_AFTERMATH_SECONDS = 5.0  # A failure this soon after the job has given up is a consequence of that.


class _Round:
    """The answers to one request."""

    def __init__(self, reason: str, members: Iterable[WorkerState]) -> None:
        self._reason, self._time = reason, time.time()
        self.deadline = time.monotonic() + ANSWER_SECONDS
        self.unanswered = {member: member.rank for member in members if member.rank is not None}
        # The texts are JSON, so that the ranks with equal answers can be grouped.
        self._stacks: list[tuple[str, int]] = []
        self._calls: list[tuple[str, int]] = []
        self._json: dict[str, Any] | None = None

    def add(self, member: WorkerState, snapshot: Snapshot) -> None:
        """Keep a rank's first answer. One that it sends later, as it raises, shows only the error's handling."""
        if (rank := self.unanswered.pop(member, None)) is not None:
            self._stacks.append((json.dumps(snapshot.stacks), rank))
            self._calls.append((json.dumps(snapshot.calls), rank))
            self._json = None

    def to_json(self) -> dict[str, Any]:
        if self._json is None:
            stacks, without_stacks = _grouped_within_limit(self._stacks, "threads")
            calls, without_calls = _grouped_within_limit(self._calls, "calls")
            self._json = {
                "time": self._time,
                "reason": self._reason,
                "stacks": stacks,
                "calls": calls,
                "unanswered": sorted(self.unanswered.values()),
                "left_out": sorted({*without_stacks, *without_calls}),
            }
        return self._json


def _grouped_within_limit(answers: list[tuple[str, int]], key: str) -> tuple[list[dict[str, Any]], list[int]]:
    """Return each distinct answer with its ranks, and the ranks whose answers did not fit.

    The most common answer has the first claim to the room, and then the rarest, since those show the culprit.
    """
    groups = sorted(grouped(answers).items(), key=lambda group: (len(group[1]), min(group[1])))
    kept, left_out, room = [], [], _MOST_BYTES
    for text, ranks in groups[-1:] + groups[:-1]:
        if len(text) <= room:
            room -= len(text)
            kept.append((sorted(ranks), text))
        else:
            left_out += ranks
    return [{"ranks": ranks, key: json.loads(text)} for ranks, text in sorted(kept)], left_out


class SnapshotCollector:
    def __init__(self) -> None:
        self.is_enabled = False  # No rank is asked unless a record is kept.
        self._rounds: list[_Round] = []
        self._quiet_until = 0.0

    def begin_generation(self) -> None:
        self._quiet_until = 0.0

    def ask(self, reason: str, members: Iterable[WorkerState], is_giving_up: bool = False) -> None:
        """`reason` is "stall", "failure" or "signal". One failure leads to many, so only the first of them counts."""
        now = time.monotonic()
        is_aftermath = now < self._quiet_until
        if reason != "stall":
            self._quiet_until = math.inf
        elif is_giving_up:
            self._quiet_until = max(self._quiet_until, now + _AFTERMATH_SECONDS)
        if not self.is_enabled or (is_aftermath and reason != "stall"):
            return
        if (latest := _Round(reason, members)).unanswered:
            self._rounds.append(latest)
            del self._rounds[1 : 1 - MOST_ROUNDS]
            for member in latest.unanswered:
                member.send({"type": "snapshot"})

    def add(self, member: WorkerState, snapshot: Snapshot) -> None:
        if self._rounds:
            self._rounds[-1].add(member, snapshot)

    def is_awaiting(self) -> bool:
        """Whether a rank that is still connected has yet to answer, and has time left for that."""
        if not self._rounds or time.monotonic() > self._rounds[-1].deadline:
            return False
        return any(member.dropped_at is None and member.exit is None for member in self._rounds[-1].unanswered)

    def to_json(self) -> list[dict[str, Any]]:
        return [each.to_json() for each in self._rounds]
