"""One state's folder: writing checkpoints into it, and removing old ones.

[Note: Whole or absent]
Each rank writes one file into `checkpoint-<sync>-<commit>.partial`, flushes it to the disk, and then adds a receipt
with its hash. The rank that sees enough receipts drops `.partial` from the name. No rank waits for another, so a
checkpoint can be finished while training goes on, or while the job is being torn down.

[Note: Missing ranks]
A receipt lists the ranks that its part covers, and usually that is only its own. When a job ends with a rank lost, the
others cover for it where they can. Rank 0's part covers all ranks unless the state is sharded or has PerRank values. A
partner's part covers the shards of which it has a copy. If rank 0 itself is lost, another rank writes rank 0's part.
A rank that was only late still adds its part to the checkpoint.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from horovod import _checkpoint_catalog as catalog
from horovod._checkpoint_catalog import FINISHED, PARTIAL, REMOVING, VERSION, WRITING, Checkpoint, Label
from horovod._control.health import report_checkpoint
from horovod._elastic.checkpoints.files import OpenFolder, is_being_written
from horovod._settings import BestValue

_POLL_SECONDS = 0.02


class Part(NamedTuple):
    """Says which file of which checkpoint a rank writes."""

    label: Label
    rank: int
    writer: int  # the rank that writes it, which differs only for the part of a lost rank 0
    oldest_open: Label  # No rank is still writing a checkpoint from before this one.


class _HashingFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.flush = file, xxhash.xxh3_64(), file.flush
        self.error: OSError | None = None  # torch.save() replaces it with one that does not name the cause

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), catalog.CHUNK_BYTES):  # in chunks, so that training can take the GIL
                chunk = view[start : start + catalog.CHUNK_BYTES]
                self.hash.update(chunk)
                self._file.write(chunk)
        except OSError as error:
            self.error = self.error or error
            raise
        return len(view)

    def save(self, contents: dict[str, Any]) -> None:
        try:
            torch.save(contents, self)  # type: ignore[arg-type]
        except RuntimeError as error:
            raise self.error or error from None


class CheckpointFolder:
    """See [Note: Whole or absent]. It removes only its own run's checkpoints, and only files that Roundel wrote."""

    def __init__(self, path: Path, run_id: str, kept: int, best: BestValue | None) -> None:
        self.path, self._run_id, self._kept, self._best = path, run_id, kept, best

    def write(self, part: Part, prepare: Callable[[], tuple[dict[str, Any], dict[str, Any]]]) -> None:
        """`prepare` gives the contents and the receipt. It runs once the file exists, so others see the work begin."""
        if part.writer == 0:
            self._remove_abandoned(before=part.oldest_open)
        is_own, data = part.rank == part.writer, f"rank-{part.rank}.pt"
        with self._open(part.label) as folder:
            try:
                with folder.create(data, part.writer, overwrites=is_own) as file:
                    contents, receipt = prepare()
                    hashing = _HashingFile(file)
                    hashing.save({"version": VERSION, **contents})
                receipt |= {"version": VERSION, "run": self._run_id, "writer": part.writer}
                receipt["xxh3_64"] = hashing.hash.hexdigest()
                folder.write_json(f"rank-{part.rank}.json", receipt, part.writer, overwrites=is_own)
            except FileExistsError:  # Rank 0 was not lost after all.
                return
        if self.finish(self._path_of(part.label, PARTIAL)) or self._path_of(part.label).exists():
            self._prune()

    def _path_of(self, label: Label, suffix: str = "") -> Path:
        return self.path / (catalog.name_of(label) + suffix)

    def _open(self, label: Label) -> OpenFolder:
        while True:
            for suffix in "", PARTIAL:
                with contextlib.suppress(FileNotFoundError):
                    return OpenFolder(self._path_of(label, suffix))
            self._path_of(label, PARTIAL).mkdir(parents=True, exist_ok=True)

    def finish(self, partial: Path) -> bool:
        """Give a checkpoint its final name if it has enough parts, and say whether this call did that."""
        final = partial.with_suffix("")
        try:
            if final.exists():  # This rank made the folder again, just as another had renamed it.
                for name in sorted(catalog.own_files_in(partial), reverse=True):  # A part goes before its receipt.
                    if not name.endswith(WRITING):
                        (partial / name).rename(final / name)
                with contextlib.suppress(OSError):
                    partial.rmdir()
                return False
            if not Checkpoint.read(partial).is_sufficient:
                return False
            partial.rename(final)
        except FileNotFoundError:  # Another rank has renamed it.
            return False
        with OpenFolder(self.path) as folder:
            folder.flush_names()
        report_checkpoint(final)
        return True

    def adopt(self, whole: Path, label: Label) -> Path:
        """Make a checkpoint of a folder that one rank has filled and flushed. Return its new path."""
        final = whole.rename(self._path_of(label))
        with OpenFolder(self.path) as folder:
            folder.flush_names()
        report_checkpoint(final)
        self._remove_abandoned(before=label)
        self._prune()
        return final

    def mark_finished(self, label: Label, rank: int) -> None:
        for suffix in PARTIAL, "":
            with contextlib.suppress(FileNotFoundError), OpenFolder(self._path_of(label, suffix)) as folder:
                folder.write_json(FINISHED, True, rank)
                return

    def has_final(self, label: Label) -> bool:
        return self._path_of(label).exists()

    def has_first_part(self, label: Label) -> bool:
        return any(path.name == "rank-0.json" for path in self._files_of(label))

    def _files_of(self, label: Label) -> list[Path]:
        folders = [self._path_of(label, suffix) for suffix in (PARTIAL, "")]
        return [folder / name for folder in folders for name in catalog.own_files_in(folder)]

    def _has_a_writer(self) -> bool:
        """A slow rank may still be busy with an earlier checkpoint, so all of them count."""
        files = [path / name for _, path in catalog.labelled_paths(self.path) for name in catalog.own_files_in(path)]
        return any(is_being_written(file) for file in files if file.suffix == WRITING)

    def wait_for_others(self, label: Label, ranks: int, quiet_seconds: float, deadline: float) -> None:
        """Wait until all ranks have written, or none has been writing for `quiet_seconds`."""
        last_active = time.monotonic()
        while time.monotonic() < deadline:
            receipts = {path.name for path in self._files_of(label) if path.suffix == ".json"}
            if self._has_a_writer():
                last_active = time.monotonic()
            elif self.has_final(label) and len(receipts) >= ranks:
                return
            if time.monotonic() - last_active > max(quiet_seconds, 5 * _POLL_SECONDS):
                return
            time.sleep(_POLL_SECONDS)

    # Removal.

    def _remove_abandoned(self, before: Label) -> None:
        for label, path in catalog.labelled_paths(self.path):
            if path.suffix == REMOVING or (path.suffix == PARTIAL and label < before and not self.finish(path)):
                _remove_own_files(path)

    def _prune(self) -> None:
        own = [found for found in catalog.checkpoints_in(self.path) if found.receipts and found.run_id == self._run_id]
        complete = [checkpoint for checkpoint in own if not checkpoint.missing_ranks]
        finite = [checkpoint for checkpoint in own if checkpoint.is_finite]
        may_be_finite = [checkpoint for checkpoint in own if checkpoint.is_finite is None]  # These have format 1.
        kept = [*own[-self._kept :], *complete[-self._kept :], *(finite[-1:] or may_be_finite)]
        best = best_of(finite, self._best) if self._best else None
        for checkpoint in own:
            if checkpoint not in kept and checkpoint is not best and not checkpoint.path.is_symlink():
                _remove(checkpoint.path)


def best_of(checkpoints: list[Checkpoint], best: BestValue) -> Checkpoint | None:
    """Among equals it is the oldest, since a metric stays in the state while training goes on."""
    scored = [checkpoint for checkpoint in checkpoints if best.name in checkpoint.record.get("values", {})]
    return min(scored, key=lambda checkpoint: best.loss_of(checkpoint.record["values"][best.name]), default=None)


def _remove(checkpoint: Path) -> None:
    """It is renamed first, so that a kill leaves it absent. One that also has a user's files keeps its name."""
    with contextlib.suppress(OSError):
        listed = {Path(name).parts[0] for name in Checkpoint.read(checkpoint).framework_files}
        if all(name in listed or catalog.OWN_FILE.fullmatch(name) for name in catalog.names_in(checkpoint)):
            checkpoint = checkpoint.rename(checkpoint.with_suffix(REMOVING))
        _remove_own_files(checkpoint)


def _remove_own_files(folder: Path) -> None:
    """What cannot be removed yet, as a file that is open on NFS, is tried again at the next checkpoint."""
    if folder.is_symlink():
        return
    for name in Checkpoint.read(folder).framework_files:
        with contextlib.suppress(OSError):
            (folder / name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()
    # A part goes before its receipt, which is the proof that Roundel wrote it.
    for name in sorted(catalog.own_files_in(folder), reverse=True):
        with contextlib.suppress(OSError):
            os.unlink(folder / name)
    with contextlib.suppress(OSError):
        folder.rmdir()
