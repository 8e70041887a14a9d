"""The timeline's file, which the coordinator writes, and the clock that all ranks' events refer to.

The file is a valid Chrome trace after every write, so it can be opened however the job ends.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence

from horovod._control.health import Event, Notice
from horovod._control.rpc import Message

_HEAD = b'[{"ph": "M", "name": "trace_origin", "pid": 0, "tid": 0, "args": {"name": "Roundel"}}'
_TAIL = b"\n]\n"
_created: dict[str, int] = {}  # each file's length after this process last wrote it


def create_once(path: str) -> str | None:
    """Start a new file, unless it is just as this process left it. Return what went wrong, if anything."""
    try:
        if not os.path.exists(path) or os.path.getsize(path) != _created.get(path):
            with open(path, "wb") as file:
                _created[path] = file.write(_HEAD + _TAIL)
    except OSError as error:
        return error.strerror or str(error)
    return None


def forget(path: str) -> None:
    _created.pop(path, None)


def append(path: str, events: Sequence[Message]) -> None:
    text = "".join(f",\n{json.dumps(event)}" for event in events).encode()
    with open(path, "r+b", buffering=0) as file:
        end = file.seek(_created[path] - len(_TAIL))
        if file.write(text + _TAIL) != len(text + _TAIL):
            file.truncate(end + len(_TAIL))
            os.pwrite(file.fileno(), _TAIL, end)
            raise OSError("the disk is full")
    _created[path] += len(text)


TIMELINE_REQUESTS = ("trace_open", "trace", "clock")


class TimelineWriter:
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
            if path not in self._seen:  # An earlier job in this process may have written the same file.
                self._seen.add(path)
                forget(path)
            if problem := create_once(path):
                return problem
        self._tell_others(worker, {"type": "trace", "path": path, "marks_cycles": question["marks_cycles"]})
        return None

    def _append(self, path: str, events: list[Message]) -> None:
        try:
            if path not in self._broken:
                append(path, events)
        except OSError as error:
            self._broken.add(path)
            self._publish(Notice(f"the timeline ends here, since {path} cannot be written ({error}). The job goes on."))
