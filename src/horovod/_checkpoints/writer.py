"""Writing one rank's part of a checkpoint on a thread of its own."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from horovod._checkpoints.encoding import encode

_log = logging.getLogger(__name__)


class BackgroundWriter:
    """Copies a commit and then writes the copy. Training waits only if it would overwrite the commit before that."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._has_copied = threading.Event()
        self._has_copied.set()
        self._copy: Any = None  # kept for the next time, since fresh memory is several times slower to fill

    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, read: Callable[[], Any], write: Callable[[Any], None], where: str) -> None:
        self.wait()
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._has_copied = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(read, write, where, device), name="roundel-checkpoint")
        self._thread.start()

    def wait_for_copy(self) -> None:
        self._has_copied.wait()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _run(self, read: Callable[[], Any], write: Callable[[Any], None], where: str, device: int | None) -> None:
        try:
            try:
                if device is not None:  # The commit may have been copied on any stream.
                    torch.cuda.synchronize(device)
                self._copy = encode(read(), self._copy)
            finally:
                self._has_copied.set()
            write(self._copy)
        except Exception as error:
            _log.warning("WARNING: no checkpoint was written to %s, and the one before it stands: %s", where, error)
