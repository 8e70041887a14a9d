"""A folder of checkpoints: its lock, and writing, finding and removing checkpoints in it.

[Note: Whole or absent]
Each rank writes one file into `checkpoint-<sync>-<commit>.partial`, flushes it to the disk, and then adds a receipt
with its hash. The rank that sees all the receipts drops `.partial` from the name. No rank waits for another, so a
checkpoint can be finished while training goes on, or while the job is being torn down.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash

from horovod._errors import ArgumentError

VERSION = 1
Label = tuple[int, int]  # the number of the sync, over all runs of the job, and of the commit since that sync

_log = logging.getLogger(__name__)
_NAME = re.compile(r"checkpoint-(\d+)-(\d+)(\.partial)?")
_KEPT = 2
_LOCK_SECONDS = 5  # for the workers of a job that has just been killed to be gone
_CHUNK_BYTES = 2**22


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


class _HashingFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.flush = file, xxhash.xxh3_64(), file.flush
        self.error: OSError | None = None  # torch.save() replaces it with one that does not name the cause

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), _CHUNK_BYTES):  # in chunks, so that training can take the GIL
                self.hash.update(chunk := view[start : start + _CHUNK_BYTES])
                self._file.write(chunk)
        except OSError as error:
            self.error = self.error or error
            raise
        return len(view)


class CheckpointFolder:
    """See [Note: Whole or absent]."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _listed(self) -> list[tuple[Label, Path]]:
        """All checkpoints, finished or not, oldest first."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.path) if self.path.exists() else ()))
        return sorted(((int(match[1]), int(match[2])), self.path / match[0]) for match in matches)

    def next_sync(self) -> int:
        return 1 + max((label[0] for label, _ in self._listed()), default=0)

    def write(self, label: Label, rank: int, ranks: int, part: dict[str, Any]) -> None:
        """Write one rank's part. After an error, the part takes no space."""
        for older, path in self._listed() if rank == 0 else ():
            # Within one sync, no rank begins a checkpoint before all have left the last.
            if path.suffix and older < label and not self._finish(path):
                shutil.rmtree(path, ignore_errors=True)
        folder = self.path / f"checkpoint-{label[0]:04}-{label[1]:08}.partial"
        folder.mkdir(parents=True, exist_ok=True)
        data, receipt = folder / f"rank-{rank}.pt", folder / f"rank-{rank}.json"
        try:
            with _durably(data) as file:
                _save({"version": VERSION, **part}, hashing := _HashingFile(file))
            with _durably(receipt) as file:
                file.write(
                    json.dumps({"version": VERSION, "ranks": ranks, "xxh3_64": hashing.hash.hexdigest()}).encode()
                )
        except BaseException:
            data.unlink(missing_ok=True)
            raise
        if self._finish(folder):
            self._prune()

    def _finish(self, partial: Path) -> bool:
        """Give a checkpoint its final name if all its receipts are there, and say whether this call did that."""
        try:
            ranks = json.loads((partial / "rank-0.json").read_bytes())["ranks"]
            if len(list(partial.glob("rank-*.json"))) < ranks:
                return False
            _flush_names(partial)
            partial.rename(partial.with_suffix(""))
        except FileNotFoundError:  # Rank 0 has not finished, or another rank has renamed it.
            return False
        _flush_names(self.path)
        return True

    def _prune(self) -> None:
        for path in [path for _, path in self._listed() if not path.suffix][:-_KEPT]:
            with contextlib.suppress(FileNotFoundError):  # It is renamed first, so that a kill leaves it absent.
                path.rename(doomed := self.path / "removing")
                shutil.rmtree(doomed, ignore_errors=True)

    def newest(self) -> tuple[Path, int] | None:
        """The newest checkpoint that is intact, and its number of ranks. It raises if there are only damaged ones."""
        shutil.rmtree(self.path / "removing", ignore_errors=True)
        for _, path in self._listed():
            if path.suffix:
                self._finish(path)
        finished = [path for _, path in self._listed() if not path.suffix]
        for path in reversed(finished):
            try:
                return path, _verify(path)
            except (OSError, _Damaged) as error:
                _log.warning("WARNING: the checkpoint %s is damaged, and is passed over: %s", path, error)
        if finished:
            raise ArgumentError(f"Every checkpoint in {self.path} is damaged. Move the folder away to start afresh.")
        return None


def read_part(checkpoint: Path, rank: int) -> dict[str, Any]:
    return torch.load(checkpoint / f"rank-{rank}.pt", weights_only=True)


class _Damaged(Exception):
    pass


def _verify(checkpoint: Path) -> int:
    ranks = _read_receipt(checkpoint, 0)[0]
    for rank in range(ranks):
        digest = xxhash.xxh3_64()
        with open(checkpoint / f"rank-{rank}.pt", "rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
        if (ranks, digest.hexdigest()) != _read_receipt(checkpoint, rank):
            raise _Damaged(f"rank-{rank}.pt does not match rank-{rank}.json")
    return ranks


def _read_receipt(checkpoint: Path, rank: int) -> tuple[int, str]:
    try:
        receipt = json.loads((checkpoint / f"rank-{rank}.json").read_bytes())
        if receipt["version"] <= VERSION:
            return max(1, receipt["ranks"]), receipt["xxh3_64"]
    except (ValueError, TypeError, KeyError):
        raise _Damaged(f"rank-{rank}.json cannot be read") from None
    raise ArgumentError(f"{checkpoint} has format {receipt['version']}, from a later Roundel. Upgrade to resume it.")


def _save(part: dict[str, Any], file: _HashingFile) -> None:
    try:
        torch.save(part, file)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise file.error or error from None


@contextlib.contextmanager
def _durably(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only once all of it is on the disk."""
    temporary = path.with_name(f"{path.name}.writing")
    try:
        with open(temporary, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def _flush_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
