"""fit(): checking the parameters and the data, running the ranks, and wrapping what they return."""

from __future__ import annotations

import copy
import numbers
import pickle
import posixpath
import secrets
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from horovod._counts import whole_count
from horovod._errors import ArgumentError
from horovod.spark._estimators.model import HorovodModel
from horovod.spark._estimators.params import Stage
from horovod.spark._estimators.run import Run, train_rank
from horovod.spark._tables import Table, open_table, written
from horovod.spark.common.backend import Backend, SparkBackend
from horovod.spark.common.store import Store

# isort: split
import pyspark.ml

_COUNTS = (
    "backward_passes_per_step", "batch_size", "epochs", "num_proc", "partitions_per_process", "train_steps_per_epoch",
    "val_batch_size", "validation_steps_per_epoch",
)  # fmt: skip
# These tune Petastorm or NVTabular. They are accepted, and change nothing.
_IGNORED = (
    "categorical_cols", "compress_sparse_cols", "continuous_cols", "inmemory_cache_all", "reader_pool_type",
    "tensorflow_dataset_prefetch_buffer_size", "train_reader_num_workers", "transformation_edit_fields",
    "transformation_removed_fields", "val_reader_num_workers",
)  # fmt: skip
_UNSET = (
    "backend", "data_module", "feature_cols", "gradient_compression", "label_cols", "label_shapes", "loss",
    "loss_weights", "model", "mp_start_method", "num_proc", "optimizer", "random_seed", "run_id", "sample_weight_col",
    "shuffle_buffer_size", "store", "train_steps_per_epoch", "transformation_fn", "val_batch_size", "validation",
    "validation_steps_per_epoch",
)  # fmt: skip


class HorovodEstimator(Stage, pyspark.ml.Estimator):
    """Trains a model on a DataFrame, with a rank in each Spark task. docs/spark-estimators.md has the parameters."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(_IGNORED + _UNSET) | {
        "backward_passes_per_step": 1,
        "batch_size": 32,
        "callbacks": (),
        "epochs": 1,
        "metrics": (),
        "partitions_per_process": 10,
        "shuffle": True,
        "use_gpu": True,
        "verbose": 1,
    }
    _framework: ClassVar[str]  # starts the default id of a run
    # It runs on every rank. On rank 0 it returns the pickled parameters of the Model that are the framework's own.
    _train: ClassVar[Callable[[Run], bytes | None]]

    def get_model_class(self) -> type[HorovodModel]:
        raise NotImplementedError

    def fit_on_parquet(self, params: Any = None, dataset_idx: object = None) -> HorovodModel:
        """Train on the Parquet files at the store's get_train_data_path(), and validate on get_val_data_path()."""
        estimator = self.copy(params) if params else self
        values = estimator._checked_values()
        training = values.store.get_train_data_path(dataset_idx)
        validation = values.store.get_val_data_path(dataset_idx)
        values.validation = values.validation or values.store.exists(validation)
        return estimator._fit_on(values, training, validation, f"The Parquet data at {training}")

    def _fit(self, df: Any) -> HorovodModel:
        values = self._checked_values()
        _check_writable(values.store, posixpath.dirname(values.store.get_train_data_path()))
        files = values.backend.num_processes() * values.partitions_per_process if values.shuffle else None
        with written(df, values.store, _names(values), values.validation, values.seed, files) as (training, validation):
            return self._fit_on(values, training, validation, "The DataFrame")

    def _fit_on(self, values: SimpleNamespace, training_url: str, validation_url: str, source: str) -> HorovodModel:
        backend, store, seed = (vars(values).pop(name) for name in ("backend", "store", "seed"))
        training = open_table(store, training_url, _names(values), values.transformation_fn)
        if training.rows < (size := backend.num_processes()):
            fix = "Lower num_proc, or give it more rows." if training.rows else "Check its source and its filters."
            raise ArgumentError(f"{source} has {training.rows or 'no'} rows to train on, for {size} ranks. {fix}")
        validation = _open_validation(values, store, validation_url, training) if values.validation else None
        self._check_data(values, training)
        for table in filter(None, (training, validation)):
            table.check(pyspark.SparkContext._active_spark_context, self._dtypes(values))
        run_id = values.run_id or f"{self._framework}_{int(time.time())}_{secrets.token_hex(3)}"
        run = Run(
            self._pickle(values), values.use_gpu, values.mp_start_method, store, run_id, training, validation, seed
        )
        trained = pickle.loads(backend.run(train_rank, args=(type(self)._train, run), env=self._environment())[0])
        columns = {"feature_columns": values.feature_cols, "label_columns": values.label_cols}
        metadata = {name: tuple(column) for name, column in training.columns.items()}
        return self.get_model_class()(**trained, **columns, run_id=run_id, _metadata=metadata)

    def _checked_values(self) -> SimpleNamespace:
        values = SimpleNamespace(**{param.name: value for param, value in self.extractParamMap().items()})
        for name in ("model", "store", "feature_cols", "label_cols"):
            if getattr(values, name) is None:
                raise ArgumentError(f"{type(self).__name__} needs `{name}`. Pass it to the constructor.")
        for name in ("feature_cols", "label_cols"):
            if not (isinstance(cols := getattr(values, name), list | tuple) and cols and {*map(type, cols)} == {str}):
                raise ArgumentError(f"{name} must be a list of column names, not {cols!r}.")
        for name in _COUNTS:
            if (value := getattr(values, name)) is not None:
                setattr(values, name, whole_count(value, name))
        if values.shuffle_buffer_size is not None:
            values.shuffle_buffer_size = whole_count(values.shuffle_buffer_size, "shuffle_buffer_size", least=0)
        share = values.validation
        if not (share is None or isinstance(share, str) or (isinstance(share, numbers.Real) and 0 <= float(share) < 1)):
            raise ArgumentError(f"validation must be a column's name, or a share from 0 to below 1, not {share!r}.")
        if values.data_module is not None:
            raise ArgumentError(
                "data_module is not supported, since Roundel reads Parquet itself. Use transformation_fn."
            )
        if values.backend is not None and values.num_proc is not None:
            raise ArgumentError("Both backend and num_proc are set. Give num_proc to the backend alone.")
        if not isinstance(values.store, Store):
            raise ArgumentError(f"store must be a Store, such as Store.create({values.store!r}).")
        self._check_framework_values(values)
        if values.store.saving_runs():
            _check_writable(values.store, values.store.get_runs_path())
        values.backend = values.backend or SparkBackend(values.num_proc, verbose=values.verbose)
        values.seed = secrets.randbits(31) if values.random_seed is None else values.random_seed % 2**31
        return values

    def _check_framework_values(self, values: SimpleNamespace) -> None:
        """Raise if the model, the optimizer or the loss is wrong. It runs before any data is written."""

    def _check_data(self, values: SimpleNamespace, table: Table) -> None:
        """Raise if the columns do not fit the model. It runs before any rank starts."""

    def _dtypes(self, values: SimpleNamespace) -> dict[str, str]:
        """Name the type to which each column's integers are converted, where that is known."""
        return {}

    def _environment(self) -> dict[str, str]:
        return {}

    def _values_to_save(self) -> dict[str, Any]:
        """Leave out what may hold credentials or open files."""
        values = super()._values_to_save()
        if isinstance(backend := values.pop("backend", None), Backend):
            values["num_proc"] = backend.num_processes()
        if isinstance(values.get("store"), Store):
            values["store"] = copy.copy(values["store"])
            values["store"].storage_options = {}
        return values


def _names(values: SimpleNamespace) -> list[str]:
    return [*values.feature_cols, *values.label_cols, *filter(None, [values.sample_weight_col])]


def _open_validation(values: SimpleNamespace, store: Store, url: str, training: Table) -> Table:
    table = open_table(store, url, _names(values), values.transformation_fn)
    if not table.rows:
        raise ArgumentError(
            f"validation={values.validation!r} gives no rows at {url}. Hold more out, or leave it unset."
        )
    table.columns = training.columns
    return table


def _check_writable(store: Store, folder: str) -> None:
    probe = posixpath.join(folder, f".probe-{secrets.token_hex(6)}")
    try:
        store.write_text(probe, "")
        store.fs.rm_file(store.get_localized_path(probe))
    except OSError as error:
        raise ArgumentError(
            f"The store cannot write to {folder} ({error}). Choose another path, or allow it."
        ) from None
