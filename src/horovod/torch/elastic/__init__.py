"""Training that goes on while workers come and go: `hvd.elastic`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from horovod._elastic import ElasticStream, ObjectState, PerRank, State, run_fn
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ElasticStream", "ObjectState", "PerRank", "State", "TorchState", "run"]


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a training function whose first argument is a State. The state is synced before each call.

    In an elastic job the function is called again whenever the ranks change: from the last commit if a worker was
    lost, and from where it stopped otherwise. Any error but a HorovodInternalError is raised. Run no collective
    before this function, since a worker that starts later would be alone in it.
    """
    return run_fn(func, reset=lambda: None)
