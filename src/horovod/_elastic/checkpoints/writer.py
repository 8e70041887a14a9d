"""Writing one rank's part of a checkpoint on a thread of its own."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

from horovod._core import accelerator
from horovod._elastic.checkpoints.encoding import allocate, encode
from horovod._elastic.checkpoints.folder import CheckpointFolder, Part

_log = logging.getLogger(__name__)


class BackgroundWriter:
    """Copies a commit and then writes the copy. Training waits only if it would overwrite the commit before that."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._has_copied = threading.Event()
        self._has_copied.set()
        self._copy: Any = None  # kept for the next time, since fresh memory is several times slower to fill
        self.is_writing = False
        self.error: Exception | None = None  # of the latest write

    def reserve(self, contents: dict[str, Any]) -> None:
        """Have the system provide the memory for a copy of these contents now, so that no commit waits for that."""
        if self._thread is None or not self._thread.is_alive():
            self._copy, new = allocate(contents, self._copy)
            if new:
                self._start_thread(lambda: [tensor.zero_() for tensor in new])

    def start(
        self,
        folder: CheckpointFolder,
        part: Part,
        read: Callable[[], dict[str, Any]],
        make_receipt: Callable[[dict[str, Any]], dict[str, Any]],
    ) -> None:
        """`read` gives the contents, and `make_receipt` gets their copy. Both run on the writer's thread."""
        self.wait()
        device = accelerator.current_device() if accelerator.is_initialized() else None

        def prepare() -> tuple[dict[str, Any], dict[str, Any]]:
            if device is not None:  # The commit may have been copied on any stream.
                accelerator.synchronize(device)
            self._copy = encode(read(), self._copy)
            has_copied.set()
            return self._copy, make_receipt(self._copy)

        def write() -> None:
            try:
                folder.write(part, prepare)
            except Exception as error:
                self.error = error
                _log.warning(
                    "WARNING: no checkpoint was written to %s, and the one before stands: %s", folder.path, error
                )
            finally:
                has_copied.set()
                self.is_writing = False

        self._has_copied = has_copied = threading.Event()
        self.is_writing, self.error = True, None
        self._start_thread(write)

    def _start_thread(self, work: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=work, name="roundel-checkpoint")
        self._thread.start()

    def wait_for_copy(self) -> None:
        self._has_copied.wait()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
