"""Counting the steps of each list of variables, so that join() can tell which of them a rank has missed."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from horovod._core import Engine, session
from horovod._errors import MismatchError


class TrainedVariables:
    """The variables of one tape or optimizer. It keeps neither them nor the optimizer alive."""

    def __init__(self, variables: Sequence[Any]) -> None:
        self._references = list(map(weakref.ref, variables))
        self.optimizer: Callable[[], Any] = lambda: None

    @staticmethod
    def of(variables: Sequence[Any], optimizer: Any) -> TrainedVariables:
        """A script may wrap a new tape in every step, so the same variables always give the same object."""
        variables = [variable for variable in variables if hasattr(variable, "assign")]
        key = tuple(map(id, variables))
        if (trained := _by_ids.get(key)) is None:
            trained = _by_ids[key] = TrainedVariables(variables)
            for variable in variables:
                weakref.finalize(variable, _by_ids.pop, key, None).atexit = False
        if optimizer is not None:
            trained.optimizer = weakref.ref(optimizer)
        return trained

    def variables(self) -> list[Any]:
        return [variable for reference in self._references if (variable := reference()) is not None]

    def count_step(self, engine: Engine) -> None:
        if self._references:
            counts = counts_of(engine)
            number, steps = counts.by_variables.get(self) or (next(counts.numbers), 0)
            counts.by_variables[self] = number, steps + 1


class StepCounts:
    """The ranks take the first steps of their variables in the same order, so that order numbers them."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        # The number of each list, and its steps since the last join().
        self.by_variables: weakref.WeakKeyDictionary[TrainedVariables, tuple[int, int]] = weakref.WeakKeyDictionary()


_by_ids: dict[tuple[int, ...], TrainedVariables] = {}
_counts: weakref.WeakKeyDictionary[Engine, StepCounts] = weakref.WeakKeyDictionary()
_stale: list[MismatchError] = []  # why some variables are stale until the next broadcast


def counts_of(engine: Engine) -> StepCounts:
    return _counts.get(engine) or _counts.setdefault(engine, StepCounts())


def require_broadcast(message: str) -> None:
    """Raise a MismatchError as the rank leaves its job, unless the script broadcasts variables before then."""
    error = MismatchError(message)

    def check() -> None:
        if error in _stale:
            raise error

    _stale.append(error)
    session.current().final_checks.append(check)


def note_broadcast() -> None:
    _stale.clear()
