"""When a state's commit goes to disk, and resuming from it.

[Note: Agreeing on a commit]
The ranks write their parts without communicating, so they must give one commit the same label. Each commit therefore
begins with a vote, which numbers it and decides whether it is written. No rank saves a commit before all have reached
it, so wherever an error or a signal stops the job, the ranks nearly always hold the same one. If they do not, neither
label gets all its parts, and the checkpoint before stands.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from horovod._checkpoints.encoding import decode
from horovod._checkpoints.folder import CheckpointFolder, FolderLock, Label, read_part
from horovod._checkpoints.random_state import capture_random_state, restore_random_state
from horovod._checkpoints.signals import SaveRequests
from horovod._checkpoints.writer import BackgroundWriter
from horovod._core import CommitVote, engine_of, global_process_set, objects, rank, session, size
from horovod._errors import ArgumentError

_log = logging.getLogger(__name__)
_lock_of = functools.cache(FolderLock)
_state_numbers = itertools.count(1)


class Checkpointed(Protocol):
    """What a checkpoint needs of a state. A part maps the state's names to one rank's values."""

    def _part_of_commit(self, is_first_rank: bool) -> dict[str, Any]: ...

    def _resume_shared(self, parts: list[dict[str, Any]]) -> None: ...

    def _resume_own(self, part: dict[str, Any]) -> None: ...

    def _names_kept_by_rank(self) -> list[str]: ...


def checkpointer_for(state: Checkpointed) -> Checkpointer | None:
    """A new checkpointer if the job keeps checkpoints. A script's second and later states get folders of their own."""
    settings = session.current().settings
    if settings.checkpoint_dir is None:
        return None
    root, number = Path(settings.checkpoint_dir).absolute(), next(_state_numbers)
    return Checkpointer(state, root, root if number == 1 else root / f"state-{number}", settings.checkpoint_seconds)


class Checkpointer:
    """Writes and resumes one state's checkpoints. See [Note: Agreeing on a commit]."""

    def __init__(self, state: Checkpointed, root: Path, path: Path, seconds: float) -> None:
        self._state, self._root, self._folder, self._seconds = state, root, CheckpointFolder(path), seconds
        self._writer, self._requests = BackgroundWriter(), SaveRequests(self._write_last_commit)
        self._due_at = time.monotonic() + seconds
        self._has_started = False  # The state has been synced once, so it is no older than the folder's.
        self._sync = self._commits = 0
        self._unwritten: tuple[Label, int, int] | None = None  # the last commit's label, rank and number of ranks
        self._random: dict[str, Any] = {}
        self.has_resumed = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """However training ends, its last commit is on the disk before this returns."""
        with self._requests.listening():
            try:
                yield
            finally:
                self._requests.is_deferred = True
                self._write_last_commit()
                self._writer.wait()
                self._requests.is_deferred = False

    # Commits.

    def before_saving(self) -> None:
        """The state's copy of its last commit is about to be overwritten."""
        self._unwritten = None
        self._writer.wait_for_copy()

    def commit(self, save: Callable[[], None], is_ready: bool) -> None:
        """A collective. `save` makes the commit, and is called only if this rank `is_ready` for one."""
        own = (
            self._commits,
            is_ready,
            self._requests.is_pending,
            time.monotonic() >= self._due_at,
            self._writer.is_busy(),
        )
        votes = engine_of(global_process_set).run(CommitVote(own))
        counts, are_ready, are_urgent, are_due, are_busy = zip(*votes, strict=True)
        self._commits = max(counts) + 1
        if not is_ready:
            return
        is_whole = len(votes) == size() and all(are_ready)  # A rank in join() has no part to write.
        self._requests.is_deferred = True
        try:
            save()
            self._note_commit()
            if is_whole and (any(are_urgent) or (any(are_due) and not any(are_busy))):
                self._write_last_commit()
                if own[2]:
                    self._requests.fulfil()
                    self._requests.exit_if_asked()
        finally:
            self._requests.is_deferred = False

    def _note_commit(self) -> None:
        self._random = capture_random_state()
        self._unwritten = (self._sync, self._commits), rank(), size()

    def _write_last_commit(self) -> None:
        if self._unwritten is not None:
            (label, own_rank, ranks), self._unwritten, random = self._unwritten, None, self._random
            self._due_at = time.monotonic() + self._seconds
            self._writer.start(
                lambda: {"values": self._state._part_of_commit(own_rank == 0), "random": random},
                functools.partial(self._folder.write, label, own_rank, ranks),
                str(self._folder.path),
            )

    # Syncs.

    def sync(self, sync_and_save: Callable[[], None]) -> None:
        """A collective around each sync of the state. Before the first, it loads the newest checkpoint."""
        self._writer.wait_for_copy()
        token, self._sync, found, was_started = self._on_every_rank(self._open if rank() == 0 else lambda: None)[0]
        self._commits, self.has_resumed = 0, found is not None
        random = self._on_every_rank(lambda: self._load_own_part(token, found), is_shared=False)[0]
        sync_and_save()
        self._has_started = True
        if was_started:  # After a reset, the state may be newer than the last checkpoint.
            self._note_commit()
        elif random is not None:
            restore_random_state(random)

    def _open(self) -> tuple[bytes, int, tuple[Path, int] | None, bool]:
        token = _lock_of(self._root).claim()
        found = None if self._has_started else self._folder.newest()
        if found is not None:
            checkpoint, ranks = found
            parts = [decode(read_part(checkpoint, each)["values"]) for each in range(ranks)]
            with _refusing_other_states(checkpoint):
                self._state._resume_shared(parts)
            _log.warning("resuming from %s", checkpoint)
            if ranks != size() and (names := self._state._names_kept_by_rank()):
                _log.warning(
                    "WARNING: the checkpoint is of %d ranks and the job has %d, so only the first %d keep their own %s",
                    *(ranks, size(), min(ranks, size()), " and ".join(names)),
                )
        return token, max(self._sync + 1, self._folder.next_sync()), found, self._has_started

    def _load_own_part(self, token: bytes, found: tuple[Path, int] | None) -> dict[str, Any] | None:
        """Load what belongs to this rank alone, and return its random state if the job's size is the same."""
        _lock_of(self._root).share(token)
        if found is None or rank() >= found[1]:
            return None
        part = decode(read_part(found[0], rank()))
        with _refusing_other_states(found[0]):
            self._state._resume_own(part["values"])
        return part["random"] if found[1] == size() else None

    def _on_every_rank(self, act: Callable[[], Any], is_shared: bool = True) -> list[Any]:
        """Return all ranks' results, or just this rank's. If any rank fails, all raise."""
        result = fault = None
        try:
            result = act()
        except ArgumentError as error:
            fault = str(error)
        except OSError as error:
            fault = f"Checkpoints cannot be kept in {self._root}: {error}. Choose another --checkpoint-dir."
        answers = objects.allgather_object((result if is_shared else None, fault), "checkpoint", global_process_set)
        for _, fault in answers:
            if fault is not None:
                raise ArgumentError(fault)
        return [each for each, _ in answers] if is_shared else [result]


@contextlib.contextmanager
def _refusing_other_states(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise ArgumentError(
            f"{checkpoint} does not fit this script's state, and was left as it is. Give this job another "
            f"--checkpoint-dir, or undo the change to the script. {error}"
        ) from error
