"""Stopping a spare before one of its imports acts on the outside, where the job is running. See [Note: Spares]."""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from horovod._spare.channel import TEMPORARY, Channel
from horovod._spare.files import FileRecord
from horovod._spare.places import Places

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOT_ON_DISK = ("/proc/", "/sys/", "/dev/")
# For each of Python's audit events that changes a file: where its arguments have a path, and the folder's descriptor.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "os.chmod": [(0, 2)],
    "os.utime": [(0, 3)],
    "os.truncate": [(0, None)],
}
_FORBIDDEN = {
    "socket.connect": "opens a connection",
    "socket.sendto": "sends a message",
    "sqlite3.connect": "opens a database",
    "os.system": "runs a shell command",
    "os.fork": "forks",
    "os.exec": "replaces the process",
    "os.chdir": "changes the working directory",
    "os.killpg": "sends a signal",
    "builtins.input": "reads the standard input",
}
# Libraries run these programs to learn about the host.
_QUERIES = frozenset({"ldconfig", "uname", "lscpu", "file", "getconf", "ldd"})


class EffectWatch:
    """Follows Python's audit events until `stop`. A library may write only bytecode and temporary files of its own."""

    def __init__(self, channel: Channel, places: Places, files: FileRecord) -> None:
        self._channel, self._places, self._files = channel, places, files
        self._own: list[str] = []  # the temporary files and folders that the imports have made
        self._temporary_folders = {"/tmp", "/var/tmp", os.path.abspath(os.environ.get("TMPDIR") or "/tmp")}
        self.statement: CodeType | None = None  # the one that is running. Without one, Python is loading the script.
        self.has_loaded_a_library = False
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "exec": self._on_code,
            "import": self._on_import,
            "os.mkdir": self._on_new_folder,
            "tempfile.mkstemp": self._on_temporary,
            "tempfile.mkdtemp": self._on_temporary,
            "socket.bind": self._on_bind,
            "subprocess.Popen": self._on_program,
            "os.posix_spawn": self._on_program,
            **{event: functools.partial(self._on_change, where) for event, where in _CHANGES.items()},
            **{event: functools.partial(self._refuse, what) for event, what in _FORBIDDEN.items()},
        }
        self._hook: Any = functools.partial(self._on_event)
        sys.addaudithook(self._hook)

    def stop(self) -> None:
        """Python cannot remove an audit hook, so this turns it into a compiled function that does nothing."""
        self._hook.__setstate__((operator.is_, (), {}, None))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if handler := self._handlers.get(event):
            handler(*arguments)

    def _refuse(self, what: str, *_: object) -> None:
        self._channel.refuse(f"an import {what}")

    def _on_open(self, file: Any, mode: object, flags: int) -> None:
        if isinstance(file, int):
            return
        path = _absolute(file)
        if flags & os.O_EXCL and os.path.dirname(path) in self._temporary_folders and not os.path.lexists(path):
            self._own.append(path)
        elif flags & _WRITING:
            self._check_change(path)
        elif not (path.startswith(_NOT_ON_DISK) or self._may_change(path) or os.path.isdir(path)):
            self._files.note_file(path)

    def _on_code(self, code: object) -> None:
        if isinstance(code, CodeType) and code is not self.statement and os.path.isfile(code.co_filename):
            self._on_module(code.co_filename)

    def _on_import(self, name: str, extension: str | None, *_: object) -> None:
        if extension:
            self._on_module(extension)

    def _on_module(self, path: str) -> None:
        if self._places.is_installed(path):
            self._files.note_file(path)
            self.has_loaded_a_library |= self._places.is_library(path)
        elif self.statement and not self._may_change(_absolute(path)):
            self._refuse(f"would run {path}, which is not installed")

    def _on_new_folder(self, folder: Any, mode: int, descriptor: int | None) -> None:
        if not os.path.lexists(path := _absolute(folder, descriptor)):
            self._check_change(path)

    def _on_temporary(self, name: Any) -> None:
        if not os.path.lexists(path := _absolute(name)) and os.path.dirname(path) in self._temporary_folders:
            self._own.append(path)
            self._channel.report(TEMPORARY, path)

    def _on_bind(self, socket: object, address: Any) -> None:
        if not isinstance(address, tuple) or address[1]:  # urllib3 binds to any free port, to see whether IPv6 works.
            self._refuse(f"listens at {address}")

    def _on_program(self, program: Any, *_: object) -> None:
        if os.path.basename(os.fsdecode(program)) not in _QUERIES:
            self._refuse(f"runs {os.fsdecode(program)}")

    def _on_change(self, where: list[tuple[int, int | None]], *arguments: Any) -> None:
        for path, folder in where:
            if not isinstance(arguments[path], int):
                self._check_change(_absolute(arguments[path], None if folder is None else arguments[folder]))

    def _check_change(self, path: str) -> None:
        if not self._may_change(path):
            self._refuse(f"writes to {path}")

    def _may_change(self, path: str) -> bool:
        if path == os.devnull or "__pycache__" in path.split(os.sep):
            return True
        return any(path == own or path.startswith(own + os.sep) for own in (*self._own, sys.pycache_prefix) if own)


def _absolute(path: Any, folder: int | None = None) -> str:
    base = os.readlink(f"/proc/self/fd/{folder}") if folder is not None and folder >= 0 else ""
    return os.path.abspath(os.path.join(base, os.fsdecode(path)))
