"""Writing a file so that a kill, or the loss of power, leaves it whole or absent."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from horovod._checkpoint_catalog import WRITING


class OpenFolder:
    """A folder that is reached through its descriptor, so that writing goes on if another rank renames it."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def __enter__(self) -> OpenFolder:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    @contextlib.contextmanager
    def create(self, name: str, writer: int = 0, overwrites: bool = True) -> Iterator[BinaryIO]:
        """The file gets its name once all of it is on the disk. Only its owner can write it, whatever the umask."""
        temporary = f"{name}.{writer}{WRITING}"
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644, dir_fd=self._descriptor)
        try:
            with open(descriptor, "wb") as file:
                fcntl.lockf(descriptor, fcntl.LOCK_EX)  # for is_being_written()
                yield file
                file.flush()
                os.fsync(descriptor)
            if overwrites:
                self._rename(temporary, name)
            else:
                self._add_name(temporary, name)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary, dir_fd=self._descriptor)

    def _rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def _add_name(self, old: str, new: str) -> None:
        """It raises FileExistsError if the new name is taken, also when two ranks want it at the same moment."""
        try:
            os.link(old, new, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
        except OSError:  # The name is taken, or the file system has no hard links.
            if os.access(new, os.F_OK, dir_fd=self._descriptor):
                raise FileExistsError(new) from None
            self._rename(old, new)

    def write_json(self, name: str, value: Any, writer: int = 0, overwrites: bool = True) -> None:
        with self.create(name, writer, overwrites) as file:
            file.write(json.dumps(value, indent=1).encode())
        self.flush_names()

    def flush_names(self) -> None:
        os.fsync(self._descriptor)


def is_being_written(temporary: Path) -> bool:
    """Whether another process is still writing this file. One that has been killed leaves it without a lock."""
    try:
        with open(temporary, "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # It is locked, or has just been given its name.
        return True
    return False
