"""Sending this rank's spans to the job's one Chrome trace."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import threading
from time import perf_counter
from typing import Any

from horovod._control import start_thread
from horovod._control.coordinator import trace_file
from horovod._control.rpc import Client, Message
from horovod._core.engine import Recorder, Span, tracing
from horovod._errors import ArgumentError

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 0.05
_SPANS_PER_MESSAGE = 500
_CLOCK_READINGS = range(5)
_ELSEWHERE = "the timeline is in %s on the coordinator's host, which does not see the folder of %s"
_span_ids = itertools.count()


class Timeline:
    """Starts and stops this rank's recording, at a local call or when another rank's call is relayed.

    The coordinator writes the file, so ranks need not share a disk. A job of one process writes it itself.
    """

    def __init__(self, client: Client | None, lane: int, title: str) -> None:
        self._client, self._lane, self._title = client, lane, title
        self._lock = threading.RLock()
        self._recording: _Recording | None = None
        self._started_here = False
        self._latest_command: Message = {}
        tracing.recorder = None
        if client:
            client.handlers["trace"] = self._follow

    def start(self, name: str, marks_cycles: bool) -> None:
        """Start to record. Other ranks follow, unless they have started a recording themselves."""
        path = os.path.realpath(name)
        problem = (
            _open_remotely(self._client, name, path, marks_cycles) if self._client else trace_file.create_once(path)
        )
        if problem:
            raise ArgumentError(f"The timeline cannot be written to {path} ({problem}). Choose another file.")
        self._switch(path, marks_cycles, is_local_call=True)

    def stop(self, for_followers_too: bool = True) -> None:
        self._switch(None, False, is_local_call=True)
        if self._client and for_followers_too:
            with contextlib.suppress(OSError):
                self._client.ask("trace_open", lambda: None, path=None, marks_cycles=False)

    def _follow(self, command: Message) -> None:
        # This runs on the client's receiving thread. Ending a recording waits for an answer that only that thread can
        # deliver, so the work goes to a new one.
        self._latest_command = command
        start_thread("roundel-timeline", self._apply_latest_command)

    def _apply_latest_command(self) -> None:
        with self._lock:  # The threads of two commands can get here in either order.
            command = self._latest_command
            self._switch(command["path"], command["marks_cycles"], is_local_call=False)

    def _switch(self, path: str | None, marks_cycles: bool, is_local_call: bool) -> None:
        with self._lock:
            if self._started_here and not is_local_call:
                return
            was_started_here = self._started_here
            self._started_here = is_local_call and path is not None
            if path == (self._recording and self._recording.path):
                return
            ending, self._recording, tracing.recorder = self._recording, None, None
            if path is not None:
                self._recording = _Recording(self._client, path, self._lane, self._title, marks_cycles)
                tracing.recorder = Recorder(self._recording.spans)
            if ending:
                ending.finish()
                if was_started_here and ending.substitute:
                    _log.warning(_ELSEWHERE, ending.substitute, ending.path)


def _open_remotely(client: Client, name: str, path: str, marks_cycles: bool) -> str | None:
    """Return what went wrong, if anything. See [Note: Choosing the timeline's file]."""
    with contextlib.ExitStack() as stack:
        if marker := client.ask("trace_marker", lambda: None, name=name):
            marker = trace_file.marker_beside(path, os.path.basename(marker))
            try:
                open(marker, "xb").close()
            except OSError as error:
                return error.strerror
            stack.callback(os.unlink, marker)
        problem: str | None = client.ask("trace_open", lambda: None, name=name, path=path, marks_cycles=marks_cycles)
    return problem


class _Recording:
    def __init__(self, client: Client | None, path: str, lane: int, title: str, marks_cycles: bool) -> None:
        self._client, self.path, self._lane, self._title, self._marks_cycles = client, path, lane, title, marks_cycles
        self.spans: collections.deque[Span] = collections.deque()
        self.substitute: str | None = None  # the file that the coordinator has named in place of `path`
        self._threads: dict[str, int] = {}
        self._is_over, self._is_sent = threading.Event(), threading.Event()
        start_thread("roundel-timeline", self._send_until_over, self._is_over.set)

    def finish(self) -> None:
        self._is_over.set()
        self._is_sent.wait()

    def _send_until_over(self) -> None:
        try:
            self._offset = self._clock_offset()
            self._send([self._name_event("process_name", self._title, 0)])
            is_last = False
            while not is_last:
                is_last = self._is_over.wait(_FLUSH_SECONDS)
                while count := min(len(self.spans), _SPANS_PER_MESSAGE):
                    self._send([event for _ in range(count) for event in self._events(self.spans.popleft())])
        except OSError:  # The coordinator has gone, so stop collecting spans that nobody would take.
            if tracing.recorder is not None and tracing.recorder.spans is self.spans:
                tracing.recorder = None
        finally:
            self._is_sent.set()

    def _send(self, events: list[Message]) -> None:
        if self._client:
            self.substitute = self._client.ask("trace", lambda: None, path=self.path, events=events)
        else:
            trace_file.append(self.path, events)

    def _clock_offset(self) -> float:
        """Return what to add to this host's clock to get the coordinator's, from the quickest of a few round trips."""
        if self._client is None:
            return 0.0
        readings = [(perf_counter(), self._client.ask("clock", lambda: None), perf_counter()) for _ in _CLOCK_READINGS]
        before, theirs, after = min(readings, key=lambda reading: reading[2] - reading[0])
        return 0.0 if before <= theirs <= after else float(theirs - (before + after) / 2)

    def _name_event(self, kind: str, name: str, thread: int) -> Message:
        return {"ph": "M", "name": kind, "pid": self._lane, "tid": thread, "args": {"name": name}}

    def _events(self, span: Span) -> list[Message]:
        start, end = (round((moment + self._offset) * 1e6, 2) for moment in (span.start, span.end))
        event: dict[str, Any] = {"name": span.name, "cat": span.category, "pid": self._lane, "tid": 0, "ts": start}
        if not span.thread:
            event["id"] = f"{self._lane}.{next(_span_ids)}"
            cycle = [event | {"ph": "i", "name": "CYCLE_START", "cat": "CYCLE", "ts": end}] * self._marks_cycles
            return [event | {"ph": "b"}, event | {"ph": "e", "ts": end}, *cycle]
        is_new = span.thread not in self._threads
        thread = self._threads.setdefault(span.thread, len(self._threads))
        event |= {"ph": "X", "tid": thread, "dur": round(end - start, 2), "args": span.facts or {}}
        return [self._name_event("thread_name", span.thread, thread), event] if is_new else [event]
