"""Lightning's ClusterEnvironment, answered by the running job."""

from __future__ import annotations

import os

import horovod.torch as hvd


class JobEnvironment:
    creates_processes_externally = True

    def __init__(self) -> None:
        hvd.init()
        # The values are kept, since Lightning's loggers may ask for them after shutdown().
        self._rank, self._size = hvd.rank(), hvd.size()
        self._local_rank, self._node_rank = hvd.local_rank(), hvd.cross_rank()

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR", "127.0.0.1")

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", "0"))

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank

    def teardown(self) -> None:
        """There is nothing to do, since the job outlasts a Trainer."""
