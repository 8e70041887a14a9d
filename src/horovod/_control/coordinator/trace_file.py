"""A Chrome trace that is whole after every write, so that it opens whenever its job ends."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

from horovod._control.rpc import Message

_HEAD = b'[{"ph": "M", "name": "trace_origin", "pid": 0, "tid": 0, "args": {"name": "Roundel"}}'
_TAIL = b"\n]\n"
_created: dict[str, int] = {}  # the length that this process left each file at


def create_once(path: str) -> str | None:
    """Begin the file anew, unless it is as this process left it. Return what went wrong, if anything."""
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
