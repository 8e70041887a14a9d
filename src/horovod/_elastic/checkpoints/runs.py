"""Which run a folder is in, and which checkpoint a job starts from.

[Note: Runs]
A run is a series of checkpoints, each of which continues an earlier one. A folder's run file names the present run.
--start-afresh, --resume-from and --weights-from begin a new run, so that the checkpoints of earlier ones are neither
resumed nor pruned, and stay where they are. An automatic restart repeats those flags, and goes on with the same run.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from horovod import _checkpoint_catalog as catalog
from horovod import _variables
from horovod._checkpoint_catalog import Checkpoint
from horovod._elastic.checkpoints.files import OpenFolder
from horovod._errors import ArgumentError
from horovod._settings import Settings

_log = logging.getLogger(__name__)
# For each launcher that restarts jobs, the variables with its id for the job and with its count of restarts.
_RESTARTERS = {
    _variables.LAUNCH_ID: _variables.RESTART_COUNT,
    "TORCHELASTIC_RUN_ID": "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID": "SLURM_RESTART_COUNT",
}


@dataclasses.dataclass
class RunFile:
    """The contents of a state's run file."""

    id: str = ""  # It is empty for a folder's first run.
    resume_from: str | None = None
    weights_from: str | None = None
    launch_ids: dict[str, str] = dataclasses.field(default_factory=dict)  # of the job that began this run
    first_sync: int = 0  # Earlier runs' checkpoints have lower numbers.
    marks: dict[str, str] | None = None  # See [Note: Telling states apart].
    version: int = catalog.VERSION

    @classmethod
    def read(cls, folder: Path) -> RunFile:
        """Checkpoints may have been copied without the file, and then the newest names the run."""
        path = folder / catalog.RUN_FILE
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] <= catalog.VERSION:
                return cls(**fields)
        except FileNotFoundError:
            return cls(next((found.run_id for found in reversed(catalog.checkpoints_in(folder))), ""))
        except (ValueError, TypeError, KeyError):
            raise ArgumentError(f"{path} is damaged. Delete it, and the job resumes the newest checkpoint.") from None
        raise ArgumentError(f"{path} has format {fields['version']}, from a later Roundel. Upgrade to resume it.")

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with OpenFolder(folder) as opened:
            opened.write_json(catalog.RUN_FILE, dataclasses.asdict(self))

    def was_begun_by_this_job(self) -> bool:
        restarted = [name for name, count in _RESTARTERS.items() if os.environ.get(count, "0") != "0"]
        return any(name in self.launch_ids and self.launch_ids[name] == os.environ.get(name) for name in restarted)


def begin_run_if_asked(root: Path, name: str, settings: Settings, is_first_state: bool) -> RunFile:
    """Return the run of the state with this name. A new one is not written yet, since its source may not fit."""
    folder = catalog.folder_of_state(root, name)
    run = RunFile.read(folder)
    resume_from = settings.resume_from if _is_source_for(root, name, settings.resume_from, is_first_state) else None
    if not (settings.starts_afresh or settings.weights_from or resume_from) or run.was_begun_by_this_job():
        return run
    return new_run(folder, resume_from, settings.weights_from)


def new_run(folder: Path, resume_from: str | None = None, weights_from: str | None = None) -> RunFile:
    return RunFile(secrets.token_hex(4), resume_from, weights_from, own_launch_ids(), catalog.next_sync(folder))


def own_launch_ids() -> dict[str, str]:
    return {variable: os.environ[variable] for variable in _RESTARTERS if variable in os.environ}


def refuse_other_kind(checkpoint: Checkpoint, framework: str | None) -> None:
    """`framework` is None for an elastic state."""
    if checkpoint.framework != framework:
        theirs, ours = (name or "hvd.elastic.run" for name in (checkpoint.framework, framework))
        raise ArgumentError(
            f"{checkpoint.path} was written for {theirs}, and this script uses {ours}. Pass --start-afresh, or another "
            "--checkpoint-dir."
        )


def _is_source_for(root: Path, name: str, checkpoint: str | None, is_first_state: bool) -> bool:
    """A checkpoint in one of this job's folders is for that folder's state. Any other is for the first state."""
    if checkpoint is None:
        return False
    parent = Path(checkpoint).resolve().parent
    owners = [owner for owner, folder in catalog.state_folders(root).items() if folder.resolve() == parent]
    return name in owners if owners else is_first_state


def extend_to_other_states(root: Path, run: RunFile) -> None:
    """A new start covers the states that the script has not made yet, even if this job ends before it makes them."""
    for folder in catalog.state_folders(root).values():
        if (folder / catalog.RUN_FILE).exists() or catalog.checkpoints_in(folder):
            dataclasses.replace(run, first_sync=catalog.next_sync(folder), marks=None).write(folder)


def chosen_checkpoint(path: str) -> Checkpoint:
    checkpoint = Checkpoint.read(Path(path))
    if not checkpoint.receipts:
        raise ArgumentError(
            f"{path} is not a checkpoint. Name a folder that holds rank-0.pt; horovodrun --list-checkpoints shows them."
        )
    damage = checkpoint.find_damage()
    if damage:
        raise ArgumentError(f"The checkpoint {path} is damaged: {damage}. Choose another.")
    return checkpoint


def newest_usable(folder: Path, run: RunFile, is_finite: Callable[[Checkpoint], bool]) -> Checkpoint | None:
    """The run's newest checkpoint that is intact and has finite weights. It raises if there are only others."""
    # The label says whose a checkpoint is if none of its receipts can be read.
    own = [
        checkpoint
        for checkpoint in catalog.checkpoints_in(folder)
        if (checkpoint.run_id == run.id if checkpoint.receipts else _sync_of(checkpoint) >= run.first_sync)
    ]
    for checkpoint in reversed(own):
        damage = checkpoint.find_damage()
        if damage:
            _log.warning("WARNING: the checkpoint %s is damaged, and is passed over: %s", checkpoint.path, damage)
        elif not is_finite(checkpoint):
            _log.warning("WARNING: the checkpoint %s has NaN or infinite weights, and is passed over", checkpoint.path)
        else:
            return checkpoint
    if own and not run.resume_from:
        raise ArgumentError(
            f"Every checkpoint in {folder} is damaged, or has NaN or infinite weights. Pass --start-afresh, which "
            "leaves them as they are."
        )
    return None


def _sync_of(checkpoint: Checkpoint) -> int:
    return (catalog.label_of(checkpoint.path) or (0, 0))[0]


def describe_source(checkpoint: Checkpoint, command: str) -> str:
    record: dict[str, Any] = checkpoint.record
    facts = [f"step {record['step']:,}", f"written {record['time']}"] if record else []
    if record and record["command"] != command:
        facts.append(f"by `{record['command']}`")
    if checkpoint.is_finished:
        facts.append("which had finished")
    return f"{checkpoint.path} ({', '.join(facts)})" if facts else str(checkpoint.path)
