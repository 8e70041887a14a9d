"""The modules of Horovod that Roundel does not have. Importing one, or anything inside it, says what to use instead."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import NoReturn

_LAUNCHER = "Start jobs with horovodrun or horovod.run, which take the same options"
_READER = "The Estimators read Parquet themselves. Use their transformation_fn, or pyarrow in horovod.spark.run"
_ESTIMATORS = "Use the Estimators through their parameters, or write the training loop for horovod.spark.run"
_DATA_SERVICE = (
    "Start tf.data.experimental.service's DispatchServer and WorkerServer, or shard the dataset by hvd.rank()"
)
_ADVICE = {
    "common.basics": "Use hvd.rank() and its siblings, and horovod.common.util",
    "mxnet": "MXNet is retired. Use horovod.torch, horovod.tensorflow or horovod.keras",
    "ray.adapter ray.driver_service ray.strategy ray.worker": "Use horovod.ray.RayExecutor",
    "ray.elastic_v2": "Use horovod.ray.RayExecutor with min_workers, and horovod.ray.RayHostDiscovery",
    "ray.utils": "Roundel finds the network by itself. To choose one, pass nics to RayExecutor.create_settings()",
    "runner.common": f"{_LAUNCHER}. For a rank and the size, read HOROVOD_RANK and HOROVOD_SIZE, or call hvd.init()",
    "runner.driver runner.gloo_run runner.http runner.js_run runner.mpi_run": _LAUNCHER,
    "runner.run_task runner.task runner.task_fn runner.util": _LAUNCHER,
    "runner.elastic": (
        "Give horovodrun a --host-discovery-script, or give Ray any object with find_available_hosts_and_slots()"
    ),
    "spark.common.util": "Write Parquet files to store.get_train_data_path(), and call fit_on_parquet()",
    "spark.common.cache spark.common.constants spark.common.params spark.common.serialization": (
        "Use the Estimators' own parameters, and their save() and load()"
    ),
    "spark.common.datamodule spark.data_loaders": _READER,
    "spark.keras.datamodule spark.lightning.datamodule spark.torch.datamodule": _READER,
    "spark.keras.bare spark.keras.optimizer spark.keras.remote spark.keras.tensorflow spark.keras.util": _ESTIMATORS,
    "spark.lightning.legacy spark.lightning.remote spark.lightning.util": _ESTIMATORS,
    "spark.torch.remote spark.torch.util": _ESTIMATORS,
    "spark.conf": "horovod.spark.run_elastic replaces lost tasks itself, and needs none of those settings",
    "spark.driver spark.gloo_run spark.mpi_run spark.runner": "Use horovod.spark.run or horovod.spark.run_elastic",
    "spark.tensorflow tensorflow.data": _DATA_SERVICE,
    "tensorflow.gradient_aggregation tensorflow.gradient_aggregation_eager": (
        "Pass backward_passes_per_step to DistributedOptimizer"
    ),
}
ADVICE = {f"horovod.{module}": advice for modules, advice in _ADVICE.items() for module in modules.split()}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(fullname, self) if fullname in ADVICE else None

    def exec_module(self, module: ModuleType) -> NoReturn:
        name = module.__name__
        raise ImportError(f"{name} is not supported by Roundel. {ADVICE[name]}.", name=name)


def explain_on_import() -> None:
    sys.meta_path.append(_Finder())
