"""The launcher's stdout and stderr: the workers' output by rank, and the launcher's own words."""

from __future__ import annotations

import os
import threading

from horovod.runner._lines import LineMerger
from horovod.runner._writer import Writer

_OWN_PREFIX = b"horovodrun: "


class _Destination:
    def __init__(self, descriptor: int) -> None:
        self._merger = LineMerger()
        self._writer = Writer(descriptor)
        self._lock = threading.Lock()

    def write(self, prefix: bytes, data: bytes, *, droppable: bool = True) -> None:
        with self._lock:
            self._writer.write(self._merger.feed(prefix, data), droppable=droppable)

    def finish(self, prefix: bytes | None = None) -> None:
        with self._lock:
            last_lines = self._merger.finish_all() if prefix is None else self._merger.finish(prefix)
            self._writer.write(last_lines, droppable=False)

    def close(self) -> int:
        self.finish()
        return self._writer.close()


class Console:
    """Safe from any thread."""

    def __init__(self, stdout: int = 1, stderr: int = 2) -> None:
        self._stdout = _Destination(stdout)
        # On one terminal or in one file, the two streams must respect each other's lines.
        self._stderr = self._stdout if os.path.sameopenfile(stdout, stderr) else _Destination(stderr)
        self._streams = {"stdout": self._stdout, "stderr": self._stderr}

    def write(self, rank: int, stream: str, data: bytes) -> None:
        self._streams[stream].write(_prefix(rank, stream), data)

    def finish(self, rank: int | None = None) -> None:
        """Write the unfinished lines of one rank, or of all."""
        for stream, destination in self._streams.items():
            destination.finish(None if rank is None else _prefix(rank, stream))

    def say(self, message: str) -> None:
        self._stderr.write(_OWN_PREFIX, os.fsencode(f"{message}\n"), droppable=False)

    def close(self) -> None:
        if self._stdout is not self._stderr and (unread := self._stdout.close()):
            self.say(f"dropped the last {unread} bytes of output: nothing was reading it")
        self._stderr.close()


def _prefix(rank: int, stream: str) -> bytes:
    return f"[{rank}]<{stream}>:".encode()
