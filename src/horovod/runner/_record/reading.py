"""Reading a job's record again."""

from __future__ import annotations

import json
import stat
from pathlib import Path
from typing import Any

from horovod._errors import ArgumentError
from horovod.runner._record.journal import VERSION
from horovod.runner._record.writing import MOST_RECORD_BYTES, RECORD_NAME

_FIX = "give --from-record the folder of a job's --output-filename"
_KEYS: dict[str, Any] = {
    "command": str,
    "started": int | float,
    "exit_code": int | None,
    "events": list,
    "histories": list,
    "findings": str,
}
_EVENT_KEYS: dict[str, Any] = {"time": int | float, "kind": str, "text": str}


def find_record(place: Path) -> Path:
    return place / RECORD_NAME if place.is_dir() else place


def read_record(path: Path) -> dict[str, Any]:
    """Raises ArgumentError for a record that is missing, too large, damaged or from a newer release."""
    try:
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):
            raise ArgumentError(f"the record {path} is not a file; {_FIX}")
        if facts.st_size > MOST_RECORD_BYTES:
            raise ArgumentError(f"{path} is larger than a record's limit of {MOST_RECORD_BYTES >> 20} MiB; {_FIX}")
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"cannot read the record {path}: {error.strerror}; {_FIX}") from None
    try:
        record = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damage_in(path, f"it is not JSON: {error}") from None
    _check_keys(path, record, {"version": int})
    if record["version"] > VERSION:
        raise ArgumentError(
            f"the record {path} has version {record['version']}, and this release reads {VERSION}; upgrade Roundel"
        )
    _check_keys(path, record, _KEYS)
    for event in record["events"]:
        _check_keys(path, event, _EVENT_KEYS)
    return dict(record)


def damage_in(path: Path, flaw: str) -> ArgumentError:
    return ArgumentError(f"the record {path} is damaged ({flaw}); {_FIX}")


def _check_keys(path: Path, value: Any, types: dict[str, Any]) -> None:
    for key, expected in types.items():
        if not isinstance(value, dict) or key not in value or not isinstance(value[key], expected):
            raise damage_in(path, f"{key!r} is missing, or has the wrong type")
