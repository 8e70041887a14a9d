"""Making sure, at the start, that a job has its folder to itself and can write there."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import tempfile
import time
from pathlib import Path

from horovod._elastic.checkpoints.files import OpenFolder
from horovod._errors import ArgumentError

_LOCK_SECONDS = 5  # for the workers of a job that has just been killed to be gone


class FolderLock:
    """Every worker of a job holds a shared POSIX lock, which a forked loader process does not inherit."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        self._token: bytes | None = None

    def claim(self) -> bytes:
        """On rank 0, make sure that no other job uses the folder. Returns the token that the others must find."""
        if self._token is None:
            self._lock_alone()
            self._token = secrets.token_hex(16).encode()
            os.pwrite(self._descriptor, self._token, 0)
            os.fsync(self._descriptor)
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH)
        return self._token

    def _lock_alone(self) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
            if time.monotonic() > deadline:
                raise ArgumentError(f"Another running job uses {self._folder}. Give each job its own --checkpoint-dir.")
            time.sleep(0.1)

    def share(self, token: bytes) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if os.pread(self._descriptor, len(token), 0) != token:
            raise ArgumentError(
                f"{self._folder} is not the folder that rank 0 sees. Put --checkpoint-dir on a file system that all "
                "hosts share."
            )
        self._token = token


def probe(folder: Path) -> None:
    """Do what writing a checkpoint does, on a small scale. It raises OSError if the file system cannot."""
    with tempfile.TemporaryDirectory(prefix="probe-", dir=folder) as scratch:
        first = Path(scratch, "first")
        first.mkdir()
        with OpenFolder(first) as opened:
            opened.write_json("file", "probe")
        first.rename(first.with_name("second"))
