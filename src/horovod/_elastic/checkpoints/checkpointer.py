"""When a state's commit goes to disk.

[Note: Agreeing on a commit]
The ranks write their parts without communicating, so they must give one commit the same label. Each rank first does
the part of saving that can fail, and then joins a vote, which numbers the commit and decides whether it is written.
Only after the vote does a rank overwrite its last commit, and no signal interrupts that. So wherever an error or a
signal stops the job, the ranks hold the same commit, unless one is lost in the vote itself.
"""

from __future__ import annotations

import dataclasses
import datetime
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from horovod._checkpoint_catalog import Label, label_of
from horovod._core import CommitVote, elastic, engine_of, global_process_set, hash_tensor, progress, rank, session, size
from horovod._elastic.checkpoints.encoding import gpu_paths_in
from horovod._elastic.checkpoints.folder import Part
from horovod._elastic.checkpoints.random_state import capture_random_state, restore_random_state
from horovod._elastic.checkpoints.resuming import Resumer, RunInfo, Source
from horovod._elastic.checkpoints.signals import SaveRequests, StoppedBySignal
from horovod._elastic.checkpoints.writer import BackgroundWriter
from horovod._elastic.comparison import visibly_differ
from horovod._elastic.contents import Contents
from horovod._errors import ArgumentError, HorovodInternalError

_log = logging.getLogger(__name__)
_QUIET_SECONDS = 2.5  # A rank that has not begun to write this long after another is taken to be lost.
_RESERVING_COMMITS = 4  # An optimizer's state exists after a job's first few commits.


class _Vote(NamedTuple):
    """What a rank tells the others before a commit."""

    commits: int  # since the last sync
    is_ready: bool  # No gradients are waiting for a step.
    is_urgent: bool  # A signal has asked for a checkpoint, or the value for --keep-best has improved.
    is_due: bool  # The time of --checkpoint-every has passed.
    is_writing: bool


@dataclasses.dataclass
class _Commit:
    """This rank's last commit."""

    label: Label
    rank: int
    ranks: int
    step: int
    random: dict[str, Any]
    values: dict[str, float]  # the one for --keep-best
    lacks_a_rank: bool = False  # That rank waits in join().
    is_written: bool = False
    oldest_open: Label | None = None  # of the checkpoint that a slower rank may still have been writing


class Checkpointer:
    """Writes and resumes one state's checkpoints. See [Note: Agreeing on a commit]."""

    def __init__(self, contents: Contents, root: Path) -> None:
        self._contents, self._settings = contents, session.current().settings
        session.Session.has_checkpointer = True
        self._resumer = Resumer(contents, root)
        self._writer, self._requests = BackgroundWriter(), SaveRequests(self._write_last_commit)
        self._due_at = time.monotonic() + self._settings.checkpoint_seconds
        self._run_info: RunInfo | None = None  # It is set once the state has been synced.
        self._commits = self._steps_at_commit = 0
        self._last: _Commit | None = None
        self._latest_label: Label | None = None  # of the newest checkpoint that this job has written or resumed
        self._open_label: Label | None = None  # of the oldest checkpoint that another rank may still be writing
        self._is_committing, self._is_elastic = False, elastic.is_elastic()
        self._source: Source | None = None
        self._has_trained: Callable[[], bool] | None = None  # It is set while the state may be another command's.
        self._initial_value = self._read_best_value()
        self.has_resumed = False

    # The end of training.

    def run(self, train: Callable[[], Any]) -> Any:
        """However training ends, its last commit is on the disk before this returns."""
        with self._requests.listening():
            session.Session.running_checkpointers += 1
            try:
                result = train()
            except BaseException as error:
                try:
                    self._end(error)
                finally:  # A second signal can raise before the first call has shielded itself.
                    self._end(error)
                if isinstance(error, HorovodInternalError):
                    self._requests.exit_if_asked()  # The lost rank may only have got the same signal sooner.
                raise
            finally:
                session.Session.running_checkpointers -= 1
            self._end(None)
            self._finish()
            return result

    def _end(self, error: BaseException | None) -> None:
        with self._requests.postponing_handlers():
            self._writer.wait()
            if self._last is not None:
                self._write_at_end(self._last, error)
                self._latest_label = self._last.label
                self._forget_last_commit()
        is_success = error is None or (isinstance(error, SystemExit) and not error.code)
        if is_success and self._writer.error:
            raise RuntimeError(
                f"The last commit could not be written to {self._folder.path}: {self._writer.error}. Remove that "
                "cause, and run the job again to resume from the checkpoint before."
            ) from self._writer.error

    def _write_at_end(self, commit: _Commit, error: BaseException | None) -> None:
        if commit.lacks_a_rank or isinstance(error, StoppedBySignal | KeyboardInterrupt | HorovodInternalError):
            self._write_without_others(commit, _QUIET_SECONDS)
        elif error is not None:  # The others learn of this error, and begin to write, only when this rank has exited.
            self._write_without_others(commit, 0.0)
        elif not commit.is_written or self._writer.error:
            # Another rank may yet fail, so rank 0 covers for it if that adds nothing to its part.
            self._write(commit, covers_others=self._contents.ranks_in_commit() is None)
        self._writer.wait()
        if commit.lacks_a_rank and not self._writer.error and not self._folder.has_final(commit.label):
            _log.warning(
                "WARNING: the last commit is not in %s, because it needs the values of a rank that was waiting in "
                "hvd.join(). Call state.commit() after hvd.join().",
                self._folder.path,
            )
        elif commit.lacks_a_rank and error is None and not self._is_other_commands_result():
            self._folder.mark_finished(commit.label, commit.rank)  # Rank 0 may not know of this commit.

    def _write_without_others(self, commit: _Commit, quiet_seconds: float) -> None:
        """See [Note: Missing ranks]. It also waits for the others, since a scheduler may end all when one exits."""
        deadline = time.monotonic() + self._settings.grace_seconds

        def wait_for_all() -> None:
            self._writer.wait()
            self._folder.wait_for_others(commit.label, commit.ranks, quiet_seconds, deadline)

        if commit.is_written and not self._writer.error:
            wait_for_all()
            if self._folder.has_final(commit.label):
                return
        self._write(commit, covers_others=True)
        wait_for_all()
        can_stand_in = commit.rank != 0 and self._covered_ranks(commit) != [commit.rank]
        is_quiet = quiet_seconds > 0 and time.monotonic() < deadline
        if can_stand_in and is_quiet and not self._folder.has_first_part(commit.label):
            self._write(commit, covers_others=True, is_for_first_rank=True)

    def _finish(self) -> None:
        """The function has returned."""
        if self._source is not None and self._is_other_commands_result():
            checkpoint = self._source.checkpoint
            raise ArgumentError(
                f"This job finished without training, so its result would be that of `{checkpoint.record['command']}`, "
                f"which wrote {checkpoint.path}. For a new experiment, pass --start-afresh or another "
                "--checkpoint-dir. To use that result, name it with --resume-from."
            )
        if rank() != 0:
            return
        assert self._run_info is not None
        best = self._settings.best_value
        if self._latest_label is None:
            if self._source is None:
                _log.warning("WARNING: no checkpoint is in %s, because no state.commit() saved", self._folder.path)
            return
        self._folder.mark_finished(self._latest_label, 0)
        if best is not None and self._run_info.best_loss == math.inf:
            _log.warning("WARNING: --keep-best kept nothing, because no commit had a new number in state.%s", best.name)

    def _is_other_commands_result(self) -> bool:
        if self._has_trained is not None and self._has_trained():
            self._has_trained = None
        return self._has_trained is not None

    # Commits.

    def before_saving(self) -> None:
        """The state's copy of its last commit is about to be overwritten."""
        if not self._is_committing and self._last is not None:
            self._write_last_commit()
            self._latest_label = self._last.label
            self._forget_last_commit()
        self._writer.wait_for_copy()

    def commit(self, save: Callable[[Callable[[], None]], None], is_ready: bool) -> None:
        """A collective. If this rank `is_ready`, `save` makes the commit, and calls its argument to vote."""
        assert self._run_info is not None
        with self._requests.postponing_handlers():
            values, loss = self._score()
            is_asked = self._requests.is_pending
            is_urgent = is_asked or (rank() == 0 and loss < self._run_info.best_loss)
            own = _Vote(self._commits, is_ready, is_urgent, time.monotonic() >= self._due_at, self._writer.is_writing)
            if not is_ready:
                self._vote(own)
                return
            votes: list[_Vote] = []
            self._save(save, lambda: votes.extend(self._vote(own)))
            commit = self._note_commit(values)
            commit.lacks_a_rank = len(votes) < size()
            if _is_for_writing(votes) and not commit.lacks_a_rank:
                self._write(commit)
                self._run_info.best_loss = min(self._run_info.best_loss, loss)
                if is_asked:
                    self._requests.fulfil()
                    self._requests.exit_if_asked()
            elif self._commits <= _RESERVING_COMMITS:
                self._writer.reserve(self._part(commit, rank() == 0))

    def _vote(self, own: _Vote) -> list[_Vote]:
        self._requests.is_waiting_for_ranks = True
        try:
            votes = [_Vote(*vote) for vote in engine_of(global_process_set).run(CommitVote(tuple(own)))]
        finally:
            self._requests.is_waiting_for_ranks = False
        self._commits = max(vote.commits for vote in votes) + 1
        if len(votes) < size():
            self._open_label = 0, 0  # A rank in join() may yet write any earlier commit.
        elif not any(vote.is_writing for vote in votes):
            self._open_label = None
        if own.is_ready:
            self._last = None  # An error from here on leaves a mix of two commits.
        return votes

    def _save(self, save: Callable[[Callable[[], None]], None], before_overwriting: Callable[[], None]) -> None:
        self._is_committing = True
        try:
            save(before_overwriting)
        finally:
            self._is_committing = False

    def _score(self) -> tuple[dict[str, float], float]:
        """Return the value for --keep-best by its name, and its loss. The script's initial value is no result."""
        best, value = self._settings.best_value, self._read_best_value()
        if best is None or value is None or value == self._initial_value or best.loss_of(value) == math.inf:
            return {}, math.inf
        return {best.name: value}, best.loss_of(value)

    def _read_best_value(self) -> float | None:
        best = self._settings.best_value
        if best is None:
            return None
        try:
            value = getattr(self._contents.state, best.name)
            return None if value is None else float(value)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise ArgumentError(f"--keep-best needs state.{best.name} to be a number or None: {error}") from None

    def _note_commit(self, values: dict[str, float]) -> _Commit:
        assert self._run_info is not None
        self._run_info.step += progress.steps - self._steps_at_commit
        self._steps_at_commit, label = progress.steps, (self._run_info.sync, self._commits)
        self._last = _Commit(label, rank(), size(), self._run_info.step, capture_random_state(), values)
        return self._last

    # Writing.

    def _write_last_commit(self) -> None:
        if self._last is not None and not self._last.is_written:
            with self._requests.postponing_handlers():
                self._write(self._last)

    def _write(self, commit: _Commit, covers_others: bool = False, is_for_first_rank: bool = False) -> None:
        # A rank begins a checkpoint only when it has finished the one before, so no rank is more than one behind.
        commit.oldest_open = commit.oldest_open or self._open_label or commit.label
        self._open_label = commit.label
        part = Part(commit.label, 0 if is_for_first_rank else commit.rank, commit.rank, commit.oldest_open)
        receipt: dict[str, Any] = {"ranks": commit.ranks}
        if covers_others:
            has_all = self._contents.ranks_in_commit() is None
            receipt["covers"] = [commit.rank] if part.rank and has_all else self._covered_ranks(commit)
        if part.rank == 0:
            receipt["record"] = self._record(commit)

        def read() -> dict[str, Any]:
            contents = self._part(commit, part.rank == 0, covers_others)
            if is_for_first_rank:
                own = self._contents.names_kept_by_rank()
                shared = {name: value for name, value in contents["values"].items() if name not in own}
                contents = {"values": shared, "replica": contents["replica"]}
            placed = self._contents.names_that_keep_their_devices()
            others = {name: value for name, value in contents["values"].items() if name not in placed}
            return contents | {"on_gpu": list(gpu_paths_in(others))}

        commit.is_written, self._due_at = True, time.monotonic() + self._settings.checkpoint_seconds
        is_finite = self._resumer.has_finite_weights
        self._writer.start(self._folder, part, read, lambda copy: receipt | {"is_finite": is_finite(copy["values"])})

    def _part(self, commit: _Commit, is_first_rank: bool, with_copies: bool = False) -> dict[str, Any]:
        values = self._contents.part_of_commit(is_first_rank, with_copies)
        return {"values": values, "replica": self._contents.replica_of_commit(is_first_rank), "random": commit.random}

    def _covered_ranks(self, commit: _Commit) -> list[int]:
        """A fixed job needs each rank's PerRank values. An elastic one goes on without a lost rank's in any case."""
        if self._contents.names_kept_by_rank() and not self._is_elastic:
            return [commit.rank]
        ranks = self._contents.ranks_in_commit()
        return list(range(commit.ranks)) if ranks is None else sorted({commit.rank, *ranks})

    def _record(self, commit: _Commit) -> dict[str, Any]:
        assert self._run_info is not None
        now = datetime.datetime.now().astimezone().isoformat(timespec="seconds")
        record = self._run_info.record | {"time": now, "step": commit.step, "values": commit.values}
        if self._source is not None and self._is_other_commands_result():
            checkpoint = self._source.checkpoint
            record |= {"command": checkpoint.record["command"], "is_finished": checkpoint.is_finished}
        return record

    # Syncs.

    def sync(self, sync: Callable[[], None], save: Callable[[Callable[[], None]], None], must_resume: str = "") -> None:
        """A collective around each sync of the state. Before the first, it loads the newest checkpoint.

        `must_resume` is the error to raise if there is none.
        """
        self._writer.wait_for_copy()
        opened, source = self._resumer.open(self._run_info and dataclasses.replace(self._run_info))
        if must_resume and source is None:
            raise RuntimeError(must_resume)
        was_started, self.has_resumed = opened.has_started, source is not None
        own = self._resumer.load_own(source) if source else {}
        sync()
        if source is not None:
            if source.checkpoint.ranks != size():  # A reset callback may call restore().
                self._save(save, self._forget_last_commit)
            self._resumer.adapt(source, sync)
            self._contents.resume_replica(own.get("replica", {}))
        if not was_started:
            self._resumer.record_run()

        with self._requests.postponing_handlers():
            self._save(save, self._forget_last_commit)
            opened.has_started = True
            self._run_info, self._folder = opened, self._resumer.folder_for(opened)
            self._commits, self._steps_at_commit = 0, progress.steps
            commit = self._note_commit({})
            is_after_reset = was_started and self._is_elastic
            if not is_after_reset:  # Only then may the state be newer than the last checkpoint.
                self._forget_last_commit()
        if not was_started:
            self._writer.reserve(self._part(commit, rank() == 0))
            self._writer.wait()
        if source is not None:
            self._note_source(source)
        restore_random_state(own.get("random"))

    def _forget_last_commit(self) -> None:
        self._last = None

    def _note_source(self, source: Source) -> None:
        self._source, checkpoint = source, source.checkpoint
        if checkpoint.path.parent == self._folder.path:
            self._latest_label = label_of(checkpoint.path)
        if not source.is_other_commands:
            return
        steps, digests, values = progress.steps, self._hash_weights(), self._contents.values_but_weights()

        def has_trained() -> bool:
            if progress.steps != steps or self._hash_weights() != digests:
                return True
            # A loop that begins with its last epoch again commits once, with the next epoch's number.
            return (not digests or self._commits > 1) and visibly_differ(values, self._contents.values_but_weights())

        self._has_trained = has_trained

    def _hash_weights(self) -> list[int]:
        return [hash_tensor(weight.detach()) for weight in self._contents.weights().values()]


def _is_for_writing(votes: list[_Vote]) -> bool:
    """A checkpoint that is only due waits for the last one to be written, so that a slow disk holds no rank up."""
    if not all(vote.is_ready for vote in votes):
        return False
    is_due = any(vote.is_due for vote in votes) and not any(vote.is_writing for vote in votes)
    return is_due or any(vote.is_urgent for vote in votes)
