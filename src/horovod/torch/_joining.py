"""join(), which ends with every rank holding what the others trained while it waited.

[Note: After join]
A rank that has joined takes no steps. So each rank counts the steps of each parameter that another may have missed, and
sends the counts with its request. Where they differ, the rank with the most sends the parameter and the state of its
optimizers. Parameters go by their numbers in the registry, so this works after the script has dropped an optimizer.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from horovod._core import Join, Key, Operation, engine_of, global_process_set, own_gpu
from horovod.torch._gradients import ParameterState, restart_step_counts, tracker_of
from horovod.torch._sharding import shadow_while_joined
from horovod.torch.functions import _broadcast_all, _copy_optimizer_state, allgather_object, broadcast_object
from horovod.torch.optimizer import distributed_optimizers

StepCounts = dict[int, list[int]]  # the numbers of the parameters that have each count


def join(device: int = -1) -> int:
    """Say that this rank has run out of data, and wait until all have. Returns the rank that joined last.

    Under local SGD, a rank may join last though it has missed steps. It is then passed over.
    Meanwhile this rank adds nothing to the others' allreduces and gradients; an Average still divides by all
    ranks. `device` is the GPU on which to do that, by default the current one. Afterwards this rank holds the
    parameters and the optimizer state that the others reached.
    """
    engine, tracker = engine_of(global_process_set), tracker_of(global_process_set)
    tracker.engine()  # A new generation starts the counts again.
    states, own = tracker.registry.by_number, collections.defaultdict(list)
    for number, state in list(states.items()):
        if state.steps:
            own[state.steps].append(number)
    operation = Join(engine.communicator, device, dict(own), _shadow_an_optimizer)
    try:
        return _most_advanced(engine.run(operation))
    finally:
        # After an error in a step that this rank only shadowed, the others still wait for its part in the copies.
        if operation.result is not None:
            _catch_up(states, operation.result)


def _most_advanced(counts_by_rank: Mapping[int, StepCounts]) -> int:
    """The ranks are in the order in which they joined. Under local SGD, the last may have missed steps."""
    return max(reversed(list(counts_by_rank)), key=lambda rank: max(counts_by_rank[rank], default=0))


def _catch_up(states: Mapping[int, ParameterState], counts_by_rank: Mapping[int, StepCounts]) -> None:
    restart_step_counts(list(states.values()))
    if sources := _choose_sources(counts_by_rank):
        for root in sorted(set(sources.values())):
            _copy_parameters(states, [number for number, source in sources.items() if source == root], root)
        _copy_optimizers(sources)


def _shadow_an_optimizer(key: Key, spec: Any) -> Operation:
    of_sharding = shadow_while_joined(global_process_set, key, spec)
    return of_sharding or tracker_of(global_process_set).shadow_while_joined(key)


def _choose_sources(counts_by_rank: Mapping[int, StepCounts]) -> dict[int, int]:
    """Return the rank to copy from, for the number of each parameter whose steps some rank has missed."""
    steps: dict[int, dict[int, int]] = collections.defaultdict(dict)
    for rank, counts in reversed(list(counts_by_rank.items())):  # Among equals, the last to join comes first.
        for count, numbers in counts.items():
            for number in numbers:
                steps[number][rank] = count
    return {
        number: max(by_rank, key=by_rank.__getitem__)
        for number, by_rank in sorted(steps.items())
        if len(by_rank) < len(counts_by_rank) or len(set(by_rank.values())) > 1
    }


def _copy_parameters(states: Mapping[int, ParameterState], numbers: Sequence[int], root: int) -> None:
    """A rank may have freed a parameter, or moved it to another device, so it receives those into spare tensors."""
    own = {
        number: parameter.detach()
        for number in numbers
        if number in states and (parameter := states[number].parameter()) is not None
    }
    forms = {number: (tensor.shape, tensor.dtype, not tensor.is_cpu) for number, tensor in own.items()}
    roots_forms = broadcast_object(forms, root, "join.parameters")
    spare = {
        number: torch.empty(shape, dtype=dtype, device=own_gpu() if is_on_gpu else "cpu")
        for number, (shape, dtype, is_on_gpu) in roots_forms.items()
        if forms.get(number) != (shape, dtype, is_on_gpu)
    }
    tensors = [spare[number] if number in spare else own[number] for number in roots_forms]
    _broadcast_all(tensors, list(map(str, roots_forms)), "join.parameters", root, global_process_set)
    for number in spare.keys() & own.keys():
        own[number].copy_(spare[number])


def _copy_optimizers(sources: Mapping[int, int]) -> None:
    """Optimizers are matched by class and parameters. If several match, as after a new wrap, the newest pair up."""
    alike = collections.defaultdict(list)
    for optimizer in reversed(distributed_optimizers()):
        numbers = tuple(state.number for state in optimizer._stepper.tracked.states)
        if optimizer.process_set is global_process_set and not sources.keys().isdisjoint(numbers):
            alike[numbers, type(optimizer).__name__].append(optimizer)
    everyone = allgather_object({key: len(optimizers) for key, optimizers in alike.items()}, "join.optimizers")
    for key in sorted(alike):
        root = next(sources[number] for number in key[0] if number in sources)
        for optimizer in alike[key][: min(counts.get(key, 0) for counts in everyone)]:
            _copy_optimizer_state(optimizer, root, global_process_set)
