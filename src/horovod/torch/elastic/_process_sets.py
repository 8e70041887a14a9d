"""Refusing a state whose sync would replace what a process set trains with rank 0's values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from horovod._core import ProcessSet, global_process_set
from horovod._errors import ArgumentError
from horovod.torch._optimizer import parameters_of
from horovod.torch.elastic import _handlers
from horovod.torch.functions import allgather_object
from horovod.torch.optimizer import distributed_optimizers

_SYNCS_FROM_RANK_0 = (
    _handlers.ModelStateHandler.sync,
    _handlers.OptimizerStateHandler.sync,
    _handlers.ParameterHandler.sync,
)


def refuse_on_every_rank(handlers: Mapping[str, Any]) -> None:
    """A collective, since only some ranks may have an optimizer in a process set."""
    problems = [find_problem(handlers, optimizer, optimizer.process_set) for optimizer in distributed_optimizers()]
    own = next(filter(None, problems), "")
    if problem := next(filter(None, allgather_object(own, "elastic.process_sets")), ""):
        raise ArgumentError(problem)


def find_problem(handlers: Mapping[str, Any], optimizer: torch.optim.Optimizer, process_set: ProcessSet) -> str:
    if process_set is global_process_set:
        return ""
    trained = set(map(id, parameters_of(optimizer)))
    names = [f"state.{name}" for name, handler in handlers.items() if not trained.isdisjoint(map(id, _synced(handler)))]
    if not names:
        return ""
    return (
        f"The process set of ranks {process_set.ranks} trains {' and '.join(names)}, and a sync would replace that "
        "with rank 0's. Wrap each in hvd.elastic.PerRank(), and broadcast it within its process set yourself, or "
        "register a handler that does."
    )


def _synced(handler: Any) -> Iterator[torch.Tensor]:
    """Yield the parameters whose values or optimizer state this handler takes from rank 0."""
    for value in [leaf.value for leaf in _handlers.leaves([handler]) if type(leaf).sync in _SYNCS_FROM_RANK_0]:
        if isinstance(value, torch.optim.Optimizer):
            yield from parameters_of(value)
        else:
            yield from value.parameters() if isinstance(value, torch.nn.Module) else [value]
