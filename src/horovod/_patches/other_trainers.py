"""What the adapters for accelerate and Lightning need to know about the job and the script."""

from __future__ import annotations

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from horovod._core import HOROVODRUN, detect, is_initialized, parents_placement, session
from horovod._errors import ArgumentError
from horovod._settings import FOLDER, read_variable, variable_of
from horovod.torch._backend import NAME
from horovod.torch._evaluation import UnpaddedSampler
from horovod.torch.elastic import ElasticSampler


def is_own_job() -> bool:
    """Whether Roundel runs several ranks here. Under another launcher, an import of horovod does not prove that."""
    if parents_placement() is not None:  # The rank is taken.
        return False
    if is_initialized():
        return session.current().placement.size > 1
    if dist.is_initialized() and dist.get_backend() == NAME:
        return dist.get_world_size() > 1
    launcher, size = _launch()
    return launcher == HOROVODRUN and size > 1


def job_size() -> int:
    """The number of ranks under any launcher, before hvd.init() too."""
    size = session.current().placement.size if is_initialized() else _launch()[1]
    return max(size, dist.get_world_size()) if dist.is_initialized() else size


def _launch() -> tuple[str, int]:
    try:
        launch = detect()
    except ArgumentError:  # Incomplete variables are for hvd.init() to refuse, and this script may never call it.
        launch = None
    return (launch.launcher, launch.size) if launch else ("", 1)


def checkpoint_folder() -> str | None:
    """The folder of --checkpoint-dir, before hvd.init() too."""
    return read_variable(variable_of("checkpoint_dir"), FOLDER)


def divides_rows(sampler: object) -> bool:
    """Whether a sampler is known to give this rank only its own rows."""
    is_sharding = isinstance(sampler, DistributedSampler | ElasticSampler | UnpaddedSampler)
    return is_sharding and getattr(sampler, "num_replicas", None) != 1
