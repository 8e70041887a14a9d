"""The Estimator and the Model for Lightning."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from horovod._errors import ArgumentError
from horovod.spark._estimators import HorovodModel
from horovod.spark.lightning._training import package_of, train
from horovod.spark.torch import estimator as plain

__all__ = ["MIN_PL_VERSION", "TorchEstimator", "TorchModel"]

MIN_PL_VERSION = "2.2.0"
# These tune Petastorm's loader. They are accepted, and change nothing.
_IGNORED = (
    "debug_data_loader", "loader_num_epochs", "train_async_data_loader_queue_size", "val_async_data_loader_queue_size",
)  # fmt: skip


class TorchEstimator(plain.TorchEstimator):
    """Trains a LightningModule, whose batches are dicts of tensors by column. It also takes a plain module."""

    _declared: ClassVar[Mapping[str, Any]] = dict.fromkeys(
        (*_IGNORED, "logger", "num_gpus", "profiler", "terminate_on_nan", "trainer_args")
    ) | {"log_every_n_steps": 50}
    _framework = "lightning"
    _train = train

    def get_model_class(self) -> type[HorovodModel]:
        return TorchModel

    def _check_framework_values(self, values: SimpleNamespace) -> None:
        if package_of(values.model) is None:
            super()._check_framework_values(values)
            unused = ["metrics", "train_minibatch_fn"]
        else:
            unused = ["optimizer", "loss", "loss_constructors", "loss_weights", "metrics", "train_minibatch_fn"]
        if given := [name for name in unused if getattr(values, name)]:
            raise ArgumentError(
                f"`{given[0]}` is not used with Lightning. Put it into a LightningModule's own methods."
            )

    def _dtypes(self, values: SimpleNamespace) -> dict[str, str]:
        """A LightningModule gets integers as they are."""
        return {} if package_of(values.model) else super()._dtypes(values)


class TorchModel(plain.TorchModel):
    """A trained LightningModule, as a Spark transformer. It predicts with forward()."""

    def _keeps_integers(self) -> bool:
        return package_of(self.getModel()) is not None
