"""Choosing the checkpoint that one call of train() or fit() starts from."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from horovod import _checkpoint_catalog as catalog
from horovod._checkpoint_catalog import Checkpoint
from horovod._core import rank, size
from horovod._elastic.checkpoints import CheckpointFolder, RunOpener, identity, runs
from horovod._errors import ArgumentError
from horovod._trainers import settings as trainer_settings
from horovod._trainers.framework import Framework

_log = logging.getLogger(__name__)


class Start(RunOpener):
    """Making one is a collective. Rank 0 chooses, and all ranks learn its choice, since any may have to write."""

    _how_to_name = "Give each call a name before it, as in `trainer.checkpoint_name = f'fold-{fold}'`."

    def __init__(self, root: Path, framework: Framework, scripts_checkpoint: Any) -> None:
        name = getattr(framework.trainer, "checkpoint_name", None)
        super().__init__(root, name, identity.marks_of_caller({}, framework.library) if name is None else None)
        if self._settings.best_value is not None:
            raise ArgumentError(
                f"--keep-best needs an elastic state. With {framework.name}, leave it out, and let the trainer keep "
                "its best model."
            )
        self._framework, self._path = framework.name, catalog.folder_of_state(root, self._name)
        self.record: dict[str, Any] = {}  # what every checkpoint of this call records
        self.source: Checkpoint | None
        self.weights: Checkpoint | None  # that of --weights-from
        self.is_chosen: bool  # The run begins here, from nothing or from a checkpoint that the user has named.
        token, run_id, self.sync, self.source, self.weights, self.is_chosen = self.on_every_rank(
            lambda: self._choose(scripts_checkpoint) if rank() == 0 else None
        )[0]
        self.on_every_rank(lambda: self._join_folder(token))
        self.folder = CheckpointFolder(self._path, run_id, self._settings.kept_checkpoints, None)
        self.run_id: str = run_id

    def _choose(self, scripts_checkpoint: Any) -> tuple[Any, ...]:
        token, settings = self._claim_folder(), self._settings
        run = runs.begin_run_if_asked(self._root, self._name, settings, self._is_first_state)
        is_named_twice = scripts_checkpoint and (settings.weights_from or (settings.resume_from and run.resume_from))
        if is_named_twice and not run.was_begun_by_this_job():
            raise ArgumentError(
                f"The script resumes {scripts_checkpoint}, so --resume-from and --weights-from cannot be honoured. "
                "Leave out one or the other."
            )
        self._check_marks(self._is_new_start(run), is_chosen=bool(settings.resume_from))
        if scripts_checkpoint and not run.was_begun_by_this_job():
            run = runs.new_run(self._path)
            _log.warning("the script names its own checkpoint, %s, so a new run begins from that", scripts_checkpoint)
        run.launch_ids, self._run = runs.own_launch_ids(), run
        source = runs.newest_usable(self._path, run, lambda checkpoint: checkpoint.is_finite is not False)
        is_chosen, weights = source is None, None
        if source is None and run.resume_from and not scripts_checkpoint:
            source = runs.chosen_checkpoint(run.resume_from)
        elif source is None and run.weights_from and not scripts_checkpoint:
            weights = runs.chosen_checkpoint(run.weights_from)
            runs.refuse_other_kind(weights, self._framework)
            _log.warning("taking only the weights of %s", weights.path)
        if source is not None:
            self._accept(source, scripts_checkpoint)
        return token, run.id, catalog.next_sync(self._path), source, weights, is_chosen

    def _accept(self, source: Checkpoint, scripts_checkpoint: Any) -> None:
        runs.refuse_other_kind(source, self._framework)
        if source.ranks != size():
            raise ArgumentError(
                f"{source.path} is of {source.ranks} ranks and this job has {size()}. {self._framework} counts its "
                f"place in batches for each rank, so rows would be repeated or skipped. Run with -np {source.ranks}. "
                f"{trainer_settings.NEW_RUN}"
            )
        instead = f", since this job has come further than {scripts_checkpoint}" if scripts_checkpoint else ""
        _log.warning("resuming from %s%s", runs.describe_source(source, identity.own_command()), instead)

    def refuse_changes_in(self, fixed_settings: dict[str, Any], checkpoint: Checkpoint | None = None) -> None:
        """Check settings before the framework loads the checkpoint, where it would fail less clearly or not at all."""
        if (checkpoint := checkpoint or self.source) is not None:
            trainer_settings.compare(checkpoint, trainer_settings.described(fixed_settings), None, False)

    def settle(self, settings: dict[str, Any]) -> None:
        """A collective once the trainer is set up. A job that it refuses leaves the folder as it was."""

        def compare() -> dict[str, Any]:
            record: dict[str, Any] = {"command": identity.own_command(), "script": identity.hash_of_script()}
            texts = trainer_settings.described(settings)
            if self.source is not None:
                recorded = self.source.record
                is_same_script = all(recorded[key] == record[key] for key in record)
                if line := trainer_settings.compare(
                    self.source, texts, self._settings.changed_settings, is_same_script
                ):
                    _log.warning("%s", line)
                # The optimizers go on with the old values, whatever this script says.
                texts |= {name: text for name, text in recorded["settings"].items() if name.startswith("optimizer.")}
            return record | {"settings": texts}

        self.record = self.on_every_rank(lambda: compare() if rank() == 0 else None)[0]
        self.record_run()

    def is_other_commands_result(self, step: int) -> bool:
        """Whether the job has not trained since it resumed a checkpoint of another command, which it did not name."""
        if self.source is None or self.is_chosen:
            return False
        return bool(self.source.record["command"] != self.record["command"] and self.source.record["step"] == step)
