"""Turning the files that a framework writes into a checkpoint that is whole or absent.

[Note: A framework's files]
The framework writes into the folder `.roundel-staging`. One rank then adds `rank-0.pt`, with what the framework's
format lacks, flushes every file, and lists them all with their hashes in the receipt. One rename makes that a
checkpoint. The list is the proof of which files Roundel may prune. Survivors cannot agree on a writer, so they take
turns at a lock, and one that finds the work done leaves.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from horovod import _checkpoint_catalog as catalog
from horovod._elastic.checkpoints import OpenFolder, encode, keep_trusted

PART_VERSION = 1


def staging_in(folder: Path) -> Path:
    return folder / ".roundel-staging"


@contextlib.contextmanager
def turn_to_write(folder: Path) -> Iterator[Path]:
    """Wait for any other writer, and give an empty folder. What is left in it afterwards is removed."""
    with open(folder / "writer-lock", "ab") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        staging = staging_in(folder)
        shutil.rmtree(staging, ignore_errors=True)  # A writer was killed.
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def seal(staging: Path, part: dict[str, Any], receipt: dict[str, Any]) -> None:
    files = {}
    for path in sorted(staging.rglob("*")):
        _flush(path)
        if path.is_file():
            files[str(path.relative_to(staging))] = catalog.hash_of_file(path)
    with OpenFolder(staging) as folder:
        with folder.create("rank-0.pt") as file:
            torch.save(encode({"version": PART_VERSION, **part}), file)
        digest = catalog.hash_of_file(staging / "rank-0.pt")
        folder.write_json(
            "rank-0.json", {"version": catalog.FRAMEWORK_VERSION, "xxh3_64": digest, "files": files, **receipt}
        )


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        keep_trusted(descriptor)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
