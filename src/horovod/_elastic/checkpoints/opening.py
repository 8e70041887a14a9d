"""Taking a folder for this job, and recording its run. An elastic state and a framework's trainer both begin so."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horovod import _checkpoint_catalog as catalog
from horovod._core import global_process_set, objects, session
from horovod._elastic.checkpoints import identity, runs
from horovod._elastic.checkpoints.lock import FolderLock, probe
from horovod._errors import ArgumentError

_lock_of = functools.cache(FolderLock)
_roots_in_use: set[Path] = set()
_marks_before_this_job: dict[Path, dict[str, identity.Marks]] = {}
_marks_in_this_job: dict[Path, dict[str, identity.Marks]] = {}


class RunOpener:
    """The steps that do not depend on what a checkpoint holds. See [Note: Runs] and [Note: Telling states apart]."""

    _how_to_name = "Give each state a name before hvd.elastic.run, as in `state.checkpoint_name = f'fold-{fold}'`."

    def __init__(self, root: Path, given_name: Any, marks: identity.Marks | None) -> None:
        self._root, self._settings = root, session.current().settings
        self._is_first_state = root not in _roots_in_use
        _roots_in_use.add(root)
        self._name, self._marks = identity.name_for(given_name), marks
        self._is_probed = False
        self._run: runs.RunFile | None = None  # Rank 0 has chosen it, and has not written its file yet.

    def _claim_folder(self) -> bytes:
        return _lock_of(self._root).claim()

    def _join_folder(self, token: bytes) -> None:
        _lock_of(self._root).share(token)
        if not self._is_probed and session.current().placement.local_rank == 0:
            probe(self._root)
        self._is_probed = True

    def _is_new_start(self, run: runs.RunFile) -> bool:
        present = runs.RunFile.read(catalog.folder_of_state(self._root, self._name))
        return run.id != present.id and not run.resume_from

    def record_run(self) -> None:
        """A collective once the job has been accepted, so that one which is refused leaves the folder in its run."""

        def record() -> None:
            run, self._run = self._run, None
            if run is None:
                return
            if self._is_first_state and self._is_new_start(run):
                runs.extend_to_other_states(self._root, run)
            run.marks = self._marks_to_record(run)
            run.write(catalog.folder_of_state(self._root, self._name))

        self.on_every_rank(record)

    def _marks_to_record(self, run: runs.RunFile) -> identity.Marks | None:
        """A mark that has changed for an earlier state, such as a process id, must not tell a later one apart."""
        if self._marks is None or run.marks:
            return self._marks and run.marks
        before, present = _marks_before_this_job[self._root], _marks_in_this_job[self._root]
        pairs = [(before[name], present[name]) for name in before.keys() & present.keys()]
        return {
            key: mark for key, mark in self._marks.items() if all(old.get(key) == new.get(key) for old, new in pairs)
        }

    def _check_marks(self, is_new_start: bool, is_chosen: bool) -> None:
        if self._root not in _marks_before_this_job:
            folders = {} if is_new_start or is_chosen else catalog.state_folders(self._root)
            recorded = {name: runs.RunFile.read(path).marks for name, path in folders.items()}
            _marks_before_this_job[self._root] = {name: marks for name, marks in recorded.items() if marks}
        present = _marks_in_this_job.setdefault(self._root, {})
        if self._marks is not None:
            present[self._name] = self._marks
            identity.refuse_mistaken_states(self._root, _marks_before_this_job[self._root], present, self._how_to_name)

    def on_every_rank(self, act: Callable[[], Any]) -> list[Any]:
        """Return all ranks' results. If any rank fails, all raise."""
        result = fault = None
        try:
            result = act()
        except ArgumentError as error:
            fault = str(error)
        except OSError as error:
            fault = f"Checkpoints cannot be kept in {self._root}: {error}. Choose another --checkpoint-dir."
        answers = objects.allgather_object((result, fault), "checkpoint", global_process_set)
        for _, fault in answers:
            if fault is not None:
                raise ArgumentError(fault)
        return [result for result, _ in answers]
