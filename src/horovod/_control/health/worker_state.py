"""What the coordinator knows about one worker, including how it ended."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from horovod._control.health.status import Status, Usage
from horovod._control.rpc import Message

# After a link drops, the launcher's report of the exit usually follows within a few milliseconds.
EXPLANATION_SECONDS = 0.5
_RECENT_USAGES = 10


class Error(NamedTuple):
    """An exception that a worker did not catch."""

    kind: str  # the name of its type
    summary: str
    traceback: str
    is_consequence: bool  # whether a stall, or the loss of another worker, caused it


class Fault(NamedTuple):
    worker: int
    rank: int | None  # in its last generation; None if it was in none
    host: str
    how: str  # such as "was killed by SIGKILL (signal 9)", or "raised KeyError: 'x'"
    error: Error | None
    has_left: bool = False  # The worker itself said that it was leaving, and had no error.

    def describe(self) -> str:
        who = f"worker {self.worker}" if self.rank is None else f"rank {self.rank}"
        return f"{who}{f' on {self.host}' if self.host else ''} {self.how}"


@dataclasses.dataclass(eq=False)
class WorkerState:
    worker: int
    send: Callable[[Message], None] = lambda _: None
    host: str = ""
    pid: int = 0
    rank: int | None = None
    status: Status = dataclasses.field(default_factory=Status)
    heard_at: float = 0.0
    dropped_at: float | None = None  # when its link ended
    error: Error | None = None
    leave_reason: str | None = None  # what the worker itself said on leaving
    exit: str | None = None  # how the launcher saw it end
    drop_reason: str | None = None  # why the coordinator took it out of an elastic job while it was alive
    has_seen_a_loss: bool = False
    is_only_watched: bool = False  # Its script does not use Roundel, so it need not say that it is leaving.
    has_state: bool = True  # whether it held the training state when it asked for its latest generation
    # The totals from its latest heartbeats that had new steps. Their differences give the present step time.
    recent_usages: collections.deque[Usage] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_RECENT_USAGES)
    )
    hidden_waiting: float = 0.0  # the part of its total `transfer` that a comparison of the ranks shows to be waiting

    def take_status(self, status: Status) -> None:
        self.status, usages = status, self.recent_usages
        if usages and status.usage.steps < usages[-1].steps:  # The totals begin anew with each generation.
            usages.clear()
            self.hidden_waiting = 0.0
        if status.usage.steps > (usages[-1].steps if usages else 0):
            usages.append(status.usage)

    @property
    def is_gone(self) -> bool:
        return self.dropped_at is not None or bool(self.error or self.leave_reason or self.exit)

    @property
    def is_secondary_failure(self) -> bool:
        """Whether this worker ended because another one failed."""
        if self.drop_reason:
            return False
        return self.error.is_consequence if self.error else self.has_seen_a_loss

    def is_explained(self, now: float) -> bool:
        has_waited = self.dropped_at is not None and now - self.dropped_at >= EXPLANATION_SECONDS
        return has_waited or bool(self.error or self.leave_reason or self.exit)

    def fault(self) -> Fault:
        steps = self.status.steps
        after = f", after {steps} step{'s' * (steps != 1)}" if steps else ""
        if self.drop_reason:
            return Fault(self.worker, self.rank, self.host, self.drop_reason, None)
        if self.error:
            how = f"raised {self.error.summary}"
        elif self.leave_reason:
            # The launcher knows the exit code, but may itself have killed a worker that was slow to go.
            how = (self.exit if self.exit and self.exit.startswith(self.leave_reason) else self.leave_reason) + after
        else:
            how = self.exit or "lost its connection to the job: it was killed, or its host or link is down"
        return Fault(self.worker, self.rank, self.host, how, self.error, bool(self.leave_reason and not self.error))
