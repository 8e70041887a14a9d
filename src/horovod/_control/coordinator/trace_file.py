"""The timeline's file, which the coordinator writes, and the clock that all ranks' events refer to.

The file is a valid Chrome trace after every write, so it can be opened however the job ends.

[Note: Choosing the timeline's file]
A worker's word is not enough to make the coordinator write to a path. That must be the one which was given to the
coordinator's own process, or one that the worker can write itself, which it shows by making a marker file beside it.
The events for any other path go to a new file that the coordinator names.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Sequence

from horovod._control.health import Event, Notice
from horovod._control.rpc import Message
from horovod._settings import variable_of

_HEAD = b'[{"ph": "M", "name": "trace_origin", "pid": 0, "tid": 0, "args": {"name": "Roundel"}}'
_TAIL = b"\n]\n"
_created: dict[str, int] = {}  # each file's length after this process last wrote it


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o666)


def create_once(path: str) -> str | None:
    """Start a new file, unless it is just as this process left it. Return what went wrong, if anything."""
    try:
        if not os.path.exists(path) or os.path.getsize(path) != _created.get(path):
            with open(path, "wb", opener=_open_no_link) as file:
                _created[path] = file.write(_HEAD + _TAIL)
    except OSError as error:
        return error.strerror or str(error)
    return None


def append(path: str, events: Sequence[Message]) -> None:
    text = "".join(f",\n{json.dumps(event)}" for event in events).encode()
    with open(path, "r+b", buffering=0, opener=_open_no_link) as file:
        end = file.seek(_created[path] - len(_TAIL))
        if file.write(text + _TAIL) != len(text + _TAIL):
            file.truncate(end + len(_TAIL))
            os.pwrite(file.fileno(), _TAIL, end)
            raise OSError("the disk is full")
    _created[path] += len(text)


def marker_beside(path: str, marker: str) -> str:
    return os.path.join(os.path.dirname(path), marker)


TIMELINE_REQUESTS = ("trace_marker", "trace_open", "trace", "clock")


class TimelineWriter:
    """See [Note: Choosing the timeline's file]."""

    def __init__(self, publish: Callable[[Event], None], tell_others: Callable[[int, Message], None]) -> None:
        self._publish, self._tell_others = publish, tell_others
        self.own_name = os.environ.get(variable_of("timeline"), "").strip()
        self.has_traced = False  # Some rank has sent more than the names of its lanes.
        self.is_restart = False  # The files that this process has written are this job's, and go on.
        self._token = secrets.token_hex(8)
        self._files: dict[str, str] = {}  # the file for each path that a worker has asked for
        self._opened: set[str] = set()
        self._substitutes: set[str] = set()  # the files that the coordinator has named
        self._broken: set[str] = set()

    def answer(self, worker: int, question: Message) -> object:
        if question["type"] == "clock":
            return time.perf_counter()
        if question["type"] == "trace_marker":
            return None if question["name"] == self.own_name else self._marker_of(worker)
        if question["type"] == "trace":
            return self._append(question["path"], question["events"])
        if (path := question["path"]) is not None and (problem := self._open(worker, path, question["name"])):
            return problem
        self._tell_others(worker, {"type": "trace", "path": path, "marks_cycles": question["marks_cycles"]})
        return None

    def _marker_of(self, worker: int) -> str:
        return f".roundel-timeline-{self._token}-{int(worker)}"

    def _open(self, worker: int, path: str, name: str) -> str | None:
        """Return what went wrong, if anything."""
        earlier = self._files.get(path)
        if name and name == self.own_name:
            file = os.path.realpath(self.own_name)
        elif self._has_marked(worker, path):
            file = path
        elif earlier is None:
            file = os.path.abspath(f"timeline-{secrets.token_hex(4)}.json")
            self._substitutes.add(file)
        else:
            file = earlier
        if file not in self._opened and not self.is_restart:  # An earlier job in this process may have written it.
            self._opened.add(file)
            _created.pop(file, None)
        if problem := create_once(file):
            return problem
        self._files[path] = file
        if earlier in self._substitutes and earlier != file and _created[file] == len(_HEAD + _TAIL):
            return _move_events(earlier, file)
        return None

    def _has_marked(self, worker: int, path: str) -> bool:
        try:
            return os.lstat(marker_beside(path, self._marker_of(worker))).st_uid == os.geteuid()
        except OSError:
            return False

    def _append(self, path: str, events: list[Message]) -> str | None:
        """Return the file's name, if the coordinator has chosen it."""
        file = self._files[path]
        self.has_traced = self.has_traced or any(event.get("ph") != "M" for event in events)
        try:
            if file not in self._broken:
                append(file, events)
        except OSError as error:
            self._broken.add(file)
            self._publish(Notice(f"the timeline ends here, since {file} cannot be written ({error}). The job goes on."))
        return file if file in self._substitutes else None


def _move_events(source: str, target: str) -> str | None:
    try:
        with open(source, "rb") as old, open(target, "wb", opener=_open_no_link) as new:
            shutil.copyfileobj(old, new)
        _created[target] = _created.pop(source)
        os.unlink(source)
    except OSError as error:
        return error.strerror or str(error)
    return None
