"""Refusing a state whose sync would replace what a process set trains with rank 0's values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from horovod._core import ProcessSet, global_process_set
from horovod._errors import ArgumentError
from horovod._keras.trained_variables import TrainedVariables

_sets: weakref.WeakKeyDictionary[TrainedVariables, ProcessSet] = weakref.WeakKeyDictionary()
running_states: list[Callable[[], Sequence[Any]]] = []  # Each returns the variables that its state's sync sends.


def note_step(trained: TrainedVariables, process_set: ProcessSet) -> None:
    """A tape names its variables only in a step, which may come after the sync."""
    if process_set is global_process_set:
        _sets.pop(trained, None)
    elif _sets.get(trained) is not process_set:
        for read_synced in running_states:
            if _overlap(trained.variables(), read_synced()):
                raise ArgumentError(describe_problem(process_set))
        _sets[trained] = process_set


def find_problem(synced: Sequence[Any], optimizers_sets: Iterable[ProcessSet]) -> str:
    """`optimizers_sets` are those of the state's own optimizers, which may not have taken a step yet."""
    found = [process_set for process_set in optimizers_sets if process_set is not global_process_set]
    found += [process_set for trained, process_set in list(_sets.items()) if _overlap(trained.variables(), synced)]
    return describe_problem(found[0]) if found else ""


def describe_problem(process_set: ProcessSet) -> str:
    return (
        f"The process set of ranks {process_set.ranks} trains variables of the elastic state, and a sync would replace "
        "them with rank 0's. Leave them out of the state. To keep them, copy their values into an "
        "hvd.elastic.PerRank() value before each commit, and assign that when the training function begins."
    )


def _overlap(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """A tape may be given the tf.Variable that is inside a Keras 3 variable."""

    def identities(variables: Sequence[Any]) -> set[int]:
        inner = [getattr(variable, "_value", None) for variable in variables]
        return {id(variable) for variable in [*variables, *inner] if hasattr(variable, "assign")}

    return not identities(first).isdisjoint(identities(second))
