"""Starting a state from its folder: choosing a checkpoint, loading it, and checking that the job is the same."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from horovod import _checkpoint_catalog as catalog
from horovod._checkpoint_catalog import Checkpoint
from horovod._control import name_ranks
from horovod._core import elastic, rank, size
from horovod._elastic.checkpoints import identity, runs
from horovod._elastic.checkpoints.encoding import StoredPart, UntrustedFileError
from horovod._elastic.checkpoints.folder import CheckpointFolder, best_of
from horovod._elastic.checkpoints.magnitudes import largest_magnitude
from horovod._elastic.checkpoints.opening import RunOpener
from horovod._elastic.checkpoints.settings import SettingsComparison, record_of
from horovod._elastic.contents import Contents
from horovod._errors import ArgumentError

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class RunInfo:
    """What rank 0 knows of the run. It goes to all ranks at each sync, since any of them may be the next rank 0."""

    name: str  # of the state
    run_id: str
    record: dict[str, Any]  # what every checkpoint of this job records
    has_started: bool = False  # The state has been synced once, so it is no older than the folder's.
    sync: int = 0
    step: int = 0
    best_loss: float = math.inf


@dataclasses.dataclass
class Source:
    """The checkpoint that a job resumes."""

    checkpoint: Checkpoint
    has_changed_settings: bool
    is_other_commands: bool  # Another command wrote it, and the user has not named it.
    first_replica: dict[str, Any]  # Rank 0's replica, if a rank must take that because the checkpoint lacks its own.


class Resumer(RunOpener):
    """It is made before anything is loaded, so it sees the state as the script has set it up."""

    def __init__(self, contents: Contents, root: Path) -> None:
        self._contents = contents
        self._groups = contents.settings_groups()
        self._record: dict[str, Any] = {
            "command": identity.own_command(),
            "script": identity.hash_of_script(),
            "settings": record_of(self._groups),
            "settings_ranks": size(),
        }
        is_numbered = contents.state.checkpoint_name is None
        marks = identity.marks_of_caller(record_of(self._groups)) if is_numbered else None
        super().__init__(root, contents.state.checkpoint_name, marks)
        # Some models begin with -inf in a parameter, as a mask.
        self._infinite_at_first = {
            name for name, weight in contents.weights().items() if not largest_magnitude(weight) < math.inf
        }
        self._comparison: SettingsComparison | None = None

    def has_finite_weights(self, values: Mapping[str, Any]) -> bool:
        for name, weight in self._contents.weights(values).items():
            largest = largest_magnitude(weight)
            if math.isnan(largest) or (largest == math.inf and name not in self._infinite_at_first):
                return False
        return True

    def folder_for(self, run_info: RunInfo) -> CheckpointFolder:
        path, settings = catalog.folder_of_state(self._root, run_info.name), self._settings
        return CheckpointFolder(path, run_info.run_id, settings.kept_checkpoints, settings.best_value)

    def open(self, known: RunInfo | None) -> tuple[RunInfo, Source | None]:
        """A collective before each sync. Unless rank 0 has `known` the run already, it loads the shared state."""
        token, run_info, source = self.on_every_rank(lambda: self._open(known) if rank() == 0 else None)[0]
        self.on_every_rank(lambda: self._join_folder(token))
        return run_info, source

    def _open(self, known: RunInfo | None) -> tuple[bytes, RunInfo, Source | None]:
        token = self._claim_folder()
        run_info, source = (known, None) if known else self._start()
        run_info.sync = max(run_info.sync + 1, catalog.next_sync(catalog.folder_of_state(self._root, run_info.name)))
        return token, run_info, source

    def _start(self) -> tuple[RunInfo, Source | None]:
        settings = self._settings
        self._run = run = runs.begin_run_if_asked(self._root, self._name, settings, self._is_first_state)
        run_info = RunInfo(self._name, run.id, self._record)
        folder = self.folder_for(run_info)
        self._check_marks(self._is_new_start(run), is_chosen=bool(settings.resume_from))
        for _, path in catalog.labelled_paths(folder.path):
            if path.suffix == catalog.PARTIAL:
                folder.finish(path)

        source, newest = None, runs.newest_usable(folder.path, run, self._is_finite)
        if newest is not None:
            source = self._load_shared(newest, is_chosen=False)
        elif run.resume_from:
            source = self._load_shared(runs.chosen_checkpoint(run.resume_from), is_chosen=True)
        elif run.weights_from:
            self._load_weights(runs.chosen_checkpoint(run.weights_from))
        if source is not None:
            run_info.step = source.checkpoint.record.get("step", 0)
        if settings.best_value is not None:
            own = [found for found in catalog.checkpoints_in(folder.path) if found.run_id == run.id and found.is_finite]
            best = best_of(own, settings.best_value)
            if best is not None:
                run_info.best_loss = settings.best_value.loss_of(best.record["values"][settings.best_value.name])
        return run_info, source

    def _is_finite(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.is_finite is not None:
            return checkpoint.is_finite
        with _refusing_other_states(checkpoint):
            return self.has_finite_weights(StoredPart(checkpoint.path, 0).encoded["values"])

    def _load_shared(self, checkpoint: Checkpoint, is_chosen: bool) -> Source:
        runs.refuse_other_kind(checkpoint, None)
        record, command = checkpoint.record, self._record["command"]
        size_ratio = self._record["settings_ranks"] / record.get("settings_ranks", size())
        self._comparison = comparison = SettingsComparison(self._groups, record.get("settings", {}), size_ratio)
        with _refusing_other_states(checkpoint):
            comparison.refuse_other_classes()
            parts = self._all_parts(checkpoint)
            first, *others = (part.decode(part.encoded["values"]) for part in parts)
            added = self._contents.resume_shared([parts[0].back_on_gpu(first), *others])
            replica = parts[0].decode(parts[0].encoded.get("replica", {}))
            self._contents.resume_replica(replica, is_shared=True)
        comparison.note_loaded_values()
        self._report_resume(checkpoint, added)
        is_other_commands = not is_chosen and record.get("command", command) != command
        return Source(checkpoint, bool(comparison), is_other_commands, replica if checkpoint.missing_ranks else {})

    def _all_parts(self, checkpoint: Checkpoint) -> list[StoredPart]:
        is_mapped = self._contents.is_sharded()
        return [StoredPart(checkpoint.path, number, is_mapped) for number in sorted(checkpoint.receipts)]

    def _report_resume(self, checkpoint: Checkpoint, added: list[str]) -> None:
        _log.warning("resuming from %s", runs.describe_source(checkpoint, self._record["command"]))
        own_names = self._contents.names_kept_by_rank()
        if 0 in checkpoint.missing_ranks:  # The rank that wrote its part left those values out.
            added = [name for name in added if name not in own_names]
        if added:
            names = " or ".join(f"state.{name}" for name in added)
            _log.warning("the checkpoint has no %s, so the script's initial value is kept", names)
        if checkpoint.ranks != size() and own_names:
            _log.warning(
                "WARNING: the checkpoint is of %d ranks and the job has %d, so only the first %d keep their own %s",
                *(checkpoint.ranks, size(), min(checkpoint.ranks, size()), " and ".join(own_names)),
            )
        lost = [number for number in checkpoint.missing_ranks if number < size()]
        if lost:
            what = ", ".join(["random generators", "buffers", *own_names])
            _log.warning("WARNING: the checkpoint lacks what only %s had when it was lost: %s", name_ranks(lost), what)

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        if self._contents.is_sharded():
            raise ArgumentError("--weights-from cannot load a state that has DTensors. Use --resume-from.")
        with _refusing_other_states(checkpoint):
            part = StoredPart(checkpoint.path, 0)
            names = {name.partition("/")[0] for name in self._contents.weights()}
            wanted = {name: value for name, value in part.encoded["values"].items() if name in names}
            if not names or len(wanted) < len(names):
                raise ArgumentError(
                    f"The state has weights in {sorted(names)}, and the checkpoint in {sorted(wanted)}."
                )
            self._contents.load_weights(part.decode(wanted))
        _log.warning("taking only the weights of %s", checkpoint.path)

    def load_own(self, source: Source) -> dict[str, Any]:
        """A collective. It loads this rank's PerRank values.

        It returns the rank's "replica" and "random" generators, which count only on the same number of ranks.
        """
        checkpoint, own = source.checkpoint, {"replica": source.first_replica}

        def load() -> None:
            if rank() != 0 and self._contents.is_sharded():
                with _refusing_other_states(checkpoint):
                    parts = self._all_parts(checkpoint)
                    self._contents.resume_shards([part.decode(part.encoded["values"]) for part in parts])
            if rank() < checkpoint.ranks and rank() not in checkpoint.missing_ranks:
                with _refusing_other_states(checkpoint):
                    part = StoredPart(checkpoint.path, rank(), self._contents.is_sharded())
                    own.update(part.decode(part.encoded))
                    self._contents.resume_own(part.back_on_gpu(own.pop("values")))

        self.on_every_rank(load)
        return own if checkpoint.ranks == size() else {}

    def adapt(self, source: Source, sync: Callable[[], None]) -> None:
        """A collective after the loaded state has been synced. It follows a change of ranks or of settings."""
        has_other_size = source.checkpoint.ranks != size()
        if has_other_size:
            with elastic.resetting():
                self._contents.state.on_reset()
        if source.has_changed_settings:
            self.on_every_rank(lambda: self._apply_settings(source.checkpoint) if rank() == 0 else None)
        if has_other_size or source.has_changed_settings:
            sync()

    def _apply_settings(self, checkpoint: Checkpoint) -> None:
        assert self._comparison is not None
        is_same_script = all(checkpoint.record[key] == self._record[key] for key in ("command", "script"))
        line = self._comparison.apply(self._settings.changed_settings, is_same_script)
        if line:
            _log.warning("%s", line)


@contextlib.contextmanager
def _refusing_other_states(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except UntrustedFileError:
        raise
    except (RuntimeError, ValueError, KeyError, TypeError, IndexError) as error:
        raise ArgumentError(
            f"{checkpoint.path} does not fit this script's state, and was left as it is. Undo the change to the "
            f"script, or begin a new run with --start-afresh or --weights-from. {error}"
        ) from error
