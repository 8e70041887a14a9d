"""Training in a job whose workers come and go."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from horovod._elastic import PerRank
from horovod._errors import ArgumentError
from horovod._keras.backends.tensorflow import NO_SESSIONS
from horovod._keras.states import KerasState, VariableState, run

__all__ = ["PerRank", "TensorFlowKerasState", "TensorFlowState", "run"]


class TensorFlowKerasState(KerasState):
    """A built Keras model, its optimizer (by default the compiled one), and plain values by keyword."""

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)


class TensorFlowState(VariableState):
    """A list of variables, and plain values by keyword. Build an optimizer before listing its variables."""

    def __init__(self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any) -> None:
        if session is not None:
            raise NotImplementedError(NO_SESSIONS)
        if variables is None:
            raise ArgumentError("TensorFlow 2 has no global variables. Pass TensorFlowState the list to keep.")
        self.variables = list(variables)
        super().__init__(**kwargs)
