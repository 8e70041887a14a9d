"""Plugins for Lightning's Trainer and Fabric. They import no Lightning, which comes under two names."""

from __future__ import annotations

import os

from torch import nn

from horovod._core import lifecycle, session
from horovod.torch._batch_norms import Changes, revert_batch_norms, synchronize_batch_norms


class JobEnvironment:
    """A ClusterEnvironment that the running job answers."""

    creates_processes_externally = True

    def __init__(self) -> None:
        lifecycle.init()
        # It is kept, since Lightning's loggers may ask for their rank after shutdown().
        self._placement = session.current().placement

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", "0"))

    def world_size(self) -> int:
        return self._placement.size

    def global_rank(self) -> int:
        return self._placement.rank

    def local_rank(self) -> int:
        return self._placement.local_rank

    def node_rank(self) -> int:
        return self._placement.cross_rank

    def set_world_size(self, size: int) -> None:
        """The launcher has decided it."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided it."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """They were compared with the job when the Trainer or the Fabric was made."""

    def teardown(self) -> None:
        """There is nothing to do, since the job outlasts a Trainer."""


class BatchNormSync:
    """A LayerSync. Lightning's own needs a GPU, and replaces a subclass of BatchNorm, which loses its forward()."""

    def __init__(self) -> None:
        self._changes: Changes = []

    def apply(self, model: nn.Module) -> nn.Module:
        self._changes += synchronize_batch_norms(model)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        revert_batch_norms(self._changes)
        self._changes = []
        return model
