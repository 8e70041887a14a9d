"""The pipe that is a worker's standard input."""

from __future__ import annotations

import os
import selectors
from collections.abc import Callable

from horovod._control import EventLoop


class InputPipe:
    """Holds one piece of input at a time, and calls `ask` for the next once the pipe has taken it."""

    def __init__(self, write_end: int, loop: EventLoop, ask: Callable[[], None]) -> None:
        os.set_blocking(write_end, False)
        self._write_end, self._loop, self._ask = write_end, loop, ask
        self._unwritten = b""
        self._is_open = True

    def feed(self, data: bytes) -> None:
        """Pass on more input. No bytes mean that it has ended."""
        if not data:
            self.close()
        elif self._is_open:
            if not self._unwritten:
                self._loop.selector.register(self._write_end, selectors.EVENT_WRITE, self._write)
            self._unwritten += data

    def close(self) -> None:
        if self._is_open:
            if self._unwritten:
                self._loop.selector.unregister(self._write_end)
            self._is_open = False
            os.close(self._write_end)

    def _write(self) -> None:
        if not self._is_open:
            return
        try:
            self._unwritten = self._unwritten[os.write(self._write_end, self._unwritten) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.close()
            return
        if not self._unwritten:
            self._loop.selector.unregister(self._write_end)
            self._ask()
