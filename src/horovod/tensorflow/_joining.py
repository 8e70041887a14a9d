"""join(), which ends with every rank holding the variables of the rank that trained longest."""

from __future__ import annotations

import itertools
import types
from typing import Any

import torch

from horovod._control import name_ranks
from horovod._core import Engine, Join, allgather_object, engine_of, global_process_set
from horovod._keras import explicit_graph, optimizer_patches
from horovod._keras import variables as _variables
from horovod._keras.backends.tensorflow import BACKEND, tf
from horovod._keras.trained_variables import TrainedVariables, counts_of, require_broadcast


@BACKEND.unconverted
def join() -> Any:
    """Say that this rank has run out of data, and wait until all have. Returns the rank that joined last.

    Meanwhile this rank adds zeros to the others' allreduces and dense gradients. Afterwards it holds the variables that
    they have trained, and the state of their DistributedOptimizer.
    """

    def wait(_: list[torch.Tensor]) -> list[torch.Tensor]:
        return [torch.tensor(_join(engine_of(global_process_set)), dtype=torch.int32, device="cpu")]

    return explicit_graph.run(wait, [], [(tf.int32, [])], Join.kind)[0]


def _join(engine: Engine) -> int:
    counts = counts_of(engine)
    own = {number: trained for trained, (number, _) in counts.by_variables.items()}
    steps_by_rank = engine.run(Join(engine.communicator, -1, dict(counts.by_variables.values())))
    last, numbers = next(reversed(steps_by_rank)), sorted(set[int]().union(*steps_by_rank.values()))
    for number in numbers:
        steps = {rank: counts.get(number, 0) for rank, counts in steps_by_rank.items()}
        if len(set(steps.values())) == 1:
            continue
        if idle := [rank for rank, counts in steps_by_rank.items() if number not in counts]:
            require_broadcast(
                f"{name_ranks(idle)} called join() before any step, so it could not tell which variables to copy, and "
                "they still have their first values. "
                f"Call hvd.broadcast_variables(model.variables, root_rank={last}) after join()."
            )
        else:
            _copy(own[number], max(reversed(steps), key=steps.__getitem__))
    counts.numbers = itertools.count(max(numbers, default=-1) + 1)
    counts.by_variables.update({trained: (number, 0) for number, trained in own.items()})
    return int(last)


def _copy(trained: TrainedVariables, root: int) -> None:
    optimizer = trained.optimizer()
    has_state = all(
        allgather_object(optimizer is not None and optimizer_patches.is_built(optimizer), "join", global_process_set)
    )
    model = types.SimpleNamespace(weights=trained.variables())
    _variables.broadcast(_variables.shared_variables(model, [optimizer] * has_state), root, global_process_set)
