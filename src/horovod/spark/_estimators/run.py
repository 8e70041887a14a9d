"""What each rank needs for one fit(): its parameters, its share of the data, and the run's folder in the store."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import posixpath
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

from horovod._elastic.checkpoints import UntrustedFileError, is_trusted, keep_trusted
from horovod.spark._tables import Shard, Table
from horovod.spark.common.store import DBFSLocalStore, Store
from horovod.spark.task import get_available_devices


@dataclasses.dataclass
class Run:
    pickled_params: bytes  # Each framework has its own way to pickle them.
    uses_gpu: bool
    start_method: str | None  # for multiprocessing
    store: Store
    run_id: str
    training: Table
    validation: Table | None
    seed: int  # for the order of the rows
    folder: Path = Path()  # a local folder, which upload() copies to the store

    @functools.cached_property
    def params(self) -> SimpleNamespace:
        """The Estimator's parameters, by name. Unpickling a model may start the GPUs, so choose one first."""
        return pickle.loads(self.pickled_params)

    def shards(self, rank: int, size: int) -> tuple[Shard, Shard | None]:
        params = self.params
        seed = self.seed if params.shuffle and params.shuffle_buffer_size != 0 else None
        training = Shard(
            self.training, rank, size, params.batch_size, seed, params.shuffle_buffer_size, params.train_steps_per_epoch
        )
        if self.validation is None:
            return training, None
        batch_size = params.val_batch_size or params.batch_size
        return training, Shard(self.validation, rank, size, batch_size, steps=params.validation_steps_per_epoch)

    def gpu(self, local_rank: int, count: int) -> int | None:
        """Return which of `count` visible GPUs this rank is to use, if any."""
        if not (self.uses_gpu and count):
            return None
        return int(next(iter(get_available_devices()), local_rank % count))

    def checkpoint(self, suffix: str = "") -> Path:
        """Return the local path to which rank 0 saves."""
        return self.folder / (self.store.get_checkpoint_filename() + suffix)

    def download_checkpoint(self, suffix: str = "") -> Path | None:
        """Fetch the checkpoint of an earlier fit() with this run's id, if there is one."""
        local, folder = self.checkpoint(suffix), self.store.get_checkpoint_path(self.run_id)
        if folder is None or not self.store.exists(url := posixpath.join(folder, local.name)):
            return None
        local.write_bytes(self.store.read(url))
        return local

    def read_pickled_checkpoint(self, suffix: str) -> bytes:
        """Return the store's checkpoint, unless another user of a local or network folder could have written it."""
        url = posixpath.join(self.store.get_run_path(self.run_id), self.checkpoint(suffix).name)
        if not self._has_file_owners():
            return self.store.read(url)
        with open(self.store.get_localized_path(url), "rb") as file:
            if not is_trusted(os.fstat(file.fileno())):
                raise UntrustedFileError(
                    f"{file.name} holds a pickle, which can run any code, and the file is another user's or others "
                    "can write it. If you trust it, replace it with a copy that you own, and run `chmod go-w` on "
                    "that. Otherwise use another run_id."
                )
            return file.read()

    def _has_file_owners(self) -> bool:
        """Other stores have access rules of their own, and their files do not belong to this host's users."""
        return self.store.get_runs_path().startswith("file://") and not isinstance(self.store, DBFSLocalStore)

    def upload(self) -> None:
        """Copy the local folder to the store. Each file is renamed into place, so a kill leaves the earlier one."""
        fs, root = self.store.fs, self.store.get_localized_path(self.store.get_run_path(self.run_id))
        if self.store.saving_runs():
            for path in filter(Path.is_file, self.folder.rglob("*")):
                target = posixpath.join(root, path.relative_to(self.folder).as_posix())
                fs.makedirs(posixpath.dirname(target), exist_ok=True)
                fs.put_file(str(path), f"{target}.partial")
                if self._has_file_owners():  # Under a umask such as 002, a resume would refuse this very file.
                    with contextlib.suppress(OSError):
                        keep_trusted(f"{target}.partial")
                fs.mv(f"{target}.partial", target)


def train_rank(train: Callable[[Run], bytes | None], run: Run) -> bytes | None:
    """The function that every rank runs."""
    if run.start_method:
        multiprocessing.set_start_method(run.start_method, force=True)
    with tempfile.TemporaryDirectory(prefix="roundel-run-") as folder:
        return train(dataclasses.replace(run, folder=Path(folder)))
