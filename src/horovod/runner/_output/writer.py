"""Writing to a descriptor or a text stream whose reader may be slow, stuck or gone."""

from __future__ import annotations

import codecs
import os
import select
import threading
from collections.abc import Callable
from typing import TextIO

_BACKLOG_BYTES = 16 << 20
_WRITE_BYTES = 1 << 14
_STALL_SECONDS = 2.0
_CLOSE_TIMEOUT_SECONDS = 10.0


class Writer:
    """Writes on its own thread, from a bounded backlog.

    A reader that keeps reading loses nothing: a full backlog slows the job to its pace. When the reader stalls,
    output is dropped until half of the backlog has gone, and a note in the stream says how much. Output that
    cannot be written gets such a note too once writing works again, and `on_loss` is called with the first error.
    """

    def __init__(
        self,
        target: int | TextIO,
        limit: int = _BACKLOG_BYTES,
        timeout: float = _STALL_SECONDS,
        on_loss: Callable[[OSError], None] | None = None,
    ) -> None:
        self._on_loss = on_loss
        self._lost, self._why_lost = 0, ""
        self._target = target
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._limit = limit
        self._timeout = timeout
        self._backlog = bytearray()
        self._dropped = 0
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="roundel-writer", daemon=True).start()

    def write(self, data: bytes, *, droppable: bool = True) -> None:
        with self._changed:
            if droppable and not self._has_room():
                self._dropped += len(data)
            else:
                self._append(data)

    def close(self, timeout: float = _CLOSE_TIMEOUT_SECONDS) -> int:
        """Write the backlog for as long as the reader takes any of it. Return how many bytes it left."""
        with self._changed:
            self._append(b"")
            while self._backlog and self._changed.wait(timeout):
                pass
            self._closed = True
            self._changed.notify_all()
            return len(self._backlog)

    def _has_room(self) -> bool:
        if self._dropped:
            return len(self._backlog) <= self._limit // 2
        return self._changed.wait_for(lambda: len(self._backlog) < self._limit, self._timeout)

    def _append(self, data: bytes) -> None:
        if self._dropped:
            self._backlog += b"\nhorovodrun: dropped %d bytes of output here: nothing was reading it\n" % self._dropped
            self._dropped = 0
        self._backlog += data
        self._changed.notify_all()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closed)
                if self._closed:
                    return
                chunk = self._backlog[:_WRITE_BYTES]
            consumed = self._write_some(chunk)
            with self._changed:
                del self._backlog[:consumed]
                self._changed.notify_all()

    def _write_some(self, chunk: bytearray) -> int:
        """Return how much of the chunk is dealt with. A closed pipe or a full disk is no reason to lose a run."""
        try:
            if self._lost:
                self._send(f"\nhorovodrun: lost {self._lost} bytes of output here: {self._why_lost}\n".encode())
                self._lost = 0
            return self._send(chunk)
        except (BrokenPipeError, ValueError):  # The reader wants no more, as with `| head`.
            pass
        except OSError as error:
            self._lost, self._why_lost = self._lost + len(chunk), error.strerror or str(error)
            on_loss, self._on_loss = self._on_loss, None
            if on_loss:
                on_loss(error)
        return len(chunk)

    def _send(self, chunk: bytes | bytearray) -> int:
        if not isinstance(self._target, int):
            self._target.write(self._decoder.decode(chunk))
            self._target.flush()
            return len(chunk)
        try:
            return os.write(self._target, chunk)
        except BlockingIOError:
            select.select([], [self._target], [])
            return 0
