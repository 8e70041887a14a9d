"""The order in which a state is committed, synced and written to disk."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horovod._core import elastic, lifecycle, progress, session
from horovod._elastic.checkpoints import Checkpointer, transaction
from horovod._elastic.comparison import visibly_differ
from horovod._elastic.contents import Contents, StateDictContents, Values
from horovod._errors import ArgumentError, HostsUpdatedInterrupt

_log = logging.getLogger(__name__)


class Committer:
    """Each state has one. It calls the state's public methods, which a user may override, and its contents."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.checkpointer: Checkpointer | None = None
        self.is_running = False  # under `run`
        self.is_syncing = False
        self.commits, self.steps_at_commit = 0, progress.steps
        self._is_watching_hosts = False  # It is true only under `run`, which alone can handle HostsUpdatedInterrupt.
        self.has_synced = False
        self._state_dict_contents: StateDictContents | None = None

    def run(self, train: Callable[[], Any]) -> Any:
        """Call the training function of hvd.elastic.run."""
        folder = session.current().settings.checkpoint_dir
        if folder is not None and self.checkpointer is None:
            self.checkpointer = Checkpointer(self._contents_to_store(), Path(folder))
            self.contents.start_checkpoints()
        before = self.is_running, self._is_watching_hosts
        self.is_running, self._is_watching_hosts = True, elastic.is_elastic()
        try:
            return self.checkpointer.run(train) if self.checkpointer else train()
        finally:
            self.is_running, self._is_watching_hosts = before

    def _contents_to_store(self) -> Contents:
        kind = type(self.contents.state)
        if not _is_ours(kind.state_dict):
            self._state_dict_contents = StateDictContents(self.contents, elastic.is_elastic())
            return self._state_dict_contents
        if type(self.contents) is Contents or not _is_ours(kind.save):
            raise ArgumentError(
                f"{kind.__name__} has a save() of its own, so a checkpoint cannot know what it holds. Give it "
                "state_dict() and load_state_dict() too, or leave out --checkpoint-dir."
            )
        return self.contents

    def commit(self) -> None:
        self._prepare()
        is_ready = self.contents.is_between_steps()
        if self.checkpointer is not None and self.is_running:
            self.checkpointer.commit(self.save, is_ready)
        elif is_ready:
            self.save()
        if is_ready:
            self.commits += 1
            progress.note_commit()
        elif progress.steps != self.steps_at_commit or self.contents.has_unsaved_step():
            warnings.warn(
                "state.commit() saved nothing, because gradients are waiting for a step. Call it after "
                "optimizer.step(), or after optimizer.zero_grad() if they are not wanted.",
                stacklevel=3,
            )

    def check_host_updates(self) -> None:
        if self._is_watching_hosts and elastic.has_membership_changed(is_ready=self.contents.is_between_steps()):
            self.contents.prepare_reset()
            raise HostsUpdatedInterrupt

    def before_saving(self) -> None:
        """The state's copy of its last commit is about to be overwritten."""
        if self.checkpointer is not None:
            self.checkpointer.before_saving()

    def save(self, before_overwriting: Callable[[], None] = lambda: None) -> None:
        """If anything raises up to the end of `before_overwriting`, the last commit stands."""
        self.before_saving()
        exported = copy.deepcopy(self.contents.state.state_dict()) if self._state_dict_contents else {}
        with transaction():
            self.contents.state.save()
            before_overwriting()
        if self._state_dict_contents:
            self._state_dict_contents.committed = exported
        self.steps_at_commit, progress.missed_commits = progress.steps, 0
        self.contents.note_commit()

    def sync_and_save(self, must_resume: str = "") -> None:
        """`must_resume` is the error to raise unless a checkpoint provides the state."""
        if self.checkpointer is not None:
            self.checkpointer.sync(self._sync, self._save_after_sync, must_resume)
        elif must_resume:
            raise RuntimeError(must_resume)
        else:
            self._sync()
            self._save_after_sync()

    def _sync(self) -> None:
        is_fresh = not self.has_synced and not (self.checkpointer and self.checkpointer.has_resumed)
        is_founder = lifecycle.was_in_first_generation or not elastic.is_elastic()
        is_compared = is_fresh and is_founder and session.current().placement.rank != 0
        before = self.contents.values_to_compare() if is_compared else {}
        # A subclass may sync more after its base class has. If that part failed, a save by the base class would hold a
        # mix of two states, so the save is put off until all has been synced.
        self.is_syncing = True
        try:
            self.contents.state.sync()
        finally:
            self.is_syncing = False
        self.has_synced = True
        if before:
            _warn_of_replaced(before, self.contents.values_to_compare())

    def _save_after_sync(self, before_overwriting: Callable[[], None] = lambda: None) -> None:
        self._prepare()
        self.save(before_overwriting)

    def _prepare(self) -> None:
        if self._is_watching_hosts:
            elastic.confirm_results()
            self.contents.prepare_commit()


def _is_ours(method: Any) -> bool:
    return method.__module__.partition(".")[0] == "horovod"


def _warn_of_replaced(before: Values, after: Values) -> None:
    names = [f"state.{name}" for name in before if visibly_differ(before[name], after[name])]
    if names:
        _log.warning(
            "WARNING: rank %d started with its own %s, and the sync has replaced that with rank 0's. To keep a value "
            "apart, as for a place in the data or a random generator, wrap it in hvd.elastic.PerRank().",
            *(session.current().placement.rank, " and ".join(names)),
        )
