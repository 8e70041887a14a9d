"""Starting and stopping the timeline from a script."""

from __future__ import annotations

import os

from horovod._core.runtime.session import current
from horovod._errors import ArgumentError


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record every rank's operations in one Chrome trace. One rank's call is enough."""
    if not isinstance(file_path, str | os.PathLike):
        raise ArgumentError(f"start_timeline needs the name of a file, not {file_path!r}.")
    current().timeline.start(os.fspath(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """Stop recording. This rank's part is in the file when this returns."""
    current().timeline.stop()
