"""Where an Estimator keeps its training data, checkpoints and logs. The driver and every executor must reach it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from horovod._errors import ArgumentError
from horovod._extras import require

__all__ = ["DBFSLocalStore", "FilesystemStore", "HDFSStore", "LocalStore", "Store"]

fsspec = require("fsspec", "spark")


class Store:
    """A folder on a file system that both Spark and fsspec can open. Its methods take and return URLs."""

    def __init__(
        self,
        prefix_path: str | os.PathLike[str],
        train_path: str | None = None,
        val_path: str | None = None,
        test_path: str | None = None,
        runs_path: str | None = None,
        save_runs: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        checkpoint_filename: str | None = None,
    ) -> None:
        """The other paths default to folders in `prefix_path`. `storage_options` go to fsspec, and not to Spark."""
        self.prefix_path = self.get_full_path(prefix_path)
        self._train_path = self._path_or(train_path, "intermediate_train_data")
        self._val_path = self._path_or(val_path, "intermediate_val_data")
        self._test_path = self._path_or(test_path, "intermediate_test_data")
        self._runs_path = self._path_or(runs_path, "runs")
        self._save_runs, self.checkpoint_filename = save_runs, checkpoint_filename or "checkpoint"
        self.storage_options = dict(storage_options or {})

    @staticmethod
    def create(prefix_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Store:
        """Return the kind of store that suits the path."""
        path = os.fspath(prefix_path)
        if path.startswith("hdfs://"):
            return HDFSStore(path, *args, **kwargs)
        return (DBFSLocalStore if path.startswith("dbfs:/") else FilesystemStore)(path, *args, **kwargs)

    @property
    def fs(self) -> Any:
        """The fsspec file system."""
        return fsspec.core.url_to_fs(self.prefix_path, **self.storage_options)[0]

    def get_full_path(self, path: str | os.PathLike[str]) -> str:
        """Return a URL. A path without a scheme is local, even where Spark's default file system is not."""
        text = os.fspath(path)
        return text if "://" in text else f"file://{os.path.abspath(os.path.expanduser(text.removeprefix('file:')))}"

    def get_localized_path(self, path: str) -> str:
        """Return the path that `fs` takes."""
        return str(fsspec.core.strip_protocol(self.get_full_path(path)))

    def get_train_data_path(self, idx: object = None) -> str:
        return _numbered(self._train_path, idx)

    def get_val_data_path(self, idx: object = None) -> str:
        return _numbered(self._val_path, idx)

    def get_test_data_path(self, idx: object = None) -> str:
        return _numbered(self._test_path, idx)

    def saving_runs(self) -> bool:
        return self._save_runs

    def get_runs_path(self) -> str:
        return self._runs_path

    def get_run_path(self, run_id: str) -> str:
        return posixpath.join(self._runs_path, run_id)

    def get_checkpoint_path(self, run_id: str) -> str | None:
        """Return the folder of a run's checkpoint, or None if runs are not saved."""
        return self.get_run_path(run_id) if self._save_runs else None

    def get_checkpoints(self, run_id: str, suffix: str = ".ckpt") -> list[str]:
        paths = self.fs.ls(self.get_localized_path(self.get_run_path(run_id)), detail=False)
        return sorted(path for path in paths if path.endswith(suffix))

    def get_checkpoint_filename(self) -> str:
        return self.checkpoint_filename

    def get_logs_path(self, run_id: str) -> str | None:
        return posixpath.join(self.get_run_path(run_id), self.get_logs_subdir()) if self._save_runs else None

    def get_logs_subdir(self) -> str:
        return "logs"

    def exists(self, path: str) -> bool:
        return bool(self.fs.exists(self.get_localized_path(path)))

    def read(self, path: str) -> bytes:
        return bytes(self.fs.cat_file(self.get_localized_path(path)))

    def write_text(self, path: str, text: str) -> None:
        self.fs.makedirs(posixpath.dirname(local := self.get_localized_path(path)), exist_ok=True)
        self.fs.pipe_file(local, text.encode())

    def get_parquet_dataset(self, path: str) -> Any:
        return require("pyarrow.parquet", "spark").ParquetDataset(self.get_localized_path(path), filesystem=self.fs)

    def is_parquet_dataset(self, path: str) -> bool:
        try:
            return bool(self.get_parquet_dataset(path).files)
        except (OSError, ValueError):
            return False

    def _path_or(self, path: str | None, default: str) -> str:
        return posixpath.join(self.prefix_path, default) if path is None else self.get_full_path(path)


def _numbered(path: str, idx: object) -> str:
    return path if idx is None else f"{path}.{idx}"


class FilesystemStore(Store):
    """A local or network folder, or any URL that fsspec knows, such as s3a://bucket/folder."""


class LocalStore(FilesystemStore):
    """Horovod's older name for a FilesystemStore."""


class HDFSStore(Store):
    """A folder in HDFS, which pyarrow reaches through libhdfs. A path without a scheme is in HDFS too."""

    def __init__(
        self,
        prefix_path: str,
        host: str | None = None,
        port: int | None = None,
        user: str | None = None,
        kerb_ticket: str | None = None,
        driver: str = "libhdfs",
        extra_conf: Mapping[str, str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not (url := re.fullmatch(r"(?:hdfs://([^/]*))?(/.*)", prefix_path)):
            raise ArgumentError(
                f"An HDFSStore needs hdfs://host:port/path, hdfs:///path or /path, not {prefix_path!r}."
            )
        self._root = f"hdfs://{host}{f':{port}' if port else ''}" if host else f"hdfs://{url[1] or ''}"
        super().__init__(url[2], *args, **kwargs)
        options = {"user": user, "kerb_ticket": kerb_ticket, "extra_conf": extra_conf}
        self.storage_options |= {name: value for name, value in options.items() if value is not None}

    def get_full_path(self, path: str | os.PathLike[str]) -> str:
        text = os.fspath(path)
        return text if "://" in text else self._root + text


class DBFSLocalStore(FilesystemStore):
    """A folder in Databricks' file system, through its mount at /dbfs."""

    def get_full_path(self, path: str | os.PathLike[str]) -> str:
        url = super().get_full_path(re.sub("^dbfs:/+", "/dbfs/", os.fspath(path)))
        if not url.startswith("file:///dbfs/"):
            raise ArgumentError(f"A DBFSLocalStore needs a path that starts with dbfs:/ or /dbfs/, not {path!r}.")
        return url
