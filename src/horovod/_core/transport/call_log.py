"""The record of calls that return before they are done, from which the watchdog learns where a rank waits.

[Note: Watching calls]
A call on a GPU only queues kernels, so a rank that waits for a peer does not wait inside the call. Instead each rank
numbers its calls, and reports the number of the latest one that its device has reached. A rank that is in call n waits
for the members that have not reached n. The record adds no exchange and no wait, and it knows no back end.

Only the back end's work object can tell when an asynchronous call has ended, and that object keeps the call's tensors
alive. So a log holds the work of its latest such call alone. That is enough, since the calls of one log run in order.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
import time
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple

_POLL_SECONDS = 1e-4
_MOST_CALLS = 2**16  # This bounds a log that no watchdog empties.
CallSite = tuple[CodeType, int]  # a function of the script, and the offset of an instruction in it


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    number: int  # the same on every member
    what: str
    site: CallSite | None
    is_reached: Callable[[], bool]  # whether the device has done the work that was queued before the call
    is_finished: Callable[[], bool] | None = None  # None while there is no way to tell


class Stage(enum.Enum):
    QUEUED = enum.auto()  # The device is busy with earlier work.
    RUNNING = enum.auto()
    RUNNING_OR_DONE = enum.auto()  # The device has reached this call and not the next one.


class Unfinished(NamedTuple):
    call: Call
    stage: Stage


class CallLog:
    """The calls among one set of ranks, which all make them in the same order. See [Note: Watching calls]."""

    def __init__(self, is_on_host: bool = False) -> None:
        self.is_on_host = is_on_host  # Its calls are on CPU tensors, so each is reached as soon as it is made.
        self.issued = 0  # the number of the latest call
        self.reached = 0  # the number of the latest call that oldest_unfinished() has seen the device reach
        self.timeout = math.inf  # the seconds after which the back end gives up on a call
        # Prepares the watchdog's thread to query the device, and returns whether it may.
        self.allow_queries: Callable[[], bool] = lambda: True
        self._calls: collections.deque[Call] = collections.deque(maxlen=_MOST_CALLS)
        self._holder: Call | None = None  # the call whose work object is held

    def add(self, what: str, site: CallSite | None, is_reached: Callable[[], bool], count: int = 1) -> Call:
        """Record a call that is about to be made. It stands for `count` calls if those are launched together."""
        self.issued += count
        call = Call(self.issued, what, site, is_reached)
        self._calls.append(call)
        return call

    def cancel(self, call: Call, count: int) -> None:
        """Take back the latest call, which was not made after all."""
        self.issued -= count
        call.number, call.is_finished = self.issued, _yes

    def hold_work(self, call: Call, is_completed: Callable[[], bool]) -> None:
        """Have a method of its work object tell when `call` ends, and let go of the previous work object."""
        previous, self._holder = self._holder, call
        call.is_finished = is_completed
        if previous is not None:
            previous.is_finished = None

    def reopen(self, call: Call, is_completed: Callable[[], bool]) -> None:
        """Watch the latest call again, which may have been forgotten as finished."""
        call.is_finished = is_completed
        self._calls.append(call)

    def oldest_unfinished(self) -> Unfinished | None:
        """Forget the calls that have ended, and return the next. Only the watchdog's thread may call this."""
        calls = self._calls
        if calls and not self.allow_queries():
            while len(calls) > 1:  # The latest call is all that wait() needs.
                calls.popleft()
            return None
        while calls:
            call = calls[0]
            stage = self._stage_of(call)
            if stage is not Stage.QUEUED:
                self.reached = min(call.number, self.issued)
            if stage is not None:
                return Unfinished(call, stage)
            call.is_finished = _yes  # This releases its work object.
            calls.popleft()
        return None

    def _stage_of(self, oldest: Call) -> Stage | None:
        """Return None for a call that need not be watched any longer."""
        is_finished = oldest.is_finished
        if is_finished is not None and is_finished():
            return None
        if not oldest.is_reached():
            return Stage.QUEUED
        if is_finished is not None or len(self._calls) == 1:
            return Stage.RUNNING
        # If this call hangs, so does the next one, which is then reported in its place.
        return None if self._calls[1].is_reached() else Stage.RUNNING_OR_DONE

    def wait(self, keep_waiting: Callable[[], None]) -> None:
        """Wait until every call so far has ended, or `keep_waiting` raises."""
        for call in self._calls.copy():
            while (is_finished := call.is_finished) is not None and not is_finished():
                keep_waiting()
                time.sleep(_POLL_SECONDS)


def _yes() -> bool:
    return True
