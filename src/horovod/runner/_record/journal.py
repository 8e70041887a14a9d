"""What has happened in a job, over all of its attempts, in a bounded size."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from horovod import _variables
from horovod._control.coordinator import Coordinator
from horovod._control.health import MOST_ROUNDS

VERSION = 1
_MOST_EVENTS = 500
_FIRST_OF_A_KIND = 5  # These events are never dropped to make room.
_MOST_HISTORIES = 3
_MOST_TEXT_BYTES = 8_000
_SHORTEST_SECRET = 16  # horovodrun accepts no shorter one, and hiding it could garble ordinary words.
_HIDDEN = "<secret>"


def as_event(kind: str) -> dict[str, str]:
    """Return the `extra` with which a message of the launcher's log is recorded as this kind of event."""
    return {"event_kind": kind}


class Journal:
    """Every launcher has one, whether or not it is written anywhere. Safe from any thread."""

    def __init__(self) -> None:
        self.is_kept = False  # Only then are the ranks asked for their stacks, and their histories copied.
        self.command, self.started = "", time.time()
        self.attempts = 0
        self.counts: collections.Counter[str] = collections.Counter()  # of all events, by kind
        self.effects: set[str] = set()  # See Coordinator.effects().
        self.outcome = 1, "the launcher failed; see its output"  # the exit code and message, if the job ended now
        self.on_event: Callable[[], None] = lambda: None
        self.on_message: Callable[[str], None] = lambda _: None
        self._exit_code: int | None = None
        self._secrets = set[str]()
        self._add_secret(os.environ.get(_variables.SECRET, "").strip())
        self._events: list[dict[str, Any]] = []
        self._failure: dict[str, Any] | None = None  # the event of the one that ends this attempt
        self._events_lock = threading.Lock()
        self._past: dict[str, Any] = {"histories": [], "snapshots": [], "findings": "", "ranks": []}
        self._coordinator: Coordinator | None = None
        # A coordinator that has been closed never answers, so it is asked only under this lock.
        self._coordinator_lock = threading.Lock()

    def begin(self, command: str) -> None:
        self.is_kept, self.command = True, command
        self.note("start", command)

    def note(self, kind: str, text: str) -> dict[str, Any]:
        """Add an event. This never waits for the disk or the coordinator."""
        event = {"time": time.time(), "kind": kind, "text": self._fit(text)}
        with self._events_lock:
            self.counts[kind] += 1
            self._events.append(event)
            if len(self._events) > _MOST_EVENTS:  # A flood of one kind must not push out the others.
                [(commonest, _)] = collections.Counter(each["kind"] for each in self._events).most_common(1)
                places = [place for place, each in enumerate(self._events) if each["kind"] == commonest]
                del self._events[places[_FIRST_OF_A_KIND]]
        self.on_event()
        return event

    def note_failure(self, text: str) -> None:
        """Record why this attempt ends. A second call corrects the text, since the root cause may be learned late."""
        if self._failure is None:
            self._failure = self.note("failure", text)
        else:
            self._failure["text"] = self._fit(text)
            self.on_event()

    def note_message(self, text: str) -> None:
        """Pass on a message that the launcher has printed."""
        self.on_message(self._fit(text))

    def end(self) -> None:
        """Record the outcome. Only the first call has any effect."""
        if self._exit_code is None:
            self._exit_code, message = self.outcome
            self.note("end", f"the job ended with exit code {self._exit_code}{f': {message}' if message else ''}")

    @contextlib.contextmanager
    def following(self, coordinator: Coordinator) -> Iterator[None]:
        """Follow one attempt. Leave the block before the coordinator is closed."""
        self._add_secret(coordinator.secret)
        self._failure = None
        if self.is_kept:
            coordinator.keep_snapshots()
        with self._coordinator_lock:
            self._coordinator = coordinator
            self.attempts += 1
        try:
            yield
        finally:
            with self._coordinator_lock:
                self.effects |= coordinator.effects()
                if self.is_kept:
                    self._past = self._with_attempt(coordinator)
                self._coordinator = None

    def ranks(self) -> list[dict[str, Any]]:
        """Return the figures of each rank that is in the job now. Between two attempts there are none."""
        with self._coordinator_lock:
            return self._coordinator.overview() if self._coordinator else []

    def to_json(self) -> dict[str, Any]:
        """Return the record, whose format docs/monitoring.md describes."""
        with self._events_lock:
            events, counts = [dict(event) for event in self._events], dict(self.counts)
        with self._coordinator_lock:
            attempts = self._with_attempt(self._coordinator) if self._coordinator else self._past
        return {
            "version": VERSION,
            "command": self._fit(self.command),
            "started": self.started,
            "written": time.time(),
            "exit_code": self._exit_code,
            "attempts": self.attempts,
            # An event may be older than the knowledge of a secret.
            "events": [event | {"text": self._hide(event["text"])} for event in events],
            "event_counts": counts,
            **attempts,
        }

    def _with_attempt(self, coordinator: Coordinator) -> dict[str, Any]:
        attempt, past = coordinator.describe_attempt(), self._past
        rounds = [each | {"attempt": self.attempts - 1} for each in self._hide(attempt["snapshots"])]
        rounds = past["snapshots"] + rounds
        del rounds[1 : 1 - MOST_ROUNDS]
        return {
            "histories": [*past["histories"], attempt["history"]][-_MOST_HISTORIES:],
            "snapshots": rounds,
            # An attempt that fails as it starts knows less than the one before.
            "findings": attempt["findings"] or past["findings"],
            "ranks": self._hide(attempt["ranks"]) or past["ranks"],
        }

    def _add_secret(self, secret: str) -> None:
        if len(secret) >= _SHORTEST_SECRET:
            self._secrets = self._secrets | {secret}  # Another thread may be reading the old set.

    def _hide(self, value: Any) -> Any:
        """Take out the job's secrets, which a script can put into an error's text or a thread's name."""
        if isinstance(value, str):
            for secret in self._secrets:
                value = value.replace(secret, _HIDDEN)
        elif isinstance(value, list):
            return [self._hide(item) for item in value]
        elif isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return value

    def _fit(self, text: str) -> str:
        """Shorten a text in its middle, since a traceback's last lines matter as much as a message's first."""
        data, half = self._hide(text).encode(errors="backslashreplace"), _MOST_TEXT_BYTES // 2
        if len(data) > _MOST_TEXT_BYTES:
            data = data[:half] + b"\n[...]\n" + data[-half:]
        return data.decode(errors="ignore")
