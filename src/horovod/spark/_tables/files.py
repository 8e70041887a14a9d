"""Which files in a folder belong to its table.

The folder of a streaming query, or of a Delta or Hudi table, also holds files that were never committed or have been
replaced. Only its log tells them apart. A streaming query's log is a list of files, and is followed here. The others
can also delete single rows and rename columns, so they are left to Spark.
"""

from __future__ import annotations

import json
import posixpath
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from horovod._errors import ArgumentError

_STREAM_LOG = "_spark_metadata"
_LOGS = (_STREAM_LOG, "_delta_log", ".hoodie")
_USE_SPARK = "Read the table with Spark, and pass that DataFrame to fit()."


def data_files(store: Any, url: str) -> list[str]:
    """Return the paths that Spark would read, in order."""
    fs, root = store.fs, store.get_localized_path(url).rstrip("/")
    found = {path: [part for part in path.removeprefix(root).split("/") if part] for path in fs.find(root)}
    paths = {path for path, parts in found.items() if not any(map(_is_hidden, parts))}
    inner_logs = {
        posixpath.join(root, *parts[: at + 1])
        for parts in found.values()
        for at, part in enumerate(parts)
        if at and part in _LOGS and not any(map(_is_hidden, parts[:at]))
    }
    for log in [*_logs_over(fs, root), *sorted(inner_logs)]:
        folder, kind = posixpath.split(log)
        if kind != _STREAM_LOG:
            raise ArgumentError(f"{log} says which rows belong to this table, and only Spark can read it. {_USE_SPARK}")
        committed = _committed_files(store, log)
        if lost := [path for path in committed if _is_in(path, root) and path not in found]:
            raise ArgumentError(f"{log} lists {min(lost)}, which does not exist. Restore that file.")
        paths = {path for path in paths if path in committed or not _is_in(path, folder)}
    return sorted(paths)


def _is_hidden(name: str) -> bool:
    """Spark and Hadoop leave markers, checksums and unfinished copies beside the data. `_day=1` is a partition."""
    return (name.startswith("_") and "=" not in name) or name.startswith(".") or name.endswith("._COPYING_")


def _is_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _logs_over(fs: Any, folder: str) -> Iterator[str]:
    """Yield the logs in a folder and, if it is a partition such as `day=1`, those of the table around it."""
    yield from filter(fs.exists, (posixpath.join(folder, name) for name in _LOGS))
    if "=" in posixpath.basename(folder):
        yield from _logs_over(fs, posixpath.dirname(folder))


def _committed_files(store: Any, log: str) -> set[str]:
    """The log has a file for each batch, named by its number. One that ends in `.compact` repeats all before it."""
    paths = store.fs.ls(log, detail=False)
    batches = {int(match[1]): path for path in paths if (match := re.search(r"/(\d+)(\.compact)?$", path))}
    first = max((number for number, path in batches.items() if path.endswith(".compact")), default=0)
    committed: set[str] = set()
    for number in range(first, max(batches, default=-1) + 1):
        if number not in batches:
            raise ArgumentError(f"{log} lacks batch {number}, so some of the table's files are unknown. Restore it.")
        committed.update(map(store.get_localized_path, _urls_in(store.fs, batches[number])))
    if moved := [path for path in committed if not _is_in(path, posixpath.dirname(log))]:
        raise ArgumentError(f"{log} lists {min(moved)}, in another folder, as after a move or a copy. {_USE_SPARK}")
    return committed


def _urls_in(fs: Any, path: str) -> list[str]:
    try:
        version, *lines = fs.cat_file(path).decode().splitlines()
        entries = [json.loads(line) for line in lines]
        if version == "v1" and all(entry["action"] == "add" for entry in entries):
            return [urllib.parse.unquote(entry["path"]) for entry in entries]
    except (ValueError, KeyError, TypeError):
        pass
    raise ArgumentError(f"{path} is damaged, or in a format that Roundel does not know. {_USE_SPARK}")
