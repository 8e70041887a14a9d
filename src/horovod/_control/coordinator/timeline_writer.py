"""The coordinator's part in a timeline: it owns the file and the clock."""

from __future__ import annotations

import time
from collections.abc import Callable

from horovod._control.coordinator import trace_file
from horovod._control.health import Event, Notice
from horovod._control.rpc import Message

QUESTIONS = ("trace_open", "trace", "clock")


class Traces:
    def __init__(self, publish: Callable[[Event], None], tell_others: Callable[[int, Message], None]) -> None:
        self._publish, self._tell_others = publish, tell_others
        self._seen: set[str] = set()
        self._broken: set[str] = set()

    def answer(self, worker: int, question: Message) -> object:
        if question["type"] == "clock":
            return time.perf_counter()
        if question["type"] == "trace":
            self._append(question["path"], question["events"])
            return None
        if (path := question["path"]) is not None:
            if path not in self._seen:  # an earlier job of this process may have written it
                self._seen.add(path)
                trace_file.forget(path)
            if problem := trace_file.create_once(path):
                return problem
        self._tell_others(worker, {"type": "trace", "path": path, "marks_cycles": question["marks_cycles"]})
        return None

    def _append(self, path: str, events: list[Message]) -> None:
        try:
            if path not in self._broken:
                trace_file.append(path, events)
        except OSError as error:
            self._broken.add(path)
            self._publish(Notice(f"the timeline ends here, since {path} cannot be written ({error}). The job goes on."))
